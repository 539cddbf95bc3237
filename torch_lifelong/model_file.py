"""The contents of ``model.pt``, and the refusal of any other file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_lifelong import blueprint
from torch_lifelong.errors import InputError
from torch_lifelong.storage import read_tensors, replacing

FORMAT = 1
FILE_NAME = "model.pt"


def model_file(path: str | Path) -> Path:
    """Return the file that a model's path stands for."""
    place = Path(path).expanduser()
    named = place.is_file() or (place.suffix == ".pt" and not place.is_dir())
    return place if named else place / FILE_NAME


def write(path: str | Path, learner: nn.Module, extractor: nn.Module | None, **plain: Any) -> None:
    """Save the modules, on the CPU, beside plain values."""

    def state(module: nn.Module) -> dict[str, torch.Tensor]:
        return {key: value.cpu() for key, value in module.state_dict().items()}

    contents = {
        "format": FORMAT,
        **plain,
        "learner": blueprint.describe(learner),
        "state": state(learner),
        "extractor": blueprint.describe(extractor),
        "extractor_state": extractor and state(extractor),
    }
    with replacing(model_file(path)) as file:
        torch.save(contents, file)


@contextmanager
def opened(path: str | Path, trust: bool) -> Iterator[dict[str, Any]]:
    """Give the contents with their modules rebuilt. A part that the block misses is damage."""
    file = model_file(path)
    if not file.is_file():
        raise InputError(f"There is no model at {str(file)!r}.")
    foreign = f"{str(file)!r} is damaged, or is not a torch_lifelong model."
    contents = read_tensors(file)
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise InputError(foreign)
    if contents["format"] > FORMAT:
        raise InputError(
            f"{str(file)!r} has format {contents['format']}, and this version reads up to "
            f"{FORMAT}. Upgrade torch_lifelong."
        )
    try:
        for key, state in (("learner", "state"), ("extractor", "extractor_state")):
            contents[key] = blueprint.build(contents[key], trust=trust)
            if contents[key] is not None:
                contents[key].load_state_dict(contents[state], assign=True)
        yield contents
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(foreign) from error
