"""What a sentence-transformers model does around its transformer, in that library's own layers."""

from typing import Any

from torch import nn

from torch_lifelong.extractors.base import optional

LAYERS = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")  # The supported layers.


def describe(name: str, prompt: str | None) -> tuple[dict[str, Any], nn.ModuleList]:
    """Return a model's length, prompt and layers as plain values, and the layers themselves."""
    library = optional("sentence_transformers", "huggingface")
    model = library.SentenceTransformer(name, device="cpu", trust_remote_code=False)
    first, *layers = model.float()
    if others := {type(layer).__name__ for layer in layers} - set(LAYERS):
        raise ValueError(f"its layer {min(others)} is not supported. Set pooling to mean or first.")
    chosen = model.default_prompt_name if prompt is None else prompt
    text = model.prompts.get(chosen, chosen) or ""
    recipe = {
        "length": model.max_seq_length,
        "lower_case": first.do_lower_case,
        "prompt": text,
        "prompt_length": first.preprocess([""], prompt=text).get("prompt_length", 0),
        "width": model.truncate_dim,
        "layers": [(type(layer).__name__, layer.get_config_dict()) for layer in layers],
    }
    return recipe, nn.ModuleList(layers)


def build(layers: list[tuple[str, dict[str, Any]]]) -> nn.ModuleList:
    """Rebuild described layers, without weights. A saved file can name only ``LAYERS``."""
    modules = optional("sentence_transformers.sentence_transformer.modules", "huggingface")
    built = []
    for name, settings in layers:
        if name not in LAYERS:
            raise ValueError(f"its layer {name} is not supported.")
        if activation := settings.get("activation_function"):
            settings = settings | {"activation_function": getattr(nn, activation.split(".")[-1])()}
        built.append(getattr(modules, name)(**settings))
    return nn.ModuleList(built)
