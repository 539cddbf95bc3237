"""The frozen extractors of a model, and the members that EWA-LL makes of them."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from torch_lifelong.errors import InputError, require

# A mixture that favours a backbone gives it this many times the share of each other one.
FAVOUR = 3


class Member(NamedTuple):
    """One way to put backbones side by side.

    ``scaling`` says what is done to each backbone's rows first. ``"task"`` centres them within
    the task and gives them a mean squared length of one. ``"unit"`` centres them on the mean of
    all tasks and gives each a length of one. ``"metric"`` then applies the learned ``Metric``.
    """

    name: str
    scaling: str
    shares: tuple[float, ...]  # of each backbone in the inner product; they sum to one


class Backbones(nn.Module):
    """Each backbone is a stretch of the columns. All members share any columns after the last.

    Args:
        widths: Of each stretch, by name. A ``Model`` sets them from its extractors.
        combine: Besides each backbone alone, weigh their concatenations and learned metrics.

    >>> [member.name for member in Backbones({"a": 8, "b": 4}).members()][:4]
    ['a', 'b', 'concatenation of all', 'a, learned metric']
    """

    def __init__(self, widths: Mapping[str, int] | None = None, combine: bool = True) -> None:
        super().__init__()
        require(isinstance(combine, bool), "combine", combine, "true or false")
        self.widths, self.combine = dict(widths or {}), combine

    def members(self) -> list[Member]:
        """List the members. The first are the backbones alone, in the order of ``widths``."""
        names = list(self.widths)

        def shares(chosen: str | None, own: float, others: float) -> tuple[float, ...]:
            parts = [own if name == chosen else others for name in names]
            return tuple(part / sum(parts) for part in parts)

        mixtures = [(name, shares(name, 1, 0)) for name in names]
        members = [Member(name, "task", mixture) for name, mixture in mixtures]
        if not self.combine:
            return members
        if len(names) > 1:
            members.append(Member("concatenation of all", "unit", even := shares(None, 1, 1)))
            mixtures.append(("concatenation of all", even))
            mixtures += [(f"concatenation favouring {n}", shares(n, FAVOUR, 1)) for n in names]
        if len(names) > 2:
            mixtures += [(f"concatenation without {n}", shares(n, 0, 1)) for n in names]
        return members + [Member(f"{name}, learned metric", "metric", s) for name, s in mixtures]

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return each backbone's own columns, and then those that all share."""
        sizes = list(self.widths.values())
        if not sizes or sum(sizes) > x.shape[1]:
            raise InputError("Backbones needs the features of extractors, as from extractor=bank.")
        return list(x.split([*sizes, x.shape[1] - sum(sizes)], 1))
