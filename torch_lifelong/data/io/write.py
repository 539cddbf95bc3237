"""Writing a table so that its text stays text."""

import zipfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from torch_lifelong.utils.endings import PARQUET
from torch_lifelong.utils.files import Spill, replacing

_FORMULA = r"\s*[=+\-@]"
_SIGNED_NUMBER = r"\s*[+-][\d.,]*(?:[eE][+-]?\d+)?%?\s*"


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write Parquet, or CSV with ``'`` before any text that a spreadsheet would run."""
    write_chunks([table], path)


def write_chunks(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write chunks as one Parquet or CSV file, with any formulas in CSV text escaped."""
    with replacing(path) as file, ExitStack() as stack:
        if path.suffix.lower() in PARQUET:
            _write_parquet(chunks, file)
            return
        stream: Any = file
        if (method := fsspec.utils.infer_compression(path.name)) == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            stream = stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
        elif method:
            stream = stack.enter_context(fsspec.compression.compr[method](file, mode="wb"))
        separator = "\t" if ".tsv" in path.suffixes else ","
        for index, chunk in enumerate(chunks):
            header = index == 0 and _escape_formulas(pd.Series(chunk.columns)).tolist()
            text = chunk.apply(_escape_formulas).to_csv(sep=separator, index=False, header=header)
            stream.write(text.encode())


def _write_parquet(chunks: Iterable[pd.DataFrame], file: Any) -> None:
    """Spill the chunks to disk first, to choose column types that fit all of them."""
    spill, schemas = Spill(), []
    for chunk in chunks:
        spill.add(0, part := pa.Table.from_pandas(chunk, preserve_index=False))
        schemas.append(part.schema)
    schema = schemas[0]
    if any(other != schema for other in schemas):
        schema = pa.schema(map(_common_field, zip(*schemas, strict=True)))
    with ParquetWriter(file, schema) as writer:
        for part in spill.take(0):
            writer.write_table(part.cast(schema, safe=False))


def _common_field(fields: Sequence[pa.Field]) -> pa.Field:
    try:
        return pa.unify_schemas(
            [pa.schema([field]) for field in fields], promote_options="permissive"
        )[0]
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return fields[0].with_type(pa.large_string())


def _escape_formulas(column: pd.Series) -> pd.Series:
    if column.dtype.kind != "O":
        return column
    text = column.astype("string").fillna("")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER), "'" + text)
