"""Reading the files of Stata, SPSS and SAS."""

from pathlib import Path
from typing import Any

import pandas as pd

from torch_lifelong.errors import InputError

READ = {".dta": "Stata", ".sav": "SPSS", ".zsav": "SPSS", ".sas7bdat": "SAS", ".xpt": "SAS"}
UNREAD = {".por": "SPSS portable", ".rds": "R", ".rdata": "R", ".rda": "R", ".mat": "MATLAB"}
UNREAD |= {".feather": "Feather", ".arrow": "Arrow", ".h5": "HDF5", ".pkl": "pickle"}
UNREAD |= {".sqlite": "SQLite", ".db": "database", ".npy": "NumPy", ".pdf": "PDF"}


def read(path: Path) -> pd.DataFrame:
    """Read a file with one of the endings of ``READ``.

    Value labels replace a column's values only if every value has a label.
    """
    table, metadata = _parsed(path)
    for name, labels in metadata.variable_value_labels.items():
        if table[name].dropna().isin(list(labels)).all():
            table[name] = table[name].map(labels).astype("string")
    return table.set_axis(range(1, len(table) + 1))


def count_cells(path: Path) -> int:
    """Return the number of cells that a file's header states, or 0 if it states none."""
    _, metadata = _parsed(path, metadataonly=True)
    return (metadata.number_rows or 0) * metadata.number_columns


def _parsed(path: Path, **options: bool) -> tuple[pd.DataFrame, Any]:
    import pyreadstat  # slow to import

    ending = path.suffix.lower()
    reader = {".zsav": "sav", ".xpt": "xport"}.get(ending, ending[1:])
    try:
        return getattr(pyreadstat, f"read_{reader}")(str(path), **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, TypeError) as error:
        raise InputError(f"it is not a valid {READ[ending]} file: {error}") from error
