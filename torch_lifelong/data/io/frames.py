"""Other libraries' tables and plain records, to pandas and back."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from torch_lifelong.errors import InputError

EXACT_BELOW = 2**53  # A float holds every whole number below this.
NULLABLE = {
    pa.from_numpy_dtype(dtype.numpy_dtype): dtype
    for size in (8, 16, 32, 64)
    for dtype in map(pd.api.types.pandas_dtype, (f"Int{size}", f"UInt{size}"))
}


def to_pandas(table: Any) -> Any:
    """Convert polars, Arrow, a dict of columns, or records. Return anything else unchanged."""
    if isinstance(table, pd.Series):
        table = table.to_dict()
    if isinstance(table, Mapping):
        is_record = not any(map(is_list_like, table.values()))
        try:
            frame = pd.DataFrame([table] if is_record else dict(table))
        except ValueError as error:
            raise InputError(f"These columns do not form one table: {error}.") from error
        return without_bytes(frame if is_record else _unrounded(frame, table.__getitem__))
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        frame = pd.DataFrame(list(map(dict, table)))
        return without_bytes(_unrounded(frame, lambda name: [row.get(name) for row in table]))
    if isinstance(table, pd.DataFrame):
        return without_bytes(table)
    if (frame := _foreign(table)) is None:
        return table
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    # Arrow has no integers of 128 bits.
    wide = [name for name, kind in frame.schema.items() if kind in (nw.Int128, nw.UInt128)]
    frame = frame.with_columns(nw.col(wide).cast(nw.String)) if wide else frame
    return from_arrow(frame.to_arrow())


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Convert an Arrow table. A null does not turn a column of whole numbers into floats."""
    for index, cells in enumerate(table.columns):
        is_coded = pa.types.is_dictionary(cells.type) and pa.types.is_integer(cells.type.value_type)
        if is_coded and cells.null_count:
            words = cells.cast(pa.string()).dictionary_encode()
            table = table.set_column(index, table.column_names[index], words)
    has_gaps = any(pa.types.is_integer(cells.type) and cells.null_count for cells in table.columns)
    return without_bytes(table.to_pandas(types_mapper=NULLABLE.get if has_gaps else None))


def without_bytes(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn binary cells into the text that they hold, or else into hexadecimal digits."""
    for index, dtype in enumerate(frame.dtypes):
        if dtype == np.object_ or isinstance(dtype, pd.ArrowDtype):
            cells = frame.iloc[:, index]
            if isinstance(next(iter(cells.dropna()), None), bytes):
                frame = frame.copy(deep=False)
                frame.isetitem(index, pd.array(list(map(_decoded, cells)), "string"))
    return frame


def _decoded(cell: Any) -> Any:
    try:
        return cell.decode() if isinstance(cell, bytes) else cell
    except UnicodeDecodeError:
        return cell.hex()


def _unrounded(frame: pd.DataFrame, values_of: Callable[[Any], Any]) -> pd.DataFrame:
    """Restore long whole numbers that pandas made floats of, because of a gap among them."""
    for name in frame.columns[frame.dtypes == np.float64]:
        if (np.abs(frame[name].to_numpy()) >= EXACT_BELOW).any():
            values = [None if pd.isna(value) else value for value in _listed(values_of(name))]
            if len(values) == len(frame) and all(isinstance(v, Integral | None) for v in values):
                is_signed = max(value or 0 for value in values) < 2**63
                frame[name] = pd.array(values, "Int64" if is_signed else "string")
    return frame


def _listed(values: Any) -> list[Any]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    return list(values) if is_list_like(values) else []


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
