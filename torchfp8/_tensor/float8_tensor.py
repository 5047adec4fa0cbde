"""The FP8 tensor subclass: how it is saved, and its conversion to and from high precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx, parse_scaling, runs_along_rows, transposed
from torchfp8._tensor.dispatch import dispatch
from torchfp8._tensor.layout import unpack_scale
from torchfp8._tensor.parts import (
    Float8Parts,
    matrix_shape,
    packed,
    scale_shape,
    transposed_matrix,
    values_of,
)
from torchfp8._torch_compat import opaque_to_dynamo, register_opaque

if TYPE_CHECKING:
    from torch._ops import OpOverload

__all__ = ["Float8Tensor", "matrix_shape", "packed", "quantize", "transposed_matrix"]


class Float8Tensor(Float8Parts):
    """A read-only tensor whose value is `qdata` times `scale`. `torchfp8.quantize` makes one.

    `mm`, `addmm` and `linear` on two of them run in FP8. Views that keep every tile whole stay
    FP8. Any other read dequantizes, and a view that does so is read-only too.

    Attributes:
        qdata: The FP8 data, in the tensor's shape.
        scale: One entry for each tile: no dimensions for the tile (0, 0), `[..., tiles]` for tiles
            one row high, else a matrix. It is fp32, or `float8_e8m0fnu` for MXFP8.
        scaling: How it was quantized.
    """

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return dispatch(func, args, kwargs or {})

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of `dtype` or else of the original dtype."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Plain pickle cannot load tensors of an FP8 dtype, so the parts travel as bytes.
        scale = self.scale.view(torch.uint8) if is_mx(self.scaling) else self.scale
        parts = self.qdata.view(torch.uint8), scale, self.scaling.text
        return _rebuild, (*parts, self.dtype, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"Float8Tensor(shape={tuple(self.shape)}, scaling={self.scaling.text!r}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Scaling, torch.dtype]]:
        return ["qdata", "scale"], (self.scaling, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Scaling, torch.dtype], size: Any, stride: Any
    ) -> Float8Tensor:
        return Float8Tensor(parts["qdata"], parts["scale"], *context)


def _rebuild(
    qdata: Tensor, scale: Tensor, text: str, dtype: torch.dtype, requires_grad: bool
) -> Tensor:
    """Saved files refer to this function, so its name and arguments are kept for good."""
    scaling = parse_scaling(text)
    if is_mx(scaling):
        scale = scale.view(torch.float8_e8m0fnu)
    tensor = Float8Tensor(qdata.view(scaling.dtype), scale, scaling, dtype)
    return tensor.requires_grad_(requires_grad)


# Files name the package, so that every release can load what a later one saved.
_rebuild.__module__ = "torchfp8._tensor"
torch.serialization.add_safe_globals([_rebuild])


def quantize(x: Tensor, scaling: Scaling = Scaling()) -> Float8Tensor:  # noqa: B008 (it is frozen)
    """Quantizes `x`. Gradients pass straight through, as they do through `.dequantize()`.

    Example:
        by_row = torchfp8.Scaling(tile=(1, 0))
        quantized = torchfp8.quantize(torch.randn(4, 64), by_row)
        values = quantized.dequantize()
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass a tensor.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is sparse or nested. Pass a dense tensor.")
    if not isinstance(scaling, Scaling):
        raise TypeError(f"scaling is {scaling!r}. Pass a torchfp8.Scaling.")
    if torch.compiler.is_dynamo_compiling():
        register_opaque()
    return quantize_as(x, scaling.text)


# Under dynamic=True, Dynamo would treat a tile's sides as symbolic sizes. It also cannot pass a
# Scaling to the constructor of a tensor subclass.
@opaque_to_dynamo
def quantize_as(x: Tensor, text: str) -> Float8Tensor:
    return _Quantize.apply(x, parse_scaling(text))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scaling: Scaling) -> Float8Tensor:
        rows, columns = matrix_shape(x.shape)
        if runs_along_rows(scaling):
            data, scale, *_ = ops.quantize(x, scaling.text)
            qdata = data[:rows, :columns].contiguous()
            grid = unpack_scale(scale, scaling, rows, columns)
        else:
            turned = transposed(scaling)
            _, _, data, scale, *_ = ops.quantize(x, None, turned.text)
            qdata = data[:columns, :rows].contiguous().t()
            grid = unpack_scale(scale, turned, columns, rows).t()
        grid = grid.reshape(scale_shape(x.shape, scaling))
        return Float8Tensor(qdata.reshape(x.shape), grid, scaling, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Float8Tensor, dtype: torch.dtype) -> Tensor:
        # Detached, the result is no view, and so may be written to.
        return values_of(x, dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
