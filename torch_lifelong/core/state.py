"""Learner state whose size is not known in advance."""

import json
import math
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from contextlib import contextmanager
from copy import copy
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.task import Label, Task
from torch_lifelong.errors import InputError
from torch_lifelong.numerics.summary import Summary

Record = TypeVar("Record", bound=NamedTuple)
# From this many columns on, a summary is kept as its upper triangle in single precision.
PACKED_WIDTH = 200


def to_bytes(value: object) -> Tensor:
    """Write plain values as JSON in a tensor, so that a state dict holds only tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def from_bytes(encoded: Tensor) -> Any:
    """Read what ``to_bytes`` wrote."""
    return json.loads(encoded.cpu().numpy().tobytes())


class Records(nn.Module, Generic[Record]):
    """A dictionary of named tuples of tensors that saves, loads and moves with its module.

    Shapes may differ between records. The state dict packs each field into one flat tensor,
    so ten thousand tasks save as quickly as their bytes allow. Records follow ``.to(device)``
    but keep their dtype. Treat them as immutable: replace a record to change it. ``nbytes`` is
    a running total of their size.

    >>> class Line(NamedTuple):
    ...     slope: Tensor
    >>> lines, fresh = Records(Line), Records(Line)
    >>> lines["leeds"] = Line(torch.ones(2))
    >>> _ = fresh.load_state_dict(lines.state_dict())
    >>> fresh["leeds"]
    Line(slope=tensor([1., 1.]))
    """

    anchor: Tensor

    def __init__(self, record: type[Record]) -> None:
        super().__init__()
        self._record: Any = record
        self._records: dict[str, Record] = {}
        self.nbytes = 0
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)

    def __getitem__(self, name: str) -> Record:
        return self._records[name]

    def __setitem__(self, name: str, record: Record) -> None:
        self.nbytes += _size(record) - _size(self._records.get(name, ()))
        self._records[name] = self._record(*map(_own, record))

    def __delitem__(self, name: str) -> None:
        self.nbytes -= _size(self._records.pop(name))

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def get(self, name: str) -> Record | None:
        """Return the record of that name, if there is one."""
        return self._records.get(name)

    def clear(self) -> None:
        """Drop all records. A shallow copy keeps them."""
        self._records, self.nbytes = {}, 0

    def reset(self, records: Mapping[str, Record]) -> None:
        """Hold these records alone."""
        self.clear()
        for name, record in records.items():
            self[name] = record

    def values(self) -> ValuesView[Record]:
        """Return the records in the order first stored."""
        return self._records.values()

    def items(self) -> ItemsView[str, Record]:
        """Return the names and records in the order first stored."""
        return self._records.items()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.anchor.device
        super()._apply(fn, recurse)
        if self.anchor.device != before:
            for name, record in self.items():
                self[name] = self._record(*(field.to(self.anchor.device) for field in record))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        shapes = {name: [field.shape for field in record] for name, record in self.items()}
        destination[prefix + "shapes"] = to_bytes(shapes)
        for index, field in enumerate(self._record._fields):
            parts = [record[index].reshape(-1) for record in self.values()]
            destination[prefix + field] = torch.cat(parts) if parts else self.anchor.clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *report: Any) -> None:
        _metadata, _strict, missing, *_ = report
        keys = [prefix + field for field in ("shapes", *self._record._fields)]
        if absent := [key for key in keys if key not in state_dict]:
            missing.extend(absent)
            return
        shapes = from_bytes(state_dict[keys[0]])
        fields = []
        for index, key in enumerate(keys[1:]):
            sizes = [shape[index] for shape in shapes.values()]
            parts = state_dict[key].to(self.anchor.device).split([math.prod(s) for s in sizes])
            fields.append([part.view(size) for part, size in zip(parts, sizes, strict=True)])
        self.clear()
        for name, record in zip(shapes, zip(*fields, strict=True), strict=True):
            self[name] = self._record(*record)


def _size(record: tuple[Any, ...]) -> int:
    return sum(field.nbytes for field in record)


def _own(tensor: Tensor) -> Tensor:
    """Give a tensor the layout that it would have after loading.

    BLAS rounds differently with strides and alignment, and a view keeps its whole base alive.
    """
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Slot(Records[Record]):
    """Holds one record, or none before the first task."""

    def peek(self) -> Record | None:
        """Return the record, if there is one."""
        return self.get("")

    @property
    def value(self) -> Record:
        """The record, which must be there."""
        return self[""]

    def put(self, record: Record) -> None:
        """Replace the record."""
        self[""] = record


@contextmanager
def transaction(module: nn.Module) -> Iterator[None]:
    """Put a module and its children back as they were if the block fails.

    Records are never changed in place, so it is enough to remember which there were.
    """
    attributes = [(vars(each), _snapshot(vars(each))) for each in module.modules()]
    values = [(each, each.clone()) for each in (*module.parameters(), *module.buffers())]
    try:
        yield
    except BaseException:
        for present, before in attributes:
            present.clear()
            present.update(before)
        for tensor, value in values:
            tensor.data = value
        raise


def _snapshot(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy(v) if isinstance(v, dict | list) else v for k, v in attributes.items()}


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


class Rows(NamedTuple):
    """A task's features ``(n, d)`` and targets ``(n,)``, as a record."""

    x: Tensor
    y: Tensor

    def as_task(self, name: str, kind: Kind, classes: tuple[Label, ...]) -> Task:
        """Return the rows as a task. They were checked when they arrived."""
        return Task.__new__(Task).replace(name=name, kind=kind, classes=classes, x=self.x, y=self.y)


def with_earlier_rows(task: Task, earlier: Rows | None) -> Task:
    """Put a task's earlier rows before its new ones, in a copy that the caller cannot alter."""
    if earlier is None:
        return task.replace(x=task.x.clone(), y=task.y.clone())
    return task.replace(x=torch.cat([earlier.x, task.x]), y=torch.cat([earlier.y, task.y]))
