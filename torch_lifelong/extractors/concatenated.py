"""Several frozen extractors, used as one."""

from collections.abc import Mapping, Sequence

from torch import nn

from torch_lifelong.errors import require
from torch_lifelong.extractors.base import Extractor, as_extractor
from torch_lifelong.extractors.huggingface import HuggingFace


class Concatenated(Extractor):
    """Concatenates the features of several extractors. Each one's features are cached separately.

    Args:
        members: The extractors, by name or in a list. A string names a Hugging Face model.
    """

    def __init__(
        self, members: Mapping[str, nn.Module | str | None] | Sequence[nn.Module | str]
    ) -> None:
        super().__init__()
        require(isinstance(members, Mapping | list | tuple), "members", members, "a list")
        if not isinstance(members, Mapping):
            members = {
                member if isinstance(member, str) else f"{type(member).__name__} {number}": member
                for number, member in enumerate(members, 1)
            }
        self.members = {
            str(name): HuggingFace(member) if isinstance(member, str) else as_extractor(member)
            for name, member in members.items()
            if member is not None
        }
        is_flat = not any(isinstance(member, Concatenated) for member in self.members.values())
        require(bool(self.members) and is_flat, "members", list(members), "one or more networks")
        self.networks = nn.ModuleList(self.members.values())


def members_of(extractor: Extractor) -> dict[str, Extractor]:
    """Return the members of a ``Concatenated``, or any other extractor as the only member."""
    return extractor.members if isinstance(extractor, Concatenated) else {"extractor": extractor}
