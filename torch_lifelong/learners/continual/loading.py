"""A task's inputs as batches: prepared once if they are small, and otherwise streamed."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_lifelong.core.inputs import Inputs
from torch_lifelong.extractors import Extractor
from torch_lifelong.extractors.extraction import prefetched, prepare_tensor
from torch_lifelong.utils.random import seeded

# Prepared inputs of up to HELD_BYTES bytes are kept on the device for the whole task.
HELD_BYTES = 2**28


def prepared(extractor: Extractor, x: Any) -> Tensor:
    """Return inputs as the extractor takes them. Rows are floats, but for an embedding."""
    if isinstance(x, Tensor):
        first = next((m for m in extractor.modules() if list(m.parameters(recurse=False))), None)
        return x.long() if isinstance(first, nn.Embedding | nn.EmbeddingBag) else x.float()
    return prepare_tensor(extractor, x)


class Loader:
    """Gives the prepared inputs at any positions.

    Texts are streamed, so that each batch is padded only to its own longest; and so are the items
    of a ``Dataset``, which may come out differently each time.
    """

    def __init__(
        self, extractor: Extractor, x: Any, device: torch.device, workers: int | None
    ) -> None:
        self.extractor, self.x, self.device = extractor, x, device
        self.workers = min(max((os.cpu_count() or 1) - 2, 0), 8) if workers is None else workers
        is_fixed = not isinstance(x, Inputs) or x.is_fixed
        is_small = is_fixed and len(x) * prepared(extractor, x[:1]).nbytes <= HELD_BYTES
        self._held = prepared(extractor, x).to(device) if is_small else None

    def __getitem__(self, rows: Tensor) -> Tensor:
        if self._held is None:
            return prepared(self.extractor, self.x[rows]).to(self.device)
        return self._held.index_select(0, rows.to(self.device))

    def stream(self, plan: Sequence[tuple[Tensor, int]]) -> Iterator[Tensor]:
        """Yield the inputs for each entry of positions, and of a seed for any random transform."""
        if self._held is not None:
            yield from (self[rows] for rows, _ in plan)
            return
        prepare = partial(_prepared_with_seed, self.extractor, self.x)
        workers = self.workers if isinstance(self.x, Inputs) else 0
        for batch in prefetched(prepare, plan, workers, self.device):
            yield batch.to(self.device, non_blocking=True)


def _prepared_with_seed(extractor: Extractor, x: Any, entry: tuple[Tensor, int]) -> Tensor:
    rows, seed = entry
    with seeded(seed):
        return prepared(extractor, x[rows])
