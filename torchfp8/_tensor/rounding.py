"""Rounds a weight to FP8 without losing a small change to values that came from FP8.

Neighbouring e4m3 values lie 6% to 12% apart, and a fine-tune's change is mostly smaller. Rounding
to nearest would give back the old codes, so there each element moves with a probability that keeps
the change on average. Any other weight is rounded to nearest, which has less error.
"""

import math

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling
from torchfp8._tensor.form import grid_of, padded

_FLOAT32_EXPONENT = 0x7F800000
_SAMPLES = 2**16
# Higher ones would see the last bits of bf16, which rounding to even leaves uneven.
_HARMONICS = 3
# Rounding to nearest loses about twice a harmonic's size of a small change.
_LEAST_HARMONIC = 0.015
# Values that differ from the stored ones by this share of their own norm are another weight.
_UNRELATED = 0.9
# A difference of more than this share of the norm is never taken for rounding, even in bf16.
_MOST_ROUNDING = 2**-9

Parts = tuple[Tensor, Tensor]


def to_nearest(matrix: Tensor, scaling: Scaling) -> Parts:
    """Codes and scales in the operators' layouts, as the other functions here give them."""
    data, scale, *_ = ops.quantize(matrix, scaling.text)
    return data.view(torch.uint8), scale


def rounded(matrix: Tensor, scaling: Scaling) -> Parts:
    data, scale = to_nearest(matrix, scaling)
    if matrix.is_meta or not matrix.numel() or not _came_from_grid(matrix, scaling, scale):
        return data, scale
    return _stochastically(matrix, scaling, scale)


def rounded_again(matrix: Tensor, scaling: Scaling, old_scale: Tensor) -> Parts:
    """For values that were stored with `old_scale`, and have been changed."""
    scale = to_nearest(matrix, scaling)[1]
    if scaling.rounding == "none":
        # Another scale would round every element afresh. This clips by half a step at most.
        scale = torch.where(scale.isclose(old_scale, rtol=1 / 32, atol=0), old_scale, scale)
    return _stochastically(matrix, scaling, scale)


def decoded(data: Tensor, scale: Tensor, scaling: str, like: Tensor) -> Tensor:
    return ops._dequantize(data, scale, scaling, like.dtype)[: like.shape[0], : like.shape[1]]


def replacement(new: Tensor, stored: Tensor, scaling: Scaling) -> Parts | None:
    """For values that are another weight, or that FP8 holds exactly. None for a mere change."""
    parts = to_nearest(new, scaling)
    is_related = _norm(new - stored) < _UNRELATED * _norm(new)
    is_lossy = is_related and not torch.equal(new, decoded(*parts, scaling.text, new))
    return None if is_lossy else parts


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


def _came_from_grid(matrix: Tensor, scaling: Scaling, scale: Tensor) -> bool:
    """Whether values crowd at some places between two codes. Ordinary weights lie evenly there."""
    (rows, columns), limits = matrix.shape, torch.finfo(scaling.dtype)
    sample = torch.arange(0, matrix.numel(), matrix.numel() // _SAMPLES | 1, device=matrix.device)
    row, column = sample // columns, sample % columns
    grid = grid_of(scale, scaling, matrix.shape).float()
    scales = grid[row // (scaling.tile[0] or rows), column // (scaling.tile[1] or columns)]
    sizes = matrix[row, column].float().abs() / scales
    steps = _steps(sizes, scaling)
    # Zeros crowd in any weight, and the step that holds the largest value is filled only in part.
    top = ((sizes / steps).floor() * steps).max()
    places = (sizes / steps)[(sizes >= limits.tiny) & (sizes < top)]
    orders = torch.arange(1, _HARMONICS + 1, device=matrix.device).unsqueeze(1)
    harmonics = (2 * math.pi * orders * places.frac()).cos().mean(1)
    chance = 5 / math.sqrt(2 * max(len(places), 1))  # Five standard deviations.
    return bool(harmonics.abs().max() > max(_LEAST_HARMONIC, chance))


def _stochastically(matrix: Tensor, scaling: Scaling, scale: Tensor) -> Parts:
    """The values seed the draws: ranks agree, and a later rounding does not push the same way."""
    (rows, columns), limits = matrix.shape, torch.finfo(scaling.dtype)
    ones = padded(torch.ones_like(matrix, dtype=scaling.dtype))
    scales = ops._dequantize(ones, scale, scaling.text, torch.float32)[:rows, :columns]
    target = (matrix / scales).clamp_(limits.min, limits.max)
    nearest = target.to(scaling.dtype).float()
    # What a code's value became in the weight's dtype has not changed.
    is_unchanged = scales.mul_(nearest).to(matrix.dtype) == matrix
    generator = torch.Generator(matrix.device).manual_seed(int(target.view(torch.int32).sum()))
    draws, steps = scales.uniform_(generator=generator), _steps(target, scaling)
    target.div_(steps).add_(draws).floor_().mul_(steps).clamp_(limits.min, limits.max)
    codes = torch.where(is_unchanged, nearest, target, out=target).to(scaling.dtype)
    return padded(codes), scale


def _steps(scaled: Tensor, scaling: Scaling) -> Tensor:
    """The distance between the two codes around each fp32 value."""
    limits = torch.finfo(scaling.dtype)
    binade = (scaled.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
    return binade.clamp_(min=limits.tiny).mul_(limits.eps)
