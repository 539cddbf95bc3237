"""Making a row of each cell, in a table that has a column for each period."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from torch_lifelong.data.headings import Period, period_in, total_in
from torch_lifelong.data.io.join import empty, of_one_type
from torch_lifelong.data.parse.cells import Column, plain_name
from torch_lifelong.data.table import Table, source_of, with_source
from torch_lifelong.errors import InputError, listing, require
from torch_lifelong.notices import warn

MeltLike: TypeAlias = "str | bool | Mapping[str, Any] | Melt | None"
_NAME_THEM = "List the columns to melt, as in data.melt={name:period,columns:[a,b]}."


@dataclass(frozen=True)
class Melt:
    """How a wide table becomes a long one.

    Attributes:
        name: The new column that takes the headings.
        value: The new column that takes the cells.
        columns: The columns to melt; by default, those whose headings are periods.
    """

    name: str = "period"
    value: str = "value"
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, setting: MeltLike, target: str | None) -> Self | None:
        """Read the ``melt`` setting. The cells go to the ``target``, unless it names a column."""
        if setting is None or setting is False or isinstance(setting, cls):
            return setting or None
        given: Any = {} if setting is True else setting
        given = {"name": given} if isinstance(given, str) else given
        is_valid = isinstance(given, Mapping) and set(given) <= {"name", "value", "columns"}
        columns = given.get("columns", ()) if is_valid else None
        is_valid = isinstance(columns, Sequence) and not isinstance(columns, str)
        rule = "a name for the column of periods, or as {name:month,value:sold,columns:[a,b]}"
        require(is_valid, "melt", setting, rule)
        names: dict[str, Any] = {key: str(given[key]) for key in ("name", "value") if key in given}
        default = cls(value=target or cls.value, columns=tuple(map(str, columns or ())))
        return replace(default, **names)

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each row and period. A table that is long already is not changed."""
        table = Table.of(frame)
        if frame.empty or (self.name in table and self.value in table):
            return frame
        measures = self._measures(table)
        if not measures and self.name in table:
            return frame
        if not measures:
            names = listing(map(str, frame.columns))
            raise InputError(f"none of its headings ({names}) are periods. {_NAME_THEM}")
        melted = [column for columns in measures.values() for column in columns.values()]
        kept = [column for column in table.columns if column not in melted]
        # As a feature, a row's total would give its values away.
        totals = [column.name for column in kept if _is_total(column, measures)]
        summed = [name for name in measures if _is_total_word(name) and len(measures) > 1]
        summed = [name for name in summed if plain_name(name) != plain_name(self.value)]
        totals += [column.name for name in summed for column in measures.pop(name).values()]
        if totals:
            warn("total_columns", f"Columns of totals are left out: {listing(totals)}.")
        kept = [column for column in kept if column.name not in totals]
        if len(measures) == 1 or "" in measures:
            measures[self.value] = measures.pop("" if "" in measures else next(iter(measures)))
        for name in (self.name, *measures):
            if plain_name(name) in (plain_name(column.name) for column in kept):
                raise InputError(
                    f"melting would make a second column {name!r}. Name the new columns, as in "
                    "data.melt={name:period,value:amount}."
                )
        periods = list(dict.fromkeys(period for columns in measures.values() for period in columns))
        rows, steps = np.divmod(np.arange(len(frame) * len(periods)), len(periods))
        parts = [column.cells.take(rows) for column in kept]
        parts.append(pd.Series(periods, dtype="string", name=self.name).take(steps))
        for name, columns in measures.items():
            cells = of_one_type(columns)
            like = next(iter(cells.values()))
            stacked = [cells[p] if p in cells else empty(like, frame.index) for p in periods]
            parts.append(pd.concat(stacked).take(steps * len(frame) + rows).rename(name))
        long = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
        numbers = frame.index.astype(str).take(rows)
        index = numbers + pd.Index([f" ({period})" for period in periods]).take(steps)
        return with_source(long.set_axis(index), source_of(frame))

    def _measures(self, table: Table) -> dict[str, dict[str, Column]]:
        """Return the columns to melt, by what they measure and then by their period."""
        if self.columns:
            return {"": {name: table.column(name) for name in self.columns}}
        found: dict[str, list[tuple[Period, Column]]] = {}
        for column in table.columns:
            if period := period_in(column.name):
                found.setdefault(period.measure, []).append((period, column))
        # One heading such as "area 2020" is an ordinary column, unless the target is so named.
        found = {
            measure: pairs
            for measure, pairs in found.items()
            if len(pairs) > 1
            or plain_name(measure) == plain_name(self.value)
            or not (measure or self.name in table)
        }
        measures = {}
        for measure, pairs in found.items():
            measures[measure] = {period.period: column for period, column in pairs}
            units = {period.unit: column.name for period, column in pairs}
            if len(units) > 1:
                shown = listing(units.values())
                raise InputError(f"the periods {shown} differ in length. {_NAME_THEM}")
            if len(measures[measure]) < len(pairs):
                raise InputError("it has two columns for one period. Add the year to the headings.")
        return measures


def _is_total_word(label: str) -> bool:
    total = total_in(label)
    return bool(total and not total.rest and total.means_sum)


def _is_total(column: Column, measures: Mapping[str, Any]) -> bool:
    """Tell whether a heading is such as "Total", "Average", "Total 2024" or "Total sold"."""
    if not (total := total_in(column.name)):
        return False
    is_about_periods = period_in(total.rest) or total.rest in map(plain_name, measures)
    return bool((not total.rest or is_about_periods) and column.looks_numeric)
