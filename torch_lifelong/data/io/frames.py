"""Other libraries' tables and plain records, to pandas and back."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from torch_lifelong.errors import InputError


def to_pandas(table: Any) -> Any:
    """Convert polars, Arrow, a dict of columns, or records. Return anything else unchanged."""
    if isinstance(table, pd.Series):
        table = table.to_dict()
    if isinstance(table, Mapping):
        is_record = not any(map(is_list_like, table.values()))
        try:
            return pd.DataFrame([table] if is_record else dict(table))
        except ValueError as error:
            raise InputError(f"These columns do not form one table: {error}.") from error
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return pd.DataFrame(list(map(dict, table)))
    if (frame := _foreign(table)) is None:
        return table
    return (frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_pandas()


def like(table: Any, results: pd.DataFrame) -> Any:
    """Return results in the library of a polars or Arrow table, which has no index."""
    if (frame := _foreign(table)) is None:
        return results
    if results.columns.nlevels > 1:
        results = results.set_axis(map(": ".join, results.columns), axis=1)
    arrow = pa.Table.from_pandas(results, preserve_index=False).replace_schema_metadata()
    if not frame.implementation.is_polars():
        return arrow
    return nw.from_arrow(arrow, backend="polars").to_native()


def is_foreign(table: Any) -> bool:
    """Tell whether a table is from a library other than pandas, such as polars or Arrow."""
    return _foreign(table) is not None


def are_arrays(table: Mapping[str, Any], *, raw: bool) -> bool:
    """Tell whether a mapping holds arrays, rather than columns of which one is named ``x``."""
    if "x" not in table or not is_list_like(table["x"]):
        return False
    return raw or table.keys() <= {"x", "y", "task", "split"} or np.ndim(table["x"]) > 1


def _foreign(table: Any) -> "nw.DataFrame[Any] | nw.LazyFrame[Any] | None":
    if isinstance(table, pd.DataFrame):
        return None
    table = pa.table(table) if isinstance(table, pa.RecordBatch) else table
    frame = nw.from_native(table, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame | nw.LazyFrame) else None
