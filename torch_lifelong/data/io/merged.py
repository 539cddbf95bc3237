"""A worksheet's merged cells: values that span rows, and headings that span columns."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import IO, Any, NamedTuple, TypeAlias

from torch_lifelong.data.headings import period_in
from torch_lifelong.data.io.header import HEADER_WITHIN, MAX_HEADERS, header_fit, text_of
from torch_lifelong.data.parse.cells import plain_name

# The filled cells by row and column, which are both counted from 1.
Cells: TypeAlias = dict[int, dict[int, Any]]
_MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})["']""")


class Span(NamedTuple):
    """The first and last columns and rows of a merged cell."""

    left: int
    top: int
    right: int
    bottom: int


def spans_in(xml: IO[bytes]) -> list[Span]:
    """Find the merged cells in a sheet's XML. openpyxl gives them only with all cells in memory."""
    from openpyxl.utils import range_boundaries

    found: set[bytes] = set()
    tail = b""
    while block := xml.read(2**20):
        found.update(_MERGE.findall(tail + block))
        tail = block[-100:]
    return [Span(*range_boundaries(reference.decode())) for reference in sorted(found)]


def unmerge(
    cells: Cells, spans: list[Span], expect: Sequence[str], count: Callable[[int], None]
) -> None:
    """Copy each merged value to the rows that it spans, and make one header of several rows.

    ``count`` is told how many cells are about to be filled.
    """
    spans = [span for span in spans if span.left in cells.get(span.top, ())]
    if not spans:
        return
    numbers, columns = list(cells), sorted(set().union(*cells.values()))
    for span in spans:
        value = cells[span.top][span.left]
        # A text across columns is a title or a note, and is no value of the other columns.
        across = [span.left] if isinstance(value, str) else _between(columns, span.left, span.right)
        down = _between(numbers, span.top, span.bottom)
        count(len(down) * len(across))
        for number in down:
            cells[number].update(dict.fromkeys(across, value))
    _join_headers(cells, spans, columns, expect)


def _between(ordered: list[int], first: int, last: int) -> list[int]:
    return ordered[bisect_left(ordered, first) : bisect_right(ordered, last)]


def _join_headers(
    cells: Cells, spans: list[Span], columns: list[int], expect: Sequence[str]
) -> None:
    def groups_in(number: int) -> list[Span]:
        """Return a row's headings that each stand over several cells of the next row."""
        below = cells.get(number + 1, {})
        groups = [
            span
            for span in spans
            if span.top == span.bottom == number
            and sum(span.left <= column <= span.right for column in below) > 1
        ]
        is_title = any(span.left <= min(below) and max(below) <= span.right for span in groups)
        return [] if is_title else groups

    def n_expected(number: int) -> int:
        return header_fit(cells.get(number, {}).values(), expect)[0]

    for top in islice(cells, HEADER_WITHIN):
        if groups_in(top):
            break
        if n_expected(top) or (not expect and len(cells[top]) > 1):
            return
    else:
        return
    last = top + 1
    while last < top + MAX_HEADERS and groups_in(last):
        last += 1
    is_header = (
        n_expected(last)
        or any(span.top < last <= span.bottom for span in spans)
        or columns[0] not in cells[top]
        or all(isinstance(cell, str) for cell in cells[last].values())
        or all(period_in(text_of(cell)) for cell in list(cells[last].values())[1:])
    )
    if not is_header:
        return
    groups = [span for number in range(top, last) for span in groups_in(number)]
    for span in groups:
        value = cells[span.top][span.left]
        cells[span.top].update(dict.fromkeys(_between(columns, span.left, span.right), value))
    levels = [cells.pop(number) for number in range(top, last)] + [cells[last]]
    cells[last] = _names(levels, columns, expect)
    # pandas puts the names of the index on a row of their own.
    below = cells.get(last + 1, {})
    is_beside = below and max(below) < min(span.left for span in groups)
    if is_beside and (n_expected(last + 1) or not below.keys() & cells[last].keys()):
        cells[last] |= cells.pop(last + 1)


def _names(levels: Sequence[dict[int, Any]], columns: list[int], expect: Sequence[str]) -> Any:
    """Name each column by its lowest heading if that is enough, and otherwise by all of them."""
    expected = set(map(plain_name, expect))
    headings = {
        column: list(dict.fromkeys(text_of(row[column]).strip() for row in levels if column in row))
        for column in columns
    }
    uses = Counter(plain_name(part) for parts in headings.values() for part in parts)
    names = {}
    for column, parts in headings.items():
        unique = [part for part in parts if uses[plain_name(part)] == 1]
        asked = [name for name in (" ".join(parts), *unique) if plain_name(name) in expected]
        if asked:
            names[column] = asked[0]
        elif parts:
            is_enough = parts[-1] in unique and not any(map(period_in, parts))
            names[column] = parts[-1] if is_enough else " ".join(parts)
    return names
