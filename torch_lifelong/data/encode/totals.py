"""Rows that sum up other rows, as a spreadsheet's totals do."""

from itertools import compress

from torch_lifelong.data.groups import Groups
from torch_lifelong.data.parse.cells import plain_name
from torch_lifelong.errors import InputError

TOTALS = ("total", "totals", "grand total", "subtotal")


def refuse_total_tasks(groups: Groups, column: object) -> None:
    """Refuse a task whose name, in this ``column``, says that it sums up the others."""
    is_rare = (groups.sizes == 1) | (groups.sizes < groups.sizes.max() / 4)
    for name in (name for name in compress(groups.names, is_rare) if "total" in name.lower()):
        task, _, last = name.rpartition(" ")
        subtotal = last.lower() == "total" and task in groups.names
        if subtotal or plain_name(name).rstrip(":") in TOTALS:
            raise InputError(
                f"Column {column!r} has a row named {name!r}, which looks like a "
                "spreadsheet's total. Remove that row, or rename the task."
            )
