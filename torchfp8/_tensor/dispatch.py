"""What torch's operators do with a Float8Tensor.

A handler returns None where it cannot stay in FP8, and the operator then runs on the values.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchfp8._scaling import runs_along_rows
from torchfp8._tensor.float8_tensor import (
    Float8Tensor,
    refuse_write,
    scale_shape,
    transposed_matrix,
    values_of,
)
from torchfp8._tensor.layout import ceil_div
from torchfp8._tensor.matmul import product

aten = torch.ops.aten


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _refuse_writes(func, args, kwargs)
    handler = _HANDLERS.get(func)
    if handler is not None and (result := handler(func, *args, **kwargs)) is not None:
        return result
    # Under inference_mode, composites such as linear and reshape arrive whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    args, kwargs = tree_map_only(Float8Tensor, lambda x: values_of(x, x.dtype), (args, kwargs))
    return func(*args, **kwargs)


def _refuse_writes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for position, argument in enumerate(func._schema.arguments):
        if argument.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            targets = value if isinstance(value, (list, tuple)) else [value]
            if any(isinstance(target, Float8Tensor) for target in targets):
                refuse_write(str(func))


def _with(x: Float8Tensor, qdata: Tensor, scale: Tensor) -> Float8Tensor:
    return Float8Tensor(qdata, scale, x.scaling, x.dtype)


def _copy(func: Any, x: Float8Tensor, **options: Any) -> Float8Tensor:
    return _with(x, func(x.qdata, **options), func(x.scale))


def _convert(func: Any, x: Float8Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    # Autocast asks for 16 bits on the way into a matmul, which must not cost the FP8 operands.
    if dtype in (None, torch.bfloat16, torch.float16) or (
        dtype == x.dtype and options.get("device") not in (None, x.device)
    ):
        scale = x.scale.to(options.get("device"), copy=True)
        return Float8Tensor(func(x.qdata, **options), scale, x.scaling, dtype or x.dtype)
    return func(values_of(x, torch.float32), dtype=dtype, **options)


def _view(func: Any, x: Float8Tensor, *args: Any, **kwargs: Any) -> Any:
    """Any view keeps a whole tensor's scale."""
    if x.scaling.tile != (0, 0):
        return None
    return tree_map_only(
        Tensor, lambda qdata: _with(x, qdata, x.scale), func(x.qdata, *args, **kwargs)
    )


def _reshape(func: Any, x: Float8Tensor, *args: Any) -> Float8Tensor | None:
    qdata = func(x.qdata, *args)
    if x.scaling.tile != (0, 0) and (
        qdata.shape[-1:] != x.shape[-1:] or qdata.numel() != x.numel()
    ):
        return None
    return _with(x, qdata, x.scale.reshape(scale_shape(qdata.shape, x.scaling)))


def _permute(func: Any, x: Float8Tensor, *args: Any) -> Any:
    # Each dimension of the probe has its own size, so its shape shows where each one went.
    order = func(torch.empty(tuple(range(x.dim())), device="meta"), *args).shape
    if order == tuple(range(x.dim())):
        return _with(x, x.qdata, x.scale)
    if x.dim() == 2:
        return transposed_matrix(x)
    if x.scaling.tile[0] == 1 and order[-1] == x.dim() - 1:
        return _with(x, x.qdata.permute(order), x.scale.permute(order))
    return _view(func, x, *args)


def _axis(x: Float8Tensor, dim: int) -> tuple[int, int]:
    """The side of a tile along `dim`, and the dimension of the scale that counts those tiles."""
    dim %= x.dim()
    if dim == x.dim() - 1:
        return x.scaling.tile[1], -1
    return x.scaling.tile[0], dim if x.scaling.tile[0] == 1 else 0


def _slice(
    func: Any,
    x: Float8Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Float8Tensor | None:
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


def _select(func: Any, x: Float8Tensor, dim: int, index: int) -> Any:
    side, scale_dim = _axis(x, dim)
    if side > 1 or scale_dim == -1:
        return _view(func, x, dim, index)
    scale = func(x.scale, scale_dim, index) if side == 1 else x.scale
    return _with(x, func(x.qdata, dim, index), scale)


def _split(func: Any, x: Float8Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    lengths = [part.shape[dim] for part in func(x.qdata, sizes, dim)]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [dispatch(aten.slice.Tensor, (x, dim, start, end), {}) for start, end in bounds]


def _unbind(func: Any, x: Float8Tensor, dim: int = 0) -> list[Tensor]:
    count = len(func(x.qdata, dim))
    return [dispatch(aten.select.int, (x, dim, index), {}) for index in range(count)]


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if not (isinstance(a, Float8Tensor) and isinstance(b, Float8Tensor)):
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


def _mm(func: Any, a: Tensor, b: Tensor) -> Tensor | None:
    return _multiply(a, b, None, a.dtype)


def _addmm(
    func: Any, term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if isinstance(term, Float8Tensor):
        term = values_of(term, term.dtype)
    if beta == 1 and alpha == 1 and term.shape == b.shape[1:]:
        return _multiply(a, b, term, a.dtype)
    sums = _multiply(a, b, None, torch.float32)
    if sums is None:
        return None
    sums.mul_(alpha)
    return (sums.add_(term, alpha=beta) if beta != 0 else sums).to(a.dtype)


_HANDLERS: dict[Any, Callable[..., Any]] = {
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
}
