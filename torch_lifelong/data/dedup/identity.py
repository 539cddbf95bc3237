"""The columns that say which observation a row is, when there is no key."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from torch_lifelong.data.parse.cells import Column, plain_name
from torch_lifelong.data.parse.dates import looks_like_dates
from torch_lifelong.data.table import Table

# Such a column describes the export, and so differs when the same row is exported again.
_STAMP = re.compile(
    r"(?i)export|extract|download|loaded|generated|refresh|pulled|sync|updated|modified|unnamed"
    r"|(?<![a-z])(?:row|line|index|run|batch|etl)(?:s|names?|num|no|id)?(?![a-z])"
)
_PERIOD = re.compile(
    r"(?i)(?:year|quarter|month|week|period|season|wave|round|visit|session|time)(?!s(?!tamp))"
    r"|(?<![a-z])(?:yr|qtr|wk|day|date|hour|t)(?![a-z])"
)
ID_NAME = re.compile(r"(?:^|[\W_])(?i:id)$|[a-z]I[Dd]$")
SAMPLE_ROWS = 2_000  # An identifier is recognised by this many of its first cells.


def identifier_among(table: Table, names: Iterable[str], unwanted: Sequence[str]) -> str | None:
    """Return the column that names each row, such as an order number, if one of these does.

    A column that the user has left out may be anything, so it must be named as an identifier.
    """
    skipped = set(map(plain_name, unwanted))
    named = [name for name in names if name and not _STAMP.search(name)]
    for name in sorted(named, key=lambda name: not ID_NAME.search(name)):
        if ID_NAME.search(name) or plain_name(name) not in skipped:
            head = Column(table.column(name).cells.head(SAMPLE_ROWS))
            filled = head.text[head.text != ""]
            least = 0.5 if ID_NAME.search(name) else 0.9  # An order may have several lines.
            if filled.nunique() > least * len(head.text) and not looks_like_dates(head):
                return name
    return None


def identifier_hashes(column: Column) -> np.ndarray:
    """Hash each cell to 32 bits, with 0 for an empty one. A spreadsheet drops leading zeros."""
    cells = column.text.str.lstrip("0").to_numpy(object)
    hashes = pd.util.hash_array(cells, categorize=False).astype(np.uint32).clip(1)
    return hashes * (column.text != "").to_numpy(bool)


def time_columns(time: str | None, dates: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return the columns that say when a row was observed.

    That is the model's ``time``, or else the first date, or else any that are named as periods.
    """
    dated = [time] if time else [name for name in dates if not _STAMP.search(name)]
    return dated[:1] or [
        name for name in others if _PERIOD.search(name) and not _STAMP.search(name)
    ]


def is_stamp(name: str) -> bool:
    """Tell whether a column is named as one that an export adds."""
    return bool(_STAMP.search(name))
