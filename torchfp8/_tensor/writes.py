"""Tells what a write has done to a stored weight: undone a change, replaced it, or changed it."""

import torch
from torch import Tensor

from torchfp8._native import ops

# Values that differ from the stored ones by this share of their own norm are another weight.
_UNRELATED = 0.9
# A difference of more than this share of the norm is never taken for rounding, even in bf16.
_MOST_ROUNDING = 2**-9


def decoded(data: Tensor, scale: Tensor, scaling: str, like: Tensor) -> Tensor:
    return ops._dequantize(data, scale, scaling, like.dtype)[: like.shape[0], : like.shape[1]]


def replacement(new: Tensor, stored: Tensor, scaling: str) -> tuple[Tensor, Tensor] | None:
    """Codes and scales for values that are another weight, or that FP8 holds exactly."""
    data, scale, *_ = ops.quantize(new, scaling)
    is_related = _norm(new - stored) < _UNRELATED * _norm(new)
    is_lossy = is_related and not torch.equal(new, decoded(data, scale, scaling, new))
    return None if is_lossy else (data.view(torch.uint8), scale)


def undoes(new: Tensor, old: Tensor | None, stored: Tensor) -> bool:
    """Whether `new` has taken `old` back to `stored`, but for the rounding of both sums."""
    if old is None:
        return False
    change, left, eps = old - stored, new - stored, torch.finfo(new.dtype).eps
    if not _norm(left) < _norm(change).minimum(min(4 * eps, _MOST_ROUNDING) * _norm(old)):
        return False
    return bool((left.abs_() <= stored.abs().add_(change.abs().max()).mul_(2 * eps)).all())


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)
