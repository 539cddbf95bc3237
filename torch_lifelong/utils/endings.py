"""Recognising Parquet by file name. The commands use this before they import anything heavy."""

from pathlib import Path

PARQUET = (".parquet", ".pq")


def is_parquet(path: Path) -> bool:
    """Tell whether a path is a Parquet file, or a folder whose first file is one."""
    if path.suffix.lower() not in PARQUET and path.is_dir():
        path = next(filter(Path.is_file, path.rglob("[!._]*")), path)
    return path.suffix.lower() in PARQUET
