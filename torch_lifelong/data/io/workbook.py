"""Reading the sheets of an Excel workbook as one table."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from torch_lifelong.data.io import header, merged
from torch_lifelong.data.io.join import joined
from torch_lifelong.data.io.summaries import without_summaries
from torch_lifelong.data.parse.cells import plain_name
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, listing, suggestion

WORKBOOK = (".xlsx", ".xlsm")
Sheets: TypeAlias = str | Sequence[str] | None
MAX_ROWS = 2**20  # Excel's own limit
# A sheet with such a name is not more of the same rows.
_APART = re.compile(
    r"(?:.*[\W_])?(?:test|validation|holdout|summary|overview|pivot|totals?|budget|forecast"
    r"|übersicht|zusammenfassung|gesamt|résumé|resumen)(?:[\W_].*)?"
)


def read(
    path: Path,
    expect: Sequence[str],
    wanted: Sheets,
    reshape: Callable[[pd.DataFrame], pd.DataFrame],
    count: Callable[[int], None],
) -> pd.DataFrame:
    """Join the ``wanted`` sheets, or else those that have the expected columns.

    Args:
        path: The workbook.
        expect: The names of columns.
        wanted: The name of a sheet, or several.
        reshape: Is applied to each sheet before they are joined.
        count: Is told of cells before they are made, and may refuse them.
    """
    import openpyxl  # slow to import

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record the wrong dimensions.
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            names = _fitting(sheets, expect) if wanted is None else _named(sheets, wanted)
            grids = {name: _rows(sheets[name], expect, count) for name in names}
        except (AttributeError, KeyError, TypeError) as error:  # openpyxl's, for invalid XML
            raise InputError(f"it is not a workbook, or is damaged ({error}).") from error
    tables = {name: header.typed(rows, expect) for name, rows in grids.items()}
    tables = {name: reshape(table) for name, table in tables.items() if not table.empty}
    if wanted is None and len(tables) > 1:
        tables = _of_one_table(tables, expect)
    if "sheet" in map(plain_name, expect):
        unnamed = (name for name, table in tables.items() if "sheet" not in Table.of(table))
        tables |= {name: tables[name].assign(sheet=name) for name in unnamed}
    if len(tables) > 1:
        return joined(tables, expect)
    return next(iter(tables.values()), pd.DataFrame())


def _named(sheets: dict[str, Any], wanted: Sheets) -> list[str]:
    is_list = isinstance(wanted, Sequence) and not isinstance(wanted, str)
    names = list(dict.fromkeys(map(str, wanted))) if is_list and wanted else [str(wanted)]
    for name in names:
        if name not in sheets:
            raise InputError(f"it has no sheet {name!r}. {suggestion(name, sheets)}")
    return names


def _fitting(sheets: dict[str, Any], expect: Sequence[str]) -> list[str]:
    """Name the sheets with the most expected columns. Hidden ones come after visible ones."""

    def fit(sheet: Any) -> tuple[int, bool, bool]:
        top = sheet.iter_rows(max_row=header.HEADER_WITHIN, values_only=True)
        fits = (header.header_fit(row, expect)[:2] for row in top)
        return (*max(fits, default=(0, False)), sheet.sheet_state == "visible")

    fits = {name: fit(sheet) for name, sheet in sheets.items()}
    best = [name for name in fits if fits[name] == max(fits.values())]
    # If none has an expected column, the first serves to tell the user which columns there are.
    is_lost = best and expect and not fits[best[0]][0] and plain_name(expect[0]) != "sheet"
    return best[:1] if is_lost else best


def _of_one_table(
    tables: dict[str, pd.DataFrame], expect: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """Leave out summaries, and refuse sheets that may not be parts of one table."""
    advice = f"Name one of the sheets {listing(tables)} in data.sheet, or list those to join."
    if expect:  # A sheet that only mentions a column's name is not one of the parts.
        found = {key: sum(map(Table.of(t).__contains__, expect)) for key, t in tables.items()}
        tables = {name: tables[name] for name in tables if found[name] == max(found.values())}
    tables = without_summaries(tables, expect)
    columns = sorted((set(map(plain_name, t.columns)) - {""} for t in tables.values()), key=len)
    if not all(names <= columns[-1] for names in columns) or (
        not expect and columns[0] != columns[-1]
    ):
        raise InputError(f"its sheets have different columns. {advice}")
    apart = [name for name in tables if _APART.fullmatch(plain_name(name))]
    if apart and len(tables) > 1:
        raise InputError(f"sheet {apart[0]!r} may not belong with the others. {advice}")
    return tables


def _rows(
    sheet: Any, expect: Sequence[str], count: Callable[[int], None]
) -> dict[int, tuple[Any, ...]]:
    """Return the rows that are not empty, by their numbers, in the columns that are not."""
    cells: merged.Cells = {}
    used: set[int] = set()
    for number, row in enumerate(sheet.rows, 1):
        if number > MAX_ROWS:
            raise InputError(f"sheet {sheet.title!r} has more rows than a workbook can have.")
        if filled := {cell.column: _shown(cell) for cell in row if cell.value is not None}:
            n_before = len(cells) * len(used)
            cells[number] = filled
            used.update(filled)
            count(len(cells) * len(used) - n_before)
    with sheet._get_source() as xml:
        merged.unmerge(cells, merged.spans_in(xml), expect, count)
    columns = sorted(used)
    return {number: tuple(map(row.get, columns)) for number, row in cells.items()}


def _shown(cell: Any) -> Any:
    """Keep the zeros that a format such as 000 puts before a whole number."""
    if type(cell.value) is int and len(zeros := cell.number_format) > 1 and not zeros.strip("0"):
        return str(cell.value).zfill(len(zeros))
    return cell.value
