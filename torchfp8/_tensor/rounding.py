"""Adds a small change to FP8 data without losing it.

Neighbouring e4m3 values lie 6% to 12% apart, and an adapter's change is mostly smaller. Rounding
to nearest would give back the old codes, so each element moves with a probability that keeps the
change on average.
"""

import torch
from torch import Tensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling

_FLOAT32_EXPONENT = 0x7F800000
# Keeps a value that is on the grid, but for fp32's rounding, where it is.
_MARGIN = 2.0**-12
# No usual one: draws that also initialized the weights would round them with a bias.
_SEED = 0x9E3779B9


def with_change(
    data: Tensor, scale: Tensor, scaling: Scaling, change: Tensor
) -> tuple[Tensor, Tensor]:
    """New codes and scales, in the operators' layouts. `change` is fp32, without the padding.

    The draws are fixed, so all ranks agree. They are mirrored for a decrease, so taking a change
    away again undoes it, except where it crossed a power of two.
    """
    rows, columns = change.shape
    change = functional.pad(change, (0, data.shape[1] - columns, 0, data.shape[0] - rows))
    target = ops._dequantize(data, scale, scaling.text, torch.float32).add_(change)
    new_scale = ops.quantize(target, scaling.text)[1]
    if scaling.rounding == "none":
        # Another scale would round every element afresh. This clips by half a step at most.
        new_scale = torch.where(new_scale.isclose(scale, rtol=1 / 32, atol=0), scale, new_scale)
    ones = torch.ones_like(data, dtype=scaling.dtype)
    target /= ops._dequantize(ones, new_scale, scaling.text, torch.float32)

    limits = torch.finfo(scaling.dtype)
    binade = (target.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
    step = binade.clamp_(min=limits.tiny).mul_(limits.eps)
    signed_step = step.copysign_(change)
    draws = torch.empty_like(target).uniform_(
        _MARGIN, 1 - _MARGIN, generator=torch.Generator(data.device).manual_seed(_SEED)
    )
    target.div_(signed_step).add_(draws).floor_().mul_(signed_step)
    return target.clamp_(limits.min, limits.max).to(scaling.dtype).view(torch.uint8), new_scale
