"""Image models from timm and torchvision, without their classifiers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_lifelong.errors import InputError
from torch_lifelong.extractors.base import Extractor, optional
from torch_lifelong.tasks.inputs import open_image


class _Vision(Extractor):
    model: nn.Module
    transform: Any

    def prepare(self, items: Sequence[Any]) -> Tensor:
        """Apply the model's own preprocessing, to ``(n, 3, h, w)``."""
        return torch.stack([self.transform(open_image(item)) for item in items])

    def forward(self, batch: Tensor) -> Tensor:
        """Return the pooled features."""
        return self.model(batch).flatten(1)


class Timm(_Vision):
    """A timm model by name. ``fetch=False`` leaves its weights to be loaded."""

    def __init__(self, name: str, fetch: bool = True) -> None:
        super().__init__()
        timm, own = optional("timm", "timm"), name.removeprefix("timm/")
        if not timm.is_model(own):
            raise InputError(f"timm has no model {name!r}; timm.list_models() names them.")
        try:
            self.model = timm.create_model(own, pretrained=fetch, num_classes=0)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot load the timm model {name!r}: {error}") from error
        self.name, self.fetch = name, False  # a saved model holds the weights
        self.transform = timm.data.create_transform(
            **timm.data.resolve_model_data_config(self.model)
        )
        self.eval()


class TorchVision(_Vision):
    """A torchvision classifier by name. ``fetch=False`` leaves its weights to be loaded."""

    def __init__(self, name: str, weights: str = "DEFAULT", fetch: bool = True) -> None:
        super().__init__()
        models = optional("torchvision.models", "torchvision")
        try:
            chosen = models.get_model_weights(name)[weights]
            self.model = models.get_model(name, weights=chosen if fetch else None)
            layers = [key for key, each in self.model.named_modules() if type(each) is nn.Linear]
            self.model.set_submodule(layers[-1], nn.Identity())
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"Cannot load the torchvision model {name!r}: {error}") from error
        self.name, self.weights, self.fetch = name, chosen.name, False
        self.transform = chosen.transforms()
        self.eval()
