"""Writing a table so that its text stays text."""

from pathlib import Path

import fsspec
import pandas as pd

from torch_lifelong.utils.files import replacing

_FORMULA = r"\s*[=+\-@]"
_SIGNED_NUMBER = r"\s*[+-][\d.,]*(?:[eE][+-]?\d+)?%?\s*"


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write Parquet, or CSV with ``'`` before any text that a spreadsheet would run."""
    with replacing(path) as file:
        if path.suffix.lower() in (".parquet", ".pq"):
            table.to_parquet(file, index=False)
        else:
            method = fsspec.utils.infer_compression(path.name)
            packing = {"method": method, "archive_name": path.stem} if method == "zip" else method
            separator = "\t" if ".tsv" in path.suffixes else ","
            header = _inert(pd.Series(table.columns)).tolist()
            table.apply(_inert).to_csv(
                file, sep=separator, index=False, header=header, compression=packing
            )


def _inert(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = column.astype("string").fillna("")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)
