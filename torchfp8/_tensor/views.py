"""The views and copies of a Float8Tensor that stay FP8. A handler returns None for any other."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchfp8._tensor.float8_tensor import DTYPES, HANDLERS, Float8Tensor, Kind, is_stored
from torchfp8._tensor.form import ceil_div, matrix_shape

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

_RESHAPES = (
    *(aten.detach.default, aten.alias.default, aten.view.default, aten._unsafe_view.default),
    *(aten.expand.default, aten.as_strided.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


def shape_of_view(func: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> torch.Size | None:
    """The result's shape, if `func` keeps all elements in their order."""
    if func in _RESHAPES[:2]:
        return x.shape
    if func not in _RESHAPES:
        return None
    view = func(torch.empty(x.shape, device="meta"), *args, **kwargs)
    is_whole = view.numel() == x.numel() and view.is_contiguous() and view.storage_offset() == 0
    return view.shape if is_whole else None


def _reshape(func: OpOverload, x: Float8Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = shape_of_view(func, x, *args, **kwargs)
    if shape is not None and (x.kind is not Kind.QUANTIZED or x.form.is_matrix_of(shape)):
        return x.viewed_as(x.form, shape)
    if func is aten.as_strided.default or shape is None:
        return _with_one_scale(func, x, *args, **kwargs) if func is aten.expand.default else None
    return _with_one_scale(aten.reshape.default, x, shape)


def _permute(func: OpOverload, x: Float8Tensor, *args: Any) -> Any:
    # Each dimension of the probe has its own size, so its shape shows where each one went.
    form, dims = x.form, tuple(range(x.dim()))
    order = func(torch.empty(dims, device="meta"), *args).shape
    if order == dims:
        return x.viewed_as(form, x.shape)
    if x.dim() == 2 and form.is_matrix_of(x.shape):
        form = form._replace(shape=matrix_shape(form.shape))
    elif not (_is_weight(x) and order == (*dims[:-2], *dims[:-3:-1])):
        return _with_one_scale(func, x, *args)
    elif not form.transposed and form.is_matrix_of(x.shape):  # Leading dimensions were merged.
        form = form._replace(shape=tuple(x.shape))
    elif x.shape != form.shown_shape:
        return None
    form = form._replace(transposed=not form.transposed)
    return x.viewed_as(form, form.shown_shape)


def _is_weight(x: Float8Tensor) -> bool:
    """Whether it stays FP8 as its layer casts and transposes it, which experts' code does."""
    return x.is_stored or (x.kind is Kind.GATHERED_WEIGHT and len(x.form.shape) > 2)


def _with(x: Float8Tensor, qdata: Tensor, scale: Tensor) -> Float8Tensor:
    return Float8Tensor(qdata, scale, x.scaling, x.dtype)


def _with_one_scale(func: OpOverload, x: Float8Tensor, *args: Any, **kwargs: Any) -> Any:
    """Any view keeps a whole tensor's scale."""
    if x.kind is not Kind.QUANTIZED or x.scaling.tile != (0, 0):
        return None
    return tree_map_only(Tensor, lambda y: _with(x, y, x.scale), func(x.qdata, *args, **kwargs))


def _axis(x: Float8Tensor, dim: int) -> tuple[int, int]:
    """The side of a tile along `dim`, and the dimension of the scale that counts those tiles."""
    dim %= x.dim()
    if dim == x.dim() - 1:
        return x.scaling.tile[1], -1
    return x.scaling.tile[0], dim if x.scaling.tile[0] == 1 else 0


def _slice(
    func: OpOverload,
    x: Float8Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Float8Tensor | None:
    if x.kind is not Kind.QUANTIZED:
        return None
    qdata, (side, scale_dim) = func(x.qdata, dim, start, end, step), _axis(x, dim)
    if side <= 1:
        return _with(x, qdata, func(x.scale, scale_dim, start, end, step) if side else x.scale)
    first = x.shape[dim] - func(x.qdata, dim, start).shape[dim]
    # Tiles of several rows run across the leading dimensions, so only a matrix's can be cut out.
    if step != 1 or first % side != 0 or (scale_dim == 0 and x.dim() != 2):
        return None
    tiles = ceil_div(qdata.shape[dim], side)
    return _with(x, qdata, x.scale.narrow(scale_dim, first // side, tiles))


def _select(func: OpOverload, x: Float8Tensor, dim: int, index: int) -> Any:
    side, scale_dim = _axis(x, dim)
    if x.kind is not Kind.QUANTIZED or side > 1 or scale_dim == -1:
        return _with_one_scale(func, x, dim, index)
    return _with(x, func(x.qdata, dim, index), func(x.scale, scale_dim, index) if side else x.scale)


def _split(func: OpOverload, x: Float8Tensor, sizes: int | list[int], dim: int = 0) -> Any:
    lengths = [part.shape[dim] for part in func(torch.empty(x.shape, device="meta"), sizes, dim)]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return _unless_any_is_none([_slice(aten.slice.Tensor, x, dim, *each) for each in bounds])


def _unbind(func: OpOverload, x: Float8Tensor, dim: int = 0) -> Any:
    return _unless_any_is_none([_select(aten.select.int, x, dim, i) for i in range(x.shape[dim])])


def _unless_any_is_none(views: list[Any]) -> list[Any] | None:
    return None if any(view is None for view in views) else views


def _clone(func: OpOverload, x: Float8Tensor, **options: Any) -> Float8Tensor | None:
    return x.with_parts(Tensor.clone) if x.kind is Kind.QUANTIZED else None


def _convert(
    func: OpOverload, x: Float8Tensor, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    device, is_lazy = options.get("device"), options.get("non_blocking", False)
    if x.kind is Kind.QUANTIZED:
        # Autocast asks for 16 bits on the way into a matmul, which must not cost the FP8 operands.
        only_moves = dtype == x.dtype and device not in (None, x.device)
        if not (only_moves or dtype in (None, torch.bfloat16, torch.float16)):
            return func(x.in_high_precision(torch.float32), dtype=dtype, **options)
    elif not (_is_weight(x) and dtype in (None, *DTYPES)):
        return None
    return x.with_parts(lambda part: part.to(device, non_blocking=is_lazy, copy=True), dtype)


def _copy(func: OpOverload, x: Tensor, source: Tensor, *_: object) -> Tensor | None:
    """From one stored weight to another whose bytes mean the same elements."""
    if not (is_stored(x) and is_stored(source)) or (x.form, x.shape) != (source.form, source.shape):
        return None
    x.copy_bytes(source.rowwise_data, source.rowwise_scale, source.written)
    return x


HANDLERS.update(
    dict.fromkeys(_RESHAPES, _reshape)
    | dict.fromkeys((aten.t.default, aten.transpose.int, aten.permute.default), _permute)
    | dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split)
    | {
        aten.slice.Tensor: _slice,
        aten.select.int: _select,
        aten.unbind.int: _unbind,
        aten.diagonal.default: _with_one_scale,
        aten.clone.default: _clone,
        aten._to_copy.default: _convert,
        aten.copy_.default: _copy,
        aten._pin_memory.default: lambda _, x, *rest: x.with_parts(Tensor.pin_memory),
        aten.is_pinned.default: lambda _, x, *rest: x.rowwise_data.is_pinned(),
    }
)
