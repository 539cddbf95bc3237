"""The frozen extractors of a model, as a finite set of feature maps."""

from collections.abc import Mapping

from torch import Tensor, nn

from torch_lifelong.errors import InputError


class Backbones(nn.Module):
    """Each member is one stretch of the columns, together with any columns after the last stretch.

    Args:
        widths: Of each stretch, by name. A ``Model`` sets them from its extractors.
    """

    def __init__(self, widths: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.widths = dict(widths or {})

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return each member's own columns, and then those that all share."""
        sizes = list(self.widths.values())
        if not sizes or sum(sizes) > x.shape[1]:
            raise InputError("Backbones needs the features of extractors, as from extractor=bank.")
        return list(x.split([*sizes, x.shape[1] - sum(sizes)], 1))
