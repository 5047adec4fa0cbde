"""The operators of which a box of the result needs only boxes of the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfp8._tensor.wrapper import values_of
from torchfp8.hf._merging.formula import Applied, Axes, Formula, Held, Layout

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
PRODUCTS: dict[OpOverload, list[Axes]] = {
    aten.mm.default: [(0, None), (None, 1)],
    aten.mv.default: [(0, None), (None,)],
    aten.bmm.default: [(0, 1, None), (0, None, 2)],
}
DIAGONALS = (aten.eye.default, aten.diag_embed.default, aten.block_diag.default)
_PERMUTES = (aten.t.default, aten.transpose.int, aten.permute.default)
# torch does not tag these as pointwise.
_POINTWISE = (
    aten._to_copy.default,
    aten.copy_.default,
    aten.zeros_like.default,
    aten._conj.default,
)
# These act along some dimensions of their first operand: the place of the argument that names them.
_ALONG = {
    aten.select.int: 1,
    aten.linalg_vector_norm.default: 2,
    aten._fft_r2c.default: 1,
    aten._fft_c2c.default: 1,
}
_INDEXING = (aten.index.Tensor, aten.index_copy.default)


def has_axes(func: OpOverload) -> bool:
    is_pointwise = torch.Tag.pointwise in func.tags or func in _POINTWISE
    return is_pointwise or func in (*PRODUCTS, *_PERMUTES, *_ALONG, *_INDEXING)


def axes_of(
    func: OpOverload, args: Sequence[Any], operands: Sequence[Tensor], shape: Sequence[int]
) -> list[Axes]:
    """For each of `operands`, which are the tensors among `args`. `shape` is the result's."""
    axes: list[Axes] = [(None,) * x.dim() for x in operands]
    count = operands[0].dim()
    if func in PRODUCTS:
        return list(PRODUCTS[func])
    if func in _PERMUTES:
        # Each dimension of the probe has its own size, so its shape shows where each one went.
        order = func(torch.empty(tuple(range(count)), device="meta"), *args[1:]).shape
        axes[0] = tuple(map(order.index, range(count)))
    elif func in _ALONG:
        named = args[_ALONG[func]] if len(args) > _ALONG[func] else None
        dims = [named] if isinstance(named, int) else named or range(count)
        axes[0] = _around([dim % count for dim in dims if count], count, len(shape))
    elif func is aten.index.Tensor:
        if len(operands) == 2:  # Several indexes may reorder the dimensions.
            dims = [dim for dim, index in enumerate(args[1]) if index is not None]
            axes[0] = _around(dims, count, len(shape))
    elif func is aten.index_copy.default:
        if operands[2].dim() == count > 0:
            axes[0] = axes[2] = _around([args[1] % count], count, count)
    elif func is aten.view_as_real.default:
        axes[0] = tuple(range(count))
    elif has_axes(func):
        return [_broadcast(x.shape, shape) for x in operands]
    return axes


def _around(dims: Sequence[int], count: int, new_count: int) -> Axes:
    """Only `dims` and those between them change."""
    return tuple(
        dim if dim < min(dims) else dim + new_count - count if dim > max(dims) else None
        for dim in range(count)
    )


def _broadcast(own: Sequence[int], shape: Sequence[int]) -> Axes:
    dims = enumerate(own, len(shape) - len(own))
    return tuple(dim if size == shape[dim] else None for dim, size in dims)


def diagonal_blocks(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The blocks as [count, rows, columns], if the operator puts equal ones on a diagonal."""
    if func is aten.eye.default:
        return aten.ones([args[0], 1, 1], **kwargs)
    if func is aten.diag_embed.default and len(args) == 1 and args[0].dim() == 1:
        return values_of(args[0])[:, None, None].clone()
    if func is aten.block_diag.default and len({(x.shape, x.dtype) for x in args[0]}) == 1:
        return torch.stack(args[0]) if args[0][0].dim() == 2 else None
    return None


def block_diagonal(like: Layout, blocks: Tensor) -> Formula:
    _, height, width = blocks.shape
    rows, columns = (torch.arange(size, device=like.device) for size in like.shape)

    def placed(values: Tensor, firsts: Tensor, columns: Tensor) -> Tensor:
        places = firsts[:, None] + torch.arange(width, device=like.device) - columns[0]
        # What lies outside the box goes to a spare column on either side.
        out = values.new_zeros(len(values), len(columns) + 2)
        return out.scatter_(1, places.clamp(-1, len(columns)) + 1, values)[:, 1:-1]

    values, firsts = Held(blocks.flatten(0, 1)), Held(rows // height * width)
    return Applied(like, placed, (values, (0, None)), (firsts, (0,)), (Held(columns), (1,)))
