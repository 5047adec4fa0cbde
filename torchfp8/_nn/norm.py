"""LayerNorm and RMSNorm, reporting their output's amaxes to the FP8 layer that follows."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from torchfp8._native import _C, ops
from torchfp8._recipe import Recipe
from torchfp8._state.shared_casts import Scope, scope_of
from torchfp8._state.site_state import states_of
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._tensor.operand import casts_for


def fits_norm_kernel(width: int) -> bool:
    return 0 < width <= _C.WIDEST_NORM and width % _C.NORM_WIDTH_MULTIPLE == 0


def are_plain(first: object, *others: object) -> TypeGuard[Tensor]:
    """Whether these are ordinary tensors of one dtype. Any but the first may be None."""
    return (
        type(first) is Tensor
        and first.dtype in DTYPES
        and (first.is_cuda or first.is_cpu)
        and first.layout == torch.strided
        and not first.is_nested
        and all(
            other is None or (type(other) in (Tensor, nn.Parameter) and other.dtype == first.dtype)  # type: ignore[attr-defined]
            for other in others
        )
    )


def memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, which elementwise operators give their result.

    None where that order is unclear, or does not end in the last dimension.
    """
    if x.is_contiguous():
        return list(range(x.dim()))
    if 0 in x.stride():
        return None
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    return order if order[-1] == x.dim() - 1 else None


def report_for(scope: Scope | None, width: int, recipe: Recipe | None) -> str:
    """What the scope's first layer with inputs this wide needs. `recipe` is that of an autocast."""
    for module in scope.modules if scope else ():
        if getattr(module, "in_features", None) == width or getattr(module, "nx", None) == width:
            for state in states_of(module):
                chosen = recipe or state.recipe
                return casts_for(chosen.text).input_report if chosen.history is None else "none"
    return "none"


def fused_norm(
    module: nn.Module,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    centered: bool,
    normalized_dtype: torch.dtype,
    recipe: Recipe | None,
) -> Tensor:
    """Over the last dimension. The result is contiguous."""
    scope = scope_of(module)
    report = report_for(scope, x.shape[-1], recipe)
    y, amaxes = ops._norm.default(x, weight, bias, epsilon, centered, normalized_dtype, report)
    if scope is not None:
        scope.give(y, report, amaxes)
    return y
