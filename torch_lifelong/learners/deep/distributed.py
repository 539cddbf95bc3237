"""An extractor's forward and backward passes, divided between ranks by rows.

The closed-form head couples the rows of a batch, so gradients cannot be averaged as in DDP.
Every rank computes the whole loss from all the features, and sends back only its own rows' part.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torch_lifelong.utils import distributed


def divided_features(extract: Callable[[Tensor], Tensor], batch: Tensor, like: Tensor) -> Tensor:
    """Return ``extract(batch)``, which depends on the weights through this rank's rows alone."""
    if distributed.world_size() == 1:
        return extract(batch)
    own: list[Tensor] = []

    def work(rows: slice) -> list[Tensor]:
        own.append(extract(batch[rows]))
        return own

    (whole,), rows = distributed.divided(work, len(batch), like), distributed.share(len(batch))
    # So that `backward` has somewhere to go on a rank with no rows.
    whole.requires_grad_(torch.is_grad_enabled())
    return torch.cat([whole[: rows.start], *own, whole[rows.stop :]])


def sum_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Give every rank the whole batch's gradients. One that no rank has stays ``None``."""
    if distributed.world_size() == 1:
        return
    had = distributed.all_gather_object([each.grad is not None for each in parameters])
    if used := [each for each, *some in zip(parameters, *had, strict=True) if any(some)]:
        own = [torch.zeros_like(each) if each.grad is None else each.grad for each in used]
        for each, total in zip(used, distributed.all_reduce(own), strict=True):
            each.grad = total
