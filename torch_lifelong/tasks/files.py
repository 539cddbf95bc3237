"""Tables in and out of files."""

import csv
import io
import lzma
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd

from torch_lifelong.errors import InputError
from torch_lifelong.storage import replacing
from torch_lifelong.tasks.cells import plain_name
from torch_lifelong.tasks.inputs import is_raw, names_an_image

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
_UNREADABLE = (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile, lzma.LZMAError)
_FORMULA = r"\s*[=+\-@]"
_SIGNED_NUMBER = r"\s*[+-][\d.,]*(?:[eE][+-]?\d+)?%?\s*"


def read_table(
    path: str | Path, expect: Sequence[str] = (), encoding: str = "utf-8-sig", *, raw: bool = False
) -> pd.DataFrame:
    """Read Parquet, ``.npz`` or delimited text, which may be compressed.

    Text cells stay text. The index numbers the rows as a spreadsheet would.

    Args:
        path: The file. Any ending but ``.parquet``, ``.pq`` and ``.npz`` means delimited text.
        expect: Column names, by which the header is told from any title above it.
        encoding: Of delimited text.
        raw: See ``from_arrays``.
    """
    path = Path(str(path)).expanduser()
    if not path.exists():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            table = pd.read_parquet(path)
            table = table.reset_index(drop=not any(table.index.names))
            table.index += 1
        elif path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                table = from_arrays(arrays, raw=raw)
        elif path.is_dir():
            raise InputError("it is a folder. For one of images, use data=folder.")
        elif names_an_image(path):
            raise InputError("it is an image. Name a folder of them, or a table of their paths.")
        elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".jsonl"):
            raise InputError("save it as CSV or Parquet.")
        else:
            table = _read_delimited(path, expect, encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{str(path)!r} is not {encoding} text. Name its encoding, as in "
            "data.encoding=cp1252 or data.encoding=utf-16."
        ) from error
    except _UNREADABLE as error:
        raise InputError(f"Cannot read {str(path)!r}: {str(error).strip()}") from error
    if table.empty:
        raise InputError(f"{str(path)!r} has no rows.")
    table.attrs["folder"] = str(path.parent)
    return table


def from_arrays(arrays: Mapping[str, Any], *, raw: bool = False) -> pd.DataFrame:
    """Turn ``x`` ``(n, ...)``, ``y`` and ``task`` into the columns ``x0, x1, ..., y, task``.

    With ``raw``, images and texts stay whole, in the one column ``x``.
    """
    if "x" not in arrays:
        raise InputError(f"The arrays must include 'x'; there are {list(arrays)}.")
    x = arrays["x"]
    if raw and is_raw(x):
        table = pd.DataFrame({"x": np.fromiter(x, dtype=object)})
        table.attrs["input"] = "x"
    else:
        x = np.atleast_1d(np.asarray(x))
        table = pd.DataFrame(x.reshape(len(x), int(np.prod(x.shape[1:])))).add_prefix("x")
        table.attrs["array_width"] = table.shape[1]
    for name in ("y", "task"):
        if name in arrays:
            values = np.asarray(arrays[name])
            if values.shape not in ((len(x),), (len(x), 1)):
                raise InputError(f"{name!r} has shape {values.shape}, but 'x' has {len(x)} rows.")
            values = values.reshape(-1)
            table[name] = np.char.decode(values) if values.dtype.kind == "S" else values
    return table


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write Parquet, or CSV with ``'`` before any text that a spreadsheet would run."""
    with replacing(path) as file:
        if path.suffix.lower() in (".parquet", ".pq"):
            table.to_parquet(file, index=False)
        else:
            method = fsspec.utils.infer_compression(path.name)
            packing = {"method": method, "archive_name": path.stem} if method == "zip" else method
            header = _inert(pd.Series(table.columns)).tolist()
            table.apply(_inert).to_csv(file, index=False, header=header, compression=packing)


def _inert(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = column.astype("string").fillna("")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)


def _read_delimited(path: Path, expect: Sequence[str], encoding: str) -> pd.DataFrame:
    compression = fsspec.utils.infer_compression(path.name)
    with path.open("rb") as packed:
        text = fsspec.compression.compr[compression](packed, mode="r").read().decode(encoding)
    if "\0" in text:
        raise UnicodeError
    if not text.strip():
        return pd.DataFrame()
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=HEADER_WITHIN)
    skipped, separator = _find_header(lines[:HEADER_WITHIN], expect)
    cells = pd.read_csv(
        io.StringIO("\n".join(lines[skipped:])),
        sep=separator,
        header=None,
        dtype="string",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += skipped + 1
    filled = cells.apply(lambda column: column.str.strip() != "")
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    if cells.empty:
        return cells
    header = cells.iloc[0]
    rows = cells.iloc[1:]
    # Files joined end to end repeat their header.
    rows = rows[~(rows == header).all(axis=1)]
    return rows.set_axis(header.str.strip().tolist(), axis=1)


def _find_header(lines: Sequence[str], expect: Sequence[str]) -> tuple[int, str]:
    """Return the first line, and its separator, that holds the most of the expected names."""
    wanted = set(map(plain_name, expect))

    def fit(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        number, separator = choice
        cells = next(csv.reader([lines[number]], delimiter=separator, skipinitialspace=True), [])
        names = set(map(plain_name, cells)) - {""}
        return len(wanted & names), len(names) > 1, -number, len(names)

    return max(((number, mark) for number in range(len(lines)) for mark in SEPARATORS), key=fit)
