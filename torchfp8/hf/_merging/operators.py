"""The operators of which a box of the result needs only boxes of the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfp8.hf._merging.formula import Applied, Axes, Formula, Layout

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
PRODUCTS: dict[OpOverload, list[Axes]] = {
    aten.mm.default: [(0, None), (None, 1)],
    aten.mv.default: [(0, None), (None,)],
    aten.bmm.default: [(0, 1, None), (0, None, 2)],
}
_SHORT_PRODUCT = 64  # Up to this inner dimension, a product is about as quick as a copy.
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
    aten.slice.Tensor: 1,
    aten.linalg_vector_norm.default: 2,
    aten._fft_r2c.default: 1,
    aten._fft_c2c.default: 1,
}
_INDEXING = (aten.index.Tensor, aten.index_copy.default, aten.index_put_.default)
_JOINS = (aten.cat.default, aten.stack.default)


def has_axes(func: OpOverload) -> bool:
    is_pointwise = torch.Tag.pointwise in func.tags or func in _POINTWISE
    return is_pointwise or func in (*PRODUCTS, *_PERMUTES, *_ALONG, *_INDEXING, *_JOINS)


def axes_of(
    func: OpOverload, args: Sequence[Any], operands: Sequence[Tensor], shape: Sequence[int]
) -> list[Axes]:
    """For each of `operands`, which are the tensors among `args`. `shape` is the result's."""
    axes: list[Axes] = [(None,) * x.dim() for x in operands]
    count = operands[0].dim()
    if func in _JOINS and all(x.dim() == count for x in operands):
        joined = args[1] % len(shape) if len(args) > 1 else 0
        others = [dim for dim in range(len(shape)) if dim != joined]
        return [(*others[:joined], *[None] * (count - len(others)), *others[joined:])] * len(axes)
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
    elif func is aten.index_put_.default:
        puts_rows = len(args[1]) == 1 and operands[1].dim() == 1 and args[2].dim() == count
        if puts_rows and args[2].shape[1:] == shape[1:]:
            axes[0] = axes[2] = _around([0], count, count)
    elif func is aten.view_as_real.default:
        axes[0] = tuple(range(count))
    elif has_axes(func) and func not in _JOINS:
        return [broadcast(x.shape, shape) for x in operands]
    return axes


def _around(dims: Sequence[int], count: int, new_count: int) -> Axes:
    """Only `dims` and those between them change."""
    return tuple(
        dim if dim < min(dims) else dim + new_count - count if dim > max(dims) else None
        for dim in range(count)
    )


def broadcast(own: Sequence[int], shape: Sequence[int]) -> Axes:
    dims = enumerate(own, len(shape) - len(own))
    return tuple(dim if size == shape[dim] else None for dim, size in dims)


class Product(Applied):
    factors: tuple[Formula, Formula]

    def __init__(self, like: Layout, func: OpOverload, left: Formula, right: Formula) -> None:
        if isinstance(right, Product) and right.is_costly and len(right.shape) > 1:
            # Grouped from the left, a chain gives a band of its rows without repeating any work.
            middle, last = right.factors
            if middle.shape[-1] <= last.shape[-1]:
                shape = *left.shape[:-1], middle.shape[-1]
                first = Layout.of(torch.empty(shape, dtype=like.dtype, device="meta"), like.device)
                left, right = Product(first, func, left, middle), last
        super().__init__(like, func, *zip((left, right), PRODUCTS[func], strict=True))
        self.factors = left, right
        self.is_costly |= left.shape[-1] > _SHORT_PRODUCT
        self.weight_depth += 1
