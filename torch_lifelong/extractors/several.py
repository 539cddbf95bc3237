"""A bank of frozen extractors."""

from collections.abc import Mapping, Sequence

from torch import nn

from torch_lifelong.errors import require
from torch_lifelong.extractors.base import Extractor, as_extractor
from torch_lifelong.extractors.huggingface import HuggingFace


class Concatenated(Extractor):
    """Extractors whose features lie side by side. Each is cached on its own.

    Args:
        members: By name or in a list. A text is the name of a Hugging Face model.
    """

    def __init__(
        self, members: Mapping[str, nn.Module | str | None] | Sequence[nn.Module | str]
    ) -> None:
        super().__init__()
        require(isinstance(members, Mapping | list | tuple), "members", members, "a list")
        if not isinstance(members, Mapping):
            members = {
                each if isinstance(each, str) else f"{type(each).__name__} {place}": each
                for place, each in enumerate(members, 1)
            }
        self.members = {
            str(name): HuggingFace(each) if isinstance(each, str) else as_extractor(each)
            for name, each in members.items()
            if each is not None
        }
        flat = not any(isinstance(each, Concatenated) for each in self.members.values())
        require(bool(self.members) and flat, "members", list(members), "one or more networks")
        self.networks = nn.ModuleList(self.members.values())


def members_of(extractor: Extractor) -> dict[str, Extractor]:
    """Return a bank's members, or any other extractor as a bank of one."""
    return extractor.members if isinstance(extractor, Concatenated) else {"extractor": extractor}


Several = Concatenated
