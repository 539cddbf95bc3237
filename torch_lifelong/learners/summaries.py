"""Task summaries as a learner stores them: those of wide tasks take less room than their rows."""

import torch
from torch import Tensor

from torch_lifelong.errors import InputError
from torch_lifelong.learners.records import Records
from torch_lifelong.numerics.summary import Summary

# From this many columns on, a summary is kept as its upper triangle in single precision.
PACKED_WIDTH = 200


class Summaries(Records[Summary]):
    """Summaries by task name. Pass one through ``rounded`` to see it as it will come back."""

    def __init__(self) -> None:
        super().__init__(Summary)

    def __getitem__(self, name: str) -> Summary:
        return _unpacked(super().__getitem__(name))

    def __setitem__(self, name: str, record: Summary) -> None:
        super().__setitem__(name, _packed(record))

    def get(self, name: str) -> Summary | None:
        """Return the summary of that name, if there is one."""
        return self[name] if name in self else None  # noqa: SIM401


def rounded(summary: Summary) -> Summary:
    """Round a summary to the precision that it is stored in."""
    stored = _packed(summary)
    if stored is not summary and not stored.rows.isfinite().all():
        raise InputError("The values of a task with this many features must stay below 1e30.")
    return _unpacked(stored)


def _packed(summary: Summary) -> Summary:
    rows = summary.rows
    if rows.ndim == 1 or rows.shape[1] < PACKED_WIDTH:
        return summary
    return summary._replace(rows=rows[_upper(rows)].float())


def _unpacked(summary: Summary) -> Summary:
    if summary.rows.ndim == 2:
        return summary
    width, size = len(summary.origin) + 1, len(summary.rows)
    height = next(r for r in range(width + 1) if r * width - r * (r - 1) // 2 == size)
    rows = summary.origin.new_zeros(height, width)
    return summary._replace(rows=rows.masked_scatter_(_upper(rows), summary.rows.to(rows.dtype)))


def _upper(rows: Tensor) -> Tensor:
    return torch.ones_like(rows, dtype=torch.bool).triu_()
