"""Small lasso problems, solved exactly and in batches."""

import torch
from torch import Tensor

# Changing all wrong signs at once usually ends in a few rounds, but it can cycle. Changing only
# the first (Murty's rule) is slower, and always ends.
BLOCK_ROUNDS = 8


def lasso(gram: Tensor, linear: Tensor, penalty: Tensor | float) -> Tensor:
    """Minimise ``s' gram s / 2 - linear' s + penalty |s|_1``, with shapes as in ``pivot``."""
    if gram.is_cpu and (gram.ndim, linear.ndim) == (2, 2):
        from torch_lifelong.numerics.kernels.sparse import descend

        codes = linear.new_zeros(linear.shape)
        arrays = gram.contiguous().numpy(), linear.contiguous().numpy()
        if descend(*arrays, float(penalty), codes.numpy()):
            return codes
    return pivot(gram, linear, penalty)


def pivot(gram: Tensor, linear: Tensor, penalty: Tensor | float) -> Tensor:
    """Solve lassos by principal pivoting, on any device and however ill-conditioned.

    Args:
        gram: ``(..., k, k)``, positive semidefinite.
        linear: ``(..., k)``, in the range of ``gram``.
        penalty: Not negative; broadcasts against ``linear``.
    """
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    # Equal or empty columns would make a face singular.
    gram = gram + torch.diag_embed(1e-10 * diagonal + (diagonal == 0))
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    limit = penalty + 1e-11 * linear.abs().amax(-1, keepdim=True)
    signs = linear.sign() * (linear.abs() > limit)
    code = torch.zeros_like(linear)
    for attempt in range(BLOCK_ROUNDS + 100 * gram.shape[-1]):
        active = signs != 0
        face = torch.where(active[..., :, None] & active[..., None, :], gram, identity)
        code = torch.linalg.solve_ex(face, ((linear - penalty * signs) * active)[..., None])[0]
        slack = linear - (gram @ code)[..., 0]
        code = code[..., 0]
        wrong = torch.where(active, code * signs < 0, slack.abs() > limit)
        if not wrong.any():
            break
        if attempt >= BLOCK_ROUNDS:
            wrong &= wrong.cumsum(-1) == 1
        signs = torch.where(wrong, slack.sign() * ~active, signs)
    return code
