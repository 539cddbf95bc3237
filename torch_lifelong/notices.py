"""Notices: what the package tells a user about input that it could use, but not as it stood."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import takewhile
from traceback import walk_stack

from torch_lifelong.errors import InputError, InputWarning


@dataclass(frozen=True)
class Notice:
    """One guess that was made about the input, or one part of it that was left out.

    Attributes:
        code: The kind of notice, such as ``"missing_numbers"``. Code reads this, never the message.
        message: What the user is told.
        column: The column that it is about, if there is one.
        count: The number of rows that it is about, if it counts rows.
    """

    code: str
    message: str
    column: str | None = None
    count: int | None = None

    def issue(self) -> None:
        """Give it as an ``InputWarning`` from the user's own line, unless it is being collected."""
        if (collected := _COLLECTED.get()) is not None:
            collected.append(self)
            return
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
        ours = takewhile(lambda name: name.startswith(("torch_lifelong.", "contextlib")), modules)
        warnings.warn(self.message, InputWarning, stacklevel=1 + len(list(ours)))


_COLLECTED: ContextVar[list[Notice] | None] = ContextVar("collected", default=None)


def warn(code: str, message: str, *, column: str | None = None, count: int | None = None) -> None:
    """Make a ``Notice`` and issue it."""
    Notice(code, message, column, count).issue()


@contextmanager
def collecting_notices() -> Iterator[list[Notice]]:
    """Collect this thread's notices in a list, in place of warning of them."""
    collected: list[Notice] = []
    outer = _COLLECTED.get()
    _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.set(outer)


@contextmanager
def deferring_notices() -> Iterator[list[Notice]]:
    """Collect notices to be issued later. If the block fails, they are issued at once."""
    try:
        with collecting_notices() as notices:
            yield notices
    except InputError:
        for notice in notices:
            notice.issue()
        raise


@contextmanager
def merging_notices() -> Iterator[None]:
    """After the block, issue the notices of a table's pieces: one for each code and column."""
    with collecting_notices() as notices:
        yield
    kinds: dict[tuple[str, str | None], list[Notice]] = {}
    for notice in notices:
        kinds.setdefault((notice.code, notice.column), []).append(notice)
    for alike in kinds.values():
        _combined(alike).issue()


def _combined(alike: list[Notice]) -> Notice:
    first = alike[0]
    if first.count is None and set(alike) == {first}:
        return first
    total = sum(notice.count or 0 for notice in alike)
    extent = "In one of the table's pieces:"
    if len(alike) > 1:
        rows = f", and to {total:,} rows in all" if total else ""
        extent = f"This applies to {len(alike):,} of the table's pieces{rows}. In the first piece:"
    return replace(first, message=f"{extent} {first.message}", count=total or None)
