"""A finite set of feature maps."""

from collections.abc import Iterable
from itertools import chain
from typing import Self

from torch import Tensor, nn
from torch.nn.functional import pad

from torch_lifelong.errors import InputError, require


class Bank(nn.Module):
    """Any modules from rows ``(n, d)`` to features, of any widths. They are never trained.

    Args:
        members: The modules, all equally likely under the prior.
        intercept: Add a constant feature to each.
    """

    def __init__(self, members: Iterable[nn.Module], *, intercept: bool = False) -> None:
        super().__init__()
        modules = list(members)
        valid = bool(modules) and all(isinstance(member, nn.Module) for member in modules)
        require(valid, "members", modules, "one or more nn.Modules")
        self.members = nn.ModuleList(modules).eval()
        self.intercept = intercept

    def train(self, mode: bool = True) -> Self:
        """Leave the members in evaluation mode, so that dropout and batch norm stay still."""
        self.training = mode
        return self

    def forward(self, x: Tensor, some: slice = slice(None)) -> list[Tensor]:
        """Return the features ``(n, width)`` of each of ``some`` members, in the dtype of ``x``."""
        features = []
        for index, member in list(enumerate(self.members))[some]:
            tensors = chain(member.parameters(), member.buffers())
            dtype = next((held.dtype for held in tensors if held.is_floating_point()), x.dtype)
            try:
                z = member(x.to(dtype, copy=True))  # it may work in place
            except (RuntimeError, IndexError) as error:
                raise InputError(f"Bank member {index} cannot take these rows: {error}") from error
            require(isinstance(z, Tensor), f"Bank member {index}'s output", type(z), "a tensor")
            z = z[:, None] if z.ndim == 1 else z.flatten(1)
            features.append(pad(z.to(x.dtype), (0, int(self.intercept)), value=1.0))
        return features
