"""LayerNorm and RMSNorm: what the block takes of one, and the forward of one that stands alone."""

from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._native import _C
from torchfp8._nn.block import Norm, are_plain, block
from torchfp8._nn.patterns import TorchNorm, WrittenOutNorm, bypassable_pattern
from torchfp8._torch_compat import autocast_widens

# What `nn.RMSNorm(eps=None)` adds, whatever the input's dtype.
_DEFAULT_EPSILON = torch.finfo(torch.float32).eps


def shape_of(module: Any, pattern: TorchNorm | WrittenOutNorm) -> tuple[int, ...]:
    if isinstance(pattern, TorchNorm):
        return tuple(module.normalized_shape)
    return tuple(getattr(module, pattern.weight).shape)


def fits_kernel(shape: tuple[int, ...]) -> bool:
    return (
        len(shape) == 1 and 0 < shape[0] <= _C.WIDEST_NORM and not shape[0] % _C.NORM_WIDTH_MULTIPLE
    )


def as_norm(module: nn.Module | None, x: Tensor) -> Norm | None:
    """What the block takes in place of `module(x)`. None if the module must be called."""
    pattern = None if module is None else bypassable_pattern(module)
    return (
        _arguments(module, pattern, x) if isinstance(pattern, (TorchNorm, WrittenOutNorm)) else None
    )


def factor_of(module: nn.Module, pattern: WrittenOutNorm) -> tuple[Tensor, float]:
    """What multiplies the normalized values, and epsilon."""
    weight, epsilon = getattr(module, pattern.weight), pattern.epsilon
    epsilon = getattr(module, epsilon) if isinstance(epsilon, str) else epsilon
    return 1 + weight.float() if pattern.adds_one else weight, float(epsilon)


def norm_forward(
    module: nn.Module, pattern: TorchNorm | WrittenOutNorm, x: Tensor
) -> Tensor | None:
    """None where the kernels would not give the module's own result, with its strides."""
    if not are_plain(x):
        return None
    in_order = list(range(x.dim()))
    # LayerNorm's result is contiguous. RMSNorm's has the input's order on some devices.
    order = in_order if pattern == TorchNorm(centered=True) else _memory_order(x)
    if order is None or (isinstance(pattern, TorchNorm) and order != in_order):
        return None
    if (norm := _arguments(module, pattern, x := x.float() if _widens(pattern, x) else x)) is None:
        return None
    if order == in_order:
        return block(x, norm)[0]
    return block(x.permute(order), norm)[0].movedim(in_order, order)


def _arguments(module: Any, pattern: TorchNorm | WrittenOutNorm, x: Tensor) -> Norm | None:
    own = getattr(module, pattern.weight) if isinstance(pattern, WrittenOutNorm) else None
    shape = shape_of(module, pattern) if own is None else tuple(own.shape)
    if not (are_plain(x, own) and x.shape[-1:] == shape and fits_kernel(shape)):
        return None
    if isinstance(pattern, WrittenOutNorm):
        factor, epsilon = factor_of(module, pattern)
        rounding = x.dtype if pattern.rounds_before_weight else torch.float32
        return Norm(factor, None, epsilon, False, rounding)
    weight, bias = module.weight, module.bias if pattern.centered else None
    if _widens(pattern, x):
        weight, bias = (each if each is None else each.float() for each in (weight, bias))
    if not are_plain(x, weight, bias) or (_widens(pattern, x) and x.dtype != torch.float32):
        return None
    epsilon = _DEFAULT_EPSILON if module.eps is None else module.eps
    return Norm(weight, bias, epsilon, pattern.centered, torch.float32)


def _widens(pattern: TorchNorm | WrittenOutNorm, x: Tensor) -> bool:
    if not isinstance(pattern, TorchNorm) or x.is_meta:
        return False
    return autocast_widens("layer_norm" if pattern.centered else "rms_norm", x.device.type)


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, which elementwise operators give their result.

    None where that order is unclear, or does not end in the last dimension.
    """
    if x.is_contiguous():
        return list(range(x.dim()))
    if 0 in x.stride():
        return None
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    return order if order[-1] == x.dim() - 1 else None
