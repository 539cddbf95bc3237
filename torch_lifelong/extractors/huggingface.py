"""Image and text models from the Hugging Face hub, or from a folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from torch_lifelong.core.inputs import open_image
from torch_lifelong.errors import InputError, require, require_count
from torch_lifelong.extractors.base import Extractor, floats, optional
from torch_lifelong.utils.random import seeded

POOLINGS = ("mean", "first")
# Settings by which a config can name code to fetch and run.
_CODE = ("auto_map", "implementation", "quantization_config", "custom_pipelines")


class HuggingFace(Extractor):
    """A pretrained model with its own preprocessing. Code in its repository is never run.

    Args:
        name: On the hub, or a folder.
        size: Of images in pixels, if not the model's own; or the most tokens of a text.
        pooling: ``"mean"`` of the tokens, or the ``"first"``; by default the mean for text, and
            the first for images. Convolutional models are always averaged.
        files: The model's config and preprocessing, which a saved model holds. With them, nothing
            is fetched, and the weights are left to be loaded.
    """

    def __init__(
        self,
        name: str,
        size: int | None = None,
        pooling: str | None = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        require(pooling in (None, *POOLINGS), "pooling", pooling, "mean or first")
        if size is not None:
            require_count("size", size)
        self.name, self.size, self.pooling = name, size, pooling
        library = optional("transformers", "huggingface")
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        try:
            self.files = dict(files or _fetch(library, str(Path(name).expanduser())))
            self.takes_images = "preprocessor_config.json" in self.files
            config, self.processor = _open(library, self.files, self.takes_images)
            options = {"dtype": torch.float32, "trust_remote_code": False}
            with seeded(0):  # for layers that the checkpoint lacks
                model = (
                    library.AutoModel.from_config(config, **options)
                    if files
                    else library.AutoModel.from_pretrained(
                        str(Path(name).expanduser()), config=config, **options
                    )
                )
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"Cannot load the Hugging Face model {name!r}: {cause}") from error
        if config.is_encoder_decoder:
            model = model.get_encoder()
        self.model = getattr(model, "vision_model", model) if self.takes_images else model
        self.eval()

    def prepare(self, items: Sequence[Any]) -> Tensor:
        """Return pixels ``(n, 3, h, w)``, or ``(n, 2, tokens)``: token numbers and their mask."""
        if self.takes_images:
            images = [open_image(item) for item in items]
            return self.processor(images, return_tensors="pt", **self._sizes())["pixel_values"]
        if not isinstance(items[0], str):
            raise InputError(f"{self.name} takes text. Name the column in data.input.")
        most = min(self.size or 512, self.processor.model_max_length)
        found = self.processor(list(items), truncation=True, max_length=most)["input_ids"]
        batch = torch.zeros(len(found), 2, max(1, *map(len, found)), dtype=torch.long, device="cpu")
        for row, tokens in zip(batch, found, strict=True):
            row[0, : len(tokens)], row[1, : len(tokens)] = row.new_tensor(tokens), 1
        return batch

    def forward(self, batch: Tensor) -> Tensor:
        """Return the pooled last hidden state."""
        if not self.takes_images:
            tokens, mask = batch.unbind(1)
            states = self.model(input_ids=tokens, attention_mask=mask).last_hidden_state
            mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)
            return states[:, 0] if self.pooling == "first" else mean
        # ViT stretches its positions to another size only if asked.
        more = {"interpolate_pos_encoding": True} if self.model.config.model_type == "vit" else {}
        states = self.model(floats(batch, next(self.parameters())), **more).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states.mean(1) if self.pooling == "mean" else states[:, 0]

    def _sizes(self) -> dict[str, Any]:
        if self.size is None:
            return {}
        square = {"height": self.size, "width": self.size}
        if "shortest_edge" not in dict(self.processor.size):
            return {"size": square}
        crop = {"crop_size": square} if getattr(self.processor, "do_center_crop", False) else {}
        return {"size": {"shortest_edge": self.size}, **crop}


def _fetch(library: Any, name: str) -> dict[str, str]:
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        raise ValueError("it is a timm model, so use extractor=timm.")
    sees = hasattr(config, "num_channels") or hasattr(config, "vision_config")
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        _reader(library, sees).from_pretrained(name, trust_remote_code=False).save_pretrained(
            folder
        )
        return {file.name: file.read_text("utf-8") for file in sorted(Path(folder).glob("*.json"))}


def _open(library: Any, files: Mapping[str, str], images: bool) -> tuple[Any, Any]:
    with TemporaryDirectory() as folder:
        for name, text in files.items():
            if name.endswith("config.json"):
                text = json.dumps(json.loads(text, object_hook=_without_code))
            (Path(folder) / Path(name).name).write_text(text, "utf-8")
        kinds = (library.AutoConfig, _reader(library, images))
        config, reader = (kind.from_pretrained(folder, trust_remote_code=False) for kind in kinds)
    return config, reader


def _reader(library: Any, images: bool) -> Any:
    return library.AutoImageProcessor if images else library.AutoTokenizer


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not any(c in key for c in _CODE)}
