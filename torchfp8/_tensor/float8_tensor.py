"""The FP8 tensor subclass: its storage, and its conversion to and from high precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx, parse_scaling, runs_along_rows, transposed
from torchfp8._tensor import layout as _layout


class Float8Tensor(Tensor):
    """A read-only tensor whose value is `qdata` times `scale`. `torchfp8.quantize` makes one.

    `mm`, `addmm` and `linear` on two of them run in FP8. Views that keep every tile whole stay
    FP8. Any other read dequantizes.

    Attributes:
        qdata: The FP8 data, in the tensor's shape.
        scale: One entry for each tile: no dimensions for the tile (0, 0), `[..., tiles]` for tiles
            one row high, else a matrix. It is fp32, or `float8_e8m0fnu` for MXFP8.
        scaling: How it was quantized.
    """

    qdata: Tensor
    scale: Tensor
    scaling: Scaling

    @staticmethod
    def __new__(
        cls: type[Float8Tensor],
        qdata: Tensor,
        scale: Tensor,
        scaling: Scaling,
        dtype: torch.dtype = torch.float32,
    ) -> Float8Tensor:
        _check_parts(qdata, scale, scaling)
        tensor = Tensor._make_wrapper_subclass(
            cls, qdata.shape, qdata.stride(), dtype=dtype, device=qdata.device
        )
        tensor.qdata, tensor.scale, tensor.scaling = qdata, scale, scaling
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from torchfp8._tensor.dispatch import dispatch  # It imports this module.

        return dispatch(func, args, kwargs or {})

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of `dtype` or else of the original dtype."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        # Indexing may dequantize, and the write would then go to that copy unnoticed.
        refuse_write("item assignment")

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else repr(self)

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
    """Quantizes `x`. Gradients pass straight through, as they do through `.dequantize()`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass a tensor.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is sparse or nested. Pass a dense tensor.")
    if not isinstance(scaling, Scaling):
        raise TypeError(f"scaling is {scaling!r}. Pass a torchfp8.Scaling.")
    if torch.compiler.is_dynamo_compiling():
        from torchfp8._tensor import opaque as _opaque  # noqa: F401
    return quantize_as(x, scaling.text)


def quantize_as(x: Tensor, text: str) -> Float8Tensor:
    return _Quantize.apply(x, parse_scaling(text))


def refuse_write(operation: str) -> NoReturn:
    raise RuntimeError(
        f"{operation} would write into a Float8Tensor, which is read-only. "
        "Call .dequantize() first."
    )


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def scale_shape(shape: Sequence[int], scaling: Scaling) -> tuple[int, ...]:
    if scaling.tile == (0, 0):
        return ()
    rows, columns = matrix_shape(shape)
    across = _layout.tile_count(columns, scaling.tile[1])
    if scaling.tile[0] == 1:
        return (*shape[:-1], across)
    return _layout.tile_count(rows, scaling.tile[0]), across


def packed(x: Float8Tensor) -> tuple[Tensor, Tensor, str]:
    """The arguments by which operators take `x`, whose tiles run along its rows."""
    rows, columns = matrix_shape(x.shape)
    grid = x.scale.reshape(scale_shape((rows, columns), x.scaling))
    return (
        _layout.pack_data(x.qdata.reshape(rows, columns)),
        _layout.pack_scale(grid, x.scaling),
        x.scaling.text,
    )


def transposed_matrix(x: Float8Tensor) -> Float8Tensor:
    matrix = matrix_shape(x.shape)
    grid = x.scale.reshape(scale_shape(matrix, x.scaling))
    return Float8Tensor(x.qdata.reshape(matrix).t(), grid.t(), transposed(x.scaling), x.dtype)


def values_of(x: Float8Tensor, dtype: torch.dtype) -> Tensor:
    if not runs_along_rows(x.scaling):
        return values_of(transposed_matrix(x), dtype).t().reshape(x.shape).contiguous()
    rows, columns = matrix_shape(x.shape)
    return ops._dequantize(*packed(x), dtype)[:rows, :columns].reshape(x.shape).contiguous()


def _check_parts(qdata: Tensor, scale: Tensor, scaling: Scaling) -> None:
    if qdata.dtype != scaling.dtype:
        raise TypeError(f"qdata is {qdata.dtype}. Its scaling needs {scaling.dtype}.")
    if qdata.device != scale.device:
        raise ValueError(
            f"qdata is on {qdata.device} and scale is on {scale.device}. Move them to one device."
        )
    dtype = torch.float8_e8m0fnu if is_mx(scaling) else torch.float32
    shape = scale_shape(qdata.shape, scaling)
    if scale.dtype != dtype or scale.shape != shape:
        raise ValueError(
            f"scale is {scale.dtype} {tuple(scale.shape)}. With qdata {tuple(qdata.shape)} and "
            f"the tile {scaling.tile}, it must be {dtype} {shape}."
        )


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scaling: Scaling) -> Float8Tensor:
        rows, columns = matrix_shape(x.shape)
        if runs_along_rows(scaling):
            data, scale, *_ = ops.quantize(x, scaling.text)
            qdata = data[:rows, :columns].contiguous()
            grid = _layout.unpack_scale(scale, scaling, rows, columns)
        else:
            turned = transposed(scaling)
            _, _, data, scale, *_ = ops.quantize(x, None, turned.text)
            qdata = data[:columns, :rows].contiguous().t()
            grid = _layout.unpack_scale(scale, turned, columns, rows).t()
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
