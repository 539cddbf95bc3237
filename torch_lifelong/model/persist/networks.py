"""What a state dict leaves out of a network: its hooks, and which weights are tied or frozen."""

from typing import Any

from torch import nn

_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]
# These libraries add hooks of their own while a model runs, and add them again after loading.
_LIBRARIES = ("transformers", "timm")


def hook_counts(layer: nn.Module) -> list[int]:
    """Count a layer's own hooks of each kind."""

    def is_counted(hook: Any) -> bool:
        return not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES)

    return [sum(map(is_counted, vars(layer).get(name, {}).values())) for name in _HOOKS]


def has_same_weights(network: nn.Module, twin: nn.Module) -> bool:
    """Tell whether two networks have weights of the same names and shapes, and as many hooks."""

    def outline(module: nn.Module) -> Any:
        shapes = {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
        return shapes, sum(sum(hook_counts(layer)) for layer in module.modules())

    return outline(network) == outline(twin)


def has_same_layers(network: nn.Module, twin: nn.Module) -> bool:
    """Tell whether a rebuilt network has the same classes and hooks, and torch's same settings."""
    layers = dict(network.named_modules(remove_duplicate=False))
    others = dict(twin.named_modules(remove_duplicate=False))
    return list(layers) == list(others) and all(map(_is_alike, layers.values(), others.values()))


def _is_alike(layer: nn.Module, twin: nn.Module) -> bool:
    if type(layer).__name__ != type(twin).__name__ or hook_counts(layer) != hook_counts(twin):
        return False
    if ("forward" in vars(layer)) != ("forward" in vars(twin)):
        return False
    if not type(layer).__module__.startswith("torch.nn."):
        return True
    settings = [name for name in vars(twin) if not name.startswith("_") and name != "training"]
    return all(repr(vars(layer).get(name)) == repr(vars(twin)[name]) for name in settings)


def weight_roles(module: nn.Module) -> dict[str, Any]:
    """Return the names of the frozen weights, and for each tied weight the first of its names."""
    first: dict[int, str] = {}
    frozen, tied = [], {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        if first.setdefault(id(weight), name) != name:
            tied[name] = first[id(weight)]
        elif not weight.requires_grad:
            frozen.append(name)
    return {"frozen": frozen, "tied": tied}


def restore_roles(module: nn.Module, roles: dict[str, Any]) -> None:
    """Freeze and tie the weights that ``weight_roles`` listed."""
    for name in roles.get("frozen", ()):
        module.get_parameter(name).requires_grad_(False)
    for name, first in roles.get("tied", {}).items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, module.get_parameter(first))
