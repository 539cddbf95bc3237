"""Small lasso problems, solved exactly and in batches."""

import torch
from torch import Tensor

# Changing all wrong signs at once usually ends in a few rounds, but it can cycle. Changing only
# the first (Murty's rule) is slower, and always ends.
BLOCK_ROUNDS = 8


def lasso(gram: Tensor, linear: Tensor, penalty: Tensor | float) -> Tensor:
    """Minimise ``s' gram s / 2 - linear' s + penalty |s|_1`` for each row of ``linear``.

    The shapes are ``(..., k, k)`` and ``(..., m, k)``, and there is one penalty for all.
    """
    if gram.is_cpu:
        from torch_lifelong.numerics.kernels.sparse import descend

        codes = linear.new_zeros(linear.shape)
        arrays = (tensor.contiguous().numpy() for tensor in (gram, linear, codes))
        grams, linears, out = (array.reshape(-1, *array.shape[-2:]) for array in arrays)
        if descend(grams, linears, float(penalty), out):
            return codes
    return pivot(gram[..., None, :, :], linear, penalty)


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


def lasso_within(gram: Tensor, linear: Tensor, radius: Tensor | float) -> Tensor:
    """Minimise ``s' gram s / 2 - linear' s`` over ``|s|_1 <= radius``, for ``(m, k, k), (m, k)``.

    It follows the lasso's path, which is piecewise linear, down from the largest penalty until
    the code reaches the radius or the penalty reaches zero.
    """
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    gram = gram + torch.diag_embed(1e-9 * diagonal + (diagonal == 0))
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    code = torch.zeros_like(linear)
    level, first = linear.abs().max(-1, keepdim=True)
    signs = code.scatter(-1, first, linear.gather(-1, first).sign())
    floor, going = 1e-7 * level, level > 0
    for _ in range(10 * gram.shape[-1]):
        active = signs != 0
        face = torch.where(active[:, :, None] & active[:, None, :], gram, identity)
        direction = torch.linalg.solve_ex(face, signs[..., None])[0][..., 0]
        pull, rate = (torch.stack([code, direction], 1) @ gram).unbind(1)
        slack = linear - pull
        rises, falls = _time(level - slack, 1 - rate), _time(level + slack, 1 + rate)
        leaves = _time(code * signs, -direction * signs)
        event, which = torch.where(active, leaves, rises.minimum(falls)).min(-1, keepdim=True)
        room = radius - code.abs().sum(-1, keepdim=True)
        end = _time(room, (signs * direction).sum(-1, keepdim=True)).minimum(level - floor)
        step = torch.where(going, event.minimum(end), 0.0)
        code, level, going = code + step * direction, level - step, going & (event < end)
        if not going.any():
            break
        turned = torch.where(active, 0.0, 2.0 * (rises < falls) - 1).to(signs.dtype)
        signs = torch.where(going, signs.scatter(-1, which, turned.gather(-1, which)), signs)
        code = code * (signs != 0)
    return code


def _time(distance: Tensor, speed: Tensor) -> Tensor:
    return torch.where(speed > 0, distance.clamp_min(0) / speed, torch.inf)
