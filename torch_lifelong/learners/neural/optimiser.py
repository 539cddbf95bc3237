"""An optimiser's state as records, so that it saves, moves and rolls back with its learner."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torch_lifelong.core.state.records import Records, Slot, from_bytes, to_bytes
from torch_lifelong.errors import InputError, require, suggestion

UNFIT = {"Muon": "matrices, and a network has biases too", "SparseAdam": "sparse gradients"}


class Value(NamedTuple):
    """One tensor, as a record."""

    value: Tensor


class Optimiser(nn.Module):
    """Any of ``torch.optim`` by name, or an optimiser's class, with its options."""

    def __init__(self, kind: str | type, options: Mapping[str, Any]) -> None:
        super().__init__()
        known = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
        if isinstance(kind, str) and not isinstance(known.get(kind.lower()), type):
            hint = suggestion(kind, torch.optim.__all__)
            raise InputError(f"torch.optim has no {kind!r}. {hint}")
        require(isinstance(kind, str) or callable(kind), "optimizer", kind, "a name or a class")
        self.kind: Any = known[kind.lower()] if isinstance(kind, str) else kind
        self.options = dict(options)
        try:
            trial = self.fresh([torch.zeros(1, 1, device="cpu")])
        except (TypeError, ValueError) as error:
            raise InputError(f"The optimizer's options do not suit it: {error}") from error
        for base in type(trial).__mro__:
            if base.__name__ in UNFIT:
                raise InputError(f"{base.__name__} takes only {UNFIT[base.__name__]}. Use Adam.")
        self.layout = Slot(Value)
        self.tensors = Records(Value, shared=True)

    def fresh(self, parameters: Iterable[Tensor]) -> Any:
        """Return an optimiser with no state."""
        return self.kind(parameters, **self.options)

    @contextmanager
    def resumed(self, parameters: Iterable[Tensor]) -> Iterator[Any]:
        """Yield an optimiser with the stored state, and store its state afterwards."""
        optimiser = self.fresh(parameters)
        if self.layout:
            state = tree_map_only(str, self._fetch, from_bytes(self.layout.value.value))
            saved = {"state": {int(place): entry for place, entry in state.items()}}
            optimiser.load_state_dict(optimiser.state_dict() | saved)
        yield optimiser
        self.keep(optimiser)

    def fuse(self) -> None:
        """Update all parameters in one kernel, if it can and no option says otherwise."""
        is_quicker = self.kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        if is_quicker and not self.options.keys() & {"fused", "foreach", "differentiable"}:
            self.options["fused"] = True

    def keep(self, optimiser: Any) -> None:
        """Store the state of an optimiser."""
        keys = map(str, count())

        def store(tensor: Tensor) -> str:
            self.tensors[key := next(keys)] = Value(tensor.detach().to(self.tensors.anchor.device))
            return f"{key} {str(tensor.dtype).removeprefix('torch.')}"

        layout = tree_map_only(Tensor, store, optimiser.state_dict()["state"])
        self.layout.put(Value(to_bytes(layout)))

    def _fetch(self, reference: str) -> Tensor:
        key, dtype = reference.split()
        value = self.tensors[key].value.to(getattr(torch, dtype), copy=True)
        return value if value.ndim else value.cpu()  # step counts live there
