"""Reading JSON and JSON Lines."""

import io
import json
from collections.abc import Callable
from typing import Any

import pandas as pd

from torch_lifelong.data.io import header
from torch_lifelong.errors import InputError

JSON = (".jsonl", ".ndjson", ".json")


def read(text: str, count: Callable[[int], None]) -> pd.DataFrame:
    """Read JSON objects, one a line or all in a list. Inner objects give columns such as a.b.

    ``count`` is told how many cells the gaps among the fields add, before they are made.
    """
    if text.lstrip().startswith("["):
        records = dict(enumerate(json.loads(text), 1))
    else:
        records = {}
        for number, line in enumerate(io.StringIO(text, None), 1):
            try:
                records |= {number: json.loads(line)} if line.strip() else {}
            except json.JSONDecodeError as error:
                raise InputError(f"line {number} is not JSON: {error.msg}.") from error
    rows = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"row {number} is not an object with named fields.")
        rows[number] = _flat(record)
    names = dict.fromkeys(name for row in rows.values() for name in row)
    count(len(rows) * len(names) - sum(map(len, rows.values())))
    columns = {name: header.column([row.get(name) for row in rows.values()]) for name in names}
    return pd.DataFrame(columns).set_axis(list(rows)) if columns else pd.DataFrame()


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + key
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
