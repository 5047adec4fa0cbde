"""What torch's operators do with a Float8Tensor.

A handler returns None where it cannot stay in FP8, and the operator then runs on the values.
"""

from __future__ import annotations

import itertools
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import runs_along_rows, transposed
from torchfp8._tensor.layout import ceil_div
from torchfp8._tensor.parts import (
    Float8Parts,
    packed,
    product,
    scale_shape,
    transposed_matrix,
    values_of,
)
from torchfp8._tensor.read_only import Handler, map_tensors, run

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten


def dispatch(func: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    return run(func, args, kwargs, _HANDLERS.get(func))


def _with(x: Float8Parts, qdata: Tensor, scale: Tensor) -> Float8Parts:
    return type(x)(qdata, scale, x.scaling, x.dtype)


def _copy(func: OpOverload, x: Float8Parts, **options: Any) -> Float8Parts:
    return _with(x, func(x.qdata, **options), func(x.scale))


def _convert(
    func: OpOverload, x: Float8Parts, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    # Autocast asks for 16 bits on the way into a matmul, which must not cost the FP8 operands.
    if dtype in (None, torch.bfloat16, torch.float16) or (
        dtype == x.dtype and options.get("device") not in (None, x.device)
    ):
        scale = x.scale.to(options.get("device"), copy=True)
        return type(x)(func(x.qdata, **options), scale, x.scaling, dtype or x.dtype)
    return func(values_of(x, torch.float32), dtype=dtype, **options)


def _view(func: OpOverload, x: Float8Parts, *args: Any, **kwargs: Any) -> Any:
    """Any view keeps a whole tensor's scale."""
    if x.scaling.tile != (0, 0):
        return None
    return map_tensors(
        Tensor, lambda qdata: _with(x, qdata, x.scale), func(x.qdata, *args, **kwargs)
    )


def _reshape(func: OpOverload, x: Float8Parts, *args: Any) -> Float8Parts | None:
    qdata = func(x.qdata, *args)
    if x.scaling.tile != (0, 0) and (
        qdata.shape[-1:] != x.shape[-1:] or qdata.numel() != x.numel()
    ):
        return None
    return _with(x, qdata, x.scale.reshape(scale_shape(qdata.shape, x.scaling)))


def _permute(func: OpOverload, x: Float8Parts, *args: Any) -> Any:
    # Each dimension of the probe has its own size, so its shape shows where each one went.
    order = func(torch.empty(tuple(range(x.dim())), device="meta"), *args).shape
    if order == tuple(range(x.dim())):
        return _with(x, x.qdata, x.scale)
    if x.dim() == 2:
        return transposed_matrix(x)
    if x.scaling.tile[0] == 1 and order[-1] == x.dim() - 1:
        return _with(x, x.qdata.permute(order), x.scale.permute(order))
    return _view(func, x, *args)


def _axis(x: Float8Parts, dim: int) -> tuple[int, int]:
    """The side of a tile along `dim`, and the dimension of the scale that counts those tiles."""
    dim %= x.dim()
    if dim == x.dim() - 1:
        return x.scaling.tile[1], -1
    return x.scaling.tile[0], dim if x.scaling.tile[0] == 1 else 0


def _slice(
    func: OpOverload,
    x: Float8Parts,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Float8Parts | None:
    qdata = func(x.qdata, dim, start, end, step)
    side, scale_dim = _axis(x, dim)
    if side == 0:
        return _with(x, qdata, x.scale)
    if side == 1:
        return _with(x, qdata, func(x.scale, scale_dim, start, end, step))
    first = x.shape[dim] - func(x.qdata, dim, start).shape[dim]
    # Tiles of several rows run across the leading dimensions, so only a matrix's can be cut out.
    if step != 1 or first % side != 0 or (scale_dim == 0 and x.dim() != 2):
        return None
    tiles = ceil_div(qdata.shape[dim], side)
    return _with(x, qdata, x.scale.narrow(scale_dim, first // side, tiles))


def _select(func: OpOverload, x: Float8Parts, dim: int, index: int) -> Any:
    side, scale_dim = _axis(x, dim)
    if side > 1 or scale_dim == -1:
        return _view(func, x, dim, index)
    scale = func(x.scale, scale_dim, index) if side == 1 else x.scale
    return _with(x, func(x.qdata, dim, index), scale)


def _split(func: OpOverload, x: Float8Parts, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    lengths = [part.shape[dim] for part in func(x.qdata, sizes, dim)]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [dispatch(aten.slice.Tensor, (x, dim, start, end), {}) for start, end in bounds]


def _unbind(func: OpOverload, x: Float8Parts, dim: int = 0) -> list[Tensor]:
    count = len(func(x.qdata, dim))
    return [dispatch(aten.select.int, (x, dim, index), {}) for index in range(count)]


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if not (isinstance(a, Float8Parts) and isinstance(b, Float8Parts)):
        return None
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        return None  # torch's own error describes this.
    rows_of_b = transposed_matrix(b)
    if runs_along_rows(a.scaling) and runs_along_rows(rows_of_b.scaling):
        return product(a, rows_of_b, bias, dtype, fast_accum=False)
    warnings.warn(
        f"torchfp8: a @ b with the tiles {a.scaling.tile} and {b.scaling.tile} runs in high "
        "precision. For FP8, the tiles of both must run along the summed dimension.",
        stacklevel=2,
    )
    return None


def _mm(func: OpOverload, a: Tensor, b: Tensor) -> Tensor | None:
    return _multiply(a, b, None, a.dtype)


def _addmm(
    func: OpOverload, term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if isinstance(term, Float8Parts):
        term = values_of(term, term.dtype)
    if beta == 1 and alpha == 1 and term.shape == b.shape[1:]:
        return _multiply(a, b, term, a.dtype)
    sums = _multiply(a, b, None, torch.float32)
    if sums is None:
        return None
    sums.mul_(alpha)
    return (sums.add_(term, alpha=beta) if beta != 0 else sums).to(a.dtype)


def _quantize(
    func: OpOverload,
    x: Tensor,
    rows: str | None = "e4m3/0x0/none",
    columns: str | None = None,
    rows_amax: Tensor | None = None,
    columns_amax: Tensor | None = None,
    block_amax: bool = False,
    column_sums: bool = False,
) -> tuple[Tensor | None, ...] | None:
    """Gives the bytes that `x` holds, for each orientation that asks for their scaling."""
    has_amax = rows_amax is not None or columns_amax is not None
    if not isinstance(x, Float8Parts) or has_amax or block_amax or column_sums:
        return None
    holds_rows, holds_columns = (
        text == own.text and runs_along_rows(own)
        for text, own in ((rows, x.scaling), (columns, transposed(x.scaling)))
    )
    if not (holds_rows or holds_columns):
        return None
    missing = None if holds_rows else rows, None if holds_columns else columns
    results = [None] * 6 if missing == (None, None) else [*func(values_of(x, x.dtype), *missing)]
    if holds_rows:
        results[:2] = _as_quantized(x)
    # With these tiles, data that lies row by row needs turning, which ATen does slowly.
    if holds_columns and runs_along_rows(x.scaling) and x.qdata.is_contiguous():
        results[2:4] = ops._transpose(*packed(x))
    elif holds_columns:
        results[2:4] = _as_quantized(transposed_matrix(x))
    return tuple(results)


def _as_quantized(x: Float8Parts) -> list[Any]:
    """The data and scales as the operator `quantize` lays them out, with no copy if they are so."""
    data, scale, _ = packed(x)
    return [data.contiguous().view(x.qdata.dtype), scale.contiguous()]


_HANDLERS: dict[OpOverload, Handler] = {
    aten.detach.default: _copy,
    aten.alias.default: _copy,
    aten.clone.default: _copy,
    aten._to_copy.default: _convert,
    aten.view.default: _reshape,
    aten._unsafe_view.default: _reshape,
    aten.expand.default: _reshape,
    aten.unsqueeze.default: _reshape,
    aten.squeeze.default: _reshape,
    aten.squeeze.dim: _reshape,
    aten.squeeze.dims: _reshape,
    aten.t.default: _permute,
    aten.transpose.int: _permute,
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.diagonal.default: _view,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    ops.quantize.default: _quantize,
}
