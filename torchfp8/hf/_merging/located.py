"""The operators whose work on a box depends on where that box lies.

A rule takes the result's layout and the operator's arguments, with formulas in place of tensors.
It gives None for a call that it does not cover.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchfp8._tensor.form import ceil_div
from torchfp8.hf._merging.formula import Box, Formula, Held, Layout, Located, box_along, part_of
from torchfp8.hf._merging.operators import broadcast

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

_FFT_BANDS_AT_ONCE = 4  # Each band of a transform's rows transforms all of the columns again.


def _zeros(like: Layout) -> Formula:
    return Held(torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape))


def _sliced(
    like: Layout,
    x: Formula,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Formula | None:
    def computed(box: Box) -> Tensor:
        needed = list(box)
        needed[dim] = x.box[dim][start:end][box[dim].start : box[dim].stop]
        return x.piece(tuple(needed))

    return Located(like, computed, x) if step == 1 and like.shape.numel() else None


def _selected(like: Layout, x: Formula, dim: int, index: int) -> Formula:
    dim, index = dim % len(x.shape), x.box[dim][index]
    at, axes = range(index, index + 1), (*range(dim), None, *range(dim, len(like.shape)))
    return Located(like, lambda box: x.piece((*box[:dim], at, *box[dim:])).squeeze(dim), x, axes)


def _expanded(like: Layout, x: Formula, *_: Any) -> Formula:
    axes = broadcast(x.shape, like.shape)
    return Located(
        like, lambda box: x.piece(box_along(x, axes, box)).expand(*map(len, box)), x, axes
    )


def _scattered(
    like: Layout, x: Formula, indexes: Sequence[Formula | None], source: Formula, adds: bool = False
) -> Formula | None:
    """For a list of single elements."""
    places = [i.values() for i in indexes if i and i.shape == source.shape]
    if len(source.shape) != 1 or len(places) != len(x.shape):
        return None
    for i, size in zip(places, x.shape, strict=True):
        if i.dtype not in (torch.int32, torch.int64) or ((i < 0) | (i >= size)).any():
            return None
    values = source.values()

    def computed(box: Box) -> Tensor:
        inside = torch.ones_like(values, dtype=torch.bool)
        for i, own in zip(places, box, strict=True):
            inside &= (i >= own.start) & (i < own.stop)
        kept = inside.nonzero()[:, 0]
        within = tuple(i[kept] - own.start for i, own in zip(places, box, strict=True))
        return x.piece(box).clone().index_put_(within, values[kept], adds)

    return Located(like, computed, x)


def densified(x: Tensor, like: Layout) -> Formula | None:
    if not x.is_sparse or x.dense_dim():
        return None
    # The public accessors would sort a copy first.
    return _scattered(like, _zeros(like), list(map(Held, x._indices())), Held(x._values()), True)


def _block_diagonal(like: Layout, blocks: Tensor) -> Formula:
    """`blocks` is [count, rows, columns]."""
    _, height, width = blocks.shape
    values, steps = blocks.flatten(0, 1), torch.arange(width, device=like.device)
    firsts = torch.arange(len(values), device=like.device) // height * width

    def computed(box: Box) -> Tensor:
        rows, columns = slice(box[0].start, box[0].stop), box[1]
        # What lies outside the box goes to a spare column on either side.
        places = (firsts[rows, None] + steps - columns.start).clamp(-1, len(columns)) + 1
        out = values.new_zeros(len(places), len(columns) + 2)
        return out.scatter_(1, places, values[rows])[:, 1:-1]

    return Located(like, computed)


def _block_diag(like: Layout, blocks: Sequence[Formula]) -> Formula | None:
    if len({x.shape for x in blocks}) > 1 or len(blocks[0].shape) != 2:
        return None
    return _block_diagonal(like, torch.stack([x.values() for x in blocks]))


def _diag_embed(like: Layout, x: Formula, *options: int) -> Formula | None:
    is_plain = len(x.shape) == 1 and not options
    return _block_diagonal(like, x.values()[:, None, None]) if is_plain else None


def _eye(like: Layout, size: int) -> Formula:
    return _block_diagonal(like, torch.ones(size, 1, 1, dtype=like.dtype, device=like.device))


def _fft2(like: Layout, x: Formula, dims: Sequence[int], *options: Any) -> Formula | None:
    if len(x.shape) != 2 or sorted(dims) != [0, 1]:
        return None

    def computed(box: Box) -> Tensor:
        rows, columns = x.box
        out = torch.empty(len(box[0]), len(columns), dtype=like.dtype, device=like.device)
        for first in columns[:: (width := max(x.band // len(rows), 1))]:
            strip = aten._fft_c2c(x.piece((rows, columns[first : first + width])), [0], *options)
            out[:, first : first + width] = strip[box[0].start : box[0].stop]
        return aten._fft_c2c(out, [1], *options)

    result = Located(like, computed, x, (0, None), cuts=[0])
    result.band *= _FFT_BANDS_AT_ONCE
    return result


def _convolved(
    like: Layout, x: Formula, weight: Formula, bias: Formula | None, *options: Any
) -> Formula | None:
    """For a transposed one that leaves no gaps, as the inverse of a wavelet transform is."""
    strides, padding, dilation, is_transposed, output_padding, _ = options
    sizes = weight.shape[2:]
    if not is_transposed or bias or any([*padding, *output_padding]) or max(dilation) > 1:
        return None
    if len(strides) != len(sizes) or max(strides) > min(sizes):
        return None

    def computed(box: Box) -> Tensor:
        needed, covered = [box[0], x.box[1]], [box[0], range(like.shape[1])]
        for own, whole, step, size in zip(box[2:], x.box[2:], strides, sizes, strict=True):
            read = whole[max(ceil_div(own.start - size + 1, step), 0) : ceil_div(own.stop, step)]
            needed.append(read)
            covered.append(range(read[0] * step, read[-1] * step + size))
        out = aten.convolution(x.piece(tuple(needed)), weight.values(), None, *options)
        return part_of(out, covered, box)

    return Located(like, computed, x, (0, None, *range(2, len(x.shape))))


RULES: dict[OpOverload, Callable[..., Formula | None]] = {
    # BOFT's CUDA kernel writes to the memory of its zeros.
    aten.zeros.default: lambda like, _: _zeros(like) if like.device.type == "cpu" else None,
    aten.slice.Tensor: _sliced,
    aten.select.int: _selected,
    aten.expand.default: _expanded,
    aten.index_put_.default: _scattered,
    aten.scatter_add_.default: lambda like, x, _, i, source: _scattered(like, x, [i], source, True),
    aten.block_diag.default: _block_diag,
    aten.diag_embed.default: _diag_embed,
    aten.eye.default: _eye,
    aten._fft_c2c.default: _fft2,
    aten.convolution.default: _convolved,
}
