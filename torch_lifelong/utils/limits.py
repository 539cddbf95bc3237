"""The sizes beyond which input is refused, before memory is spent on it."""

from dataclasses import dataclass

from torch_lifelong.errors import InputError, require_positive


@dataclass(frozen=True)
class Limits:
    """Limits on the size of input. Raise any of them if your machine allows.

    Attributes:
        features: The most features of a table, once its categories are expanded.
        classes: The most labels, over all tasks together.
        memory_gb: The most memory that the encoded rows and the model are estimated to need.
        file_gb: The greatest decompressed size of one table's files.
    """

    features: int = 20_000
    classes: int = 50_000
    memory_gb: float = 32.0
    file_gb: float = 8.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_positive(f"limits.{name}", value)

    def check(self, name: str, value: float, what: str) -> None:
        """Refuse a value above its limit. ``what`` has a ``{}`` for the value."""
        if value > (limit := getattr(self, name)):
            shown = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            raise InputError(f"{what.format(shown)}, but limits.{name} is {limit:g}.")
