"""The Lightning strategy for several ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from lightning.pytorch.strategies import DDPStrategy

from torch_lifelong.utils import distributed

Value = TypeVar("Value")


class Replicated(DDPStrategy):
    """Every rank holds the whole learner and meets every task, and they divide the costly steps.

    Stock DDP would deal the tasks out, refuse a learner with no parameters, and overwrite
    buffers. Only the first rank needs to reach the checkpoint's folder.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._open = ExitStack()

    def setup_environment(self) -> None:
        """Start dividing work."""
        super().setup_environment()
        self._open.enter_context(distributed.together())

    def configure_ddp(self) -> None:
        """Wrap nothing: a learner sums its own gradients."""

    def barrier(self, *_: Any, **__: Any) -> None:
        """Wait for the other ranks, or for word that one has failed."""
        distributed.all_gather_object(None)

    def broadcast(self, obj: Value, src: int = 0) -> Value:
        """Return one rank's value."""
        return distributed.all_gather_object(obj)[src if distributed.world_size() > 1 else 0]

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """Save on the first rank, and fail on all if that fails."""
        save: Callable[..., None] = super().save_checkpoint
        distributed.rank_zero_call(lambda: save(*arguments, **options))

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Read on the first rank, and hand the result on."""
        load = super().load_checkpoint
        return distributed.rank_zero_call(lambda: load(*arguments, **options))

    def teardown(self) -> None:
        """Stop dividing work, so that one rank can go on alone."""
        self._open.close()
        super().teardown()
