"""A single row whose task is named as a spreadsheet's total."""

from itertools import compress

from torch_lifelong.data.groups import Groups
from torch_lifelong.data.parse.cells import plain_name
from torch_lifelong.errors import InputError

TOTALS = ("total", "totals", "grand total", "subtotal")


def refuse_total_tasks(groups: Groups, column: object) -> None:
    """Refuse a task of one row whose name, in this ``column``, says that it sums up the others."""
    lone = list(compress(groups.names, groups.sizes == 1))
    if not all("total" in name.lower() for name in lone):  # One row is usual in this table.
        return
    for name in lone:
        task, _, last = name.rpartition(" ")
        subtotal = last.lower() == "total" and task in groups.names
        if subtotal or plain_name(name).rstrip(":") in TOTALS:
            raise InputError(
                f"Column {column!r} has a row named {name!r}, which looks like a "
                "spreadsheet's total. Remove that row, or rename the task."
            )
