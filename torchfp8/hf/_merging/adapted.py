"""A weight with its adapters merged, which an export computes one matrix at a time."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._tensor.float8_tensor import Float8Tensor, Writes, is_stored
from torchfp8._tensor.form import ceil_div, grid_of, packed_scale, padded
from torchfp8._tensor.wrapper import NO_MEMORY, Wrapper, values_of
from torchfp8._torch_compat import tensor_without_memory
from torchfp8.hf._merging.formula import Box, Formula, Held, Layout


class Adapted(Wrapper):
    """What `formula` gives, in the place of `base`: a matrix, or a stack of experts."""

    base: Tensor
    formula: Formula
    part_names = ("base",)

    @staticmethod
    def __new__(cls: type[Adapted], base: Tensor, formula: Formula) -> Adapted:
        layout = formula.shape, None, formula.dtype, formula.device
        tensor = tensor_without_memory(cls, *layout, NO_MEMORY)
        tensor.base, tensor.formula = base, formula
        return tensor

    def in_high_precision(self) -> Tensor:
        formula = self.formula
        return formula.tensor.contiguous() if isinstance(formula, Held) else formula.values()

    def bands(self) -> Iterator[Tensor]:
        return map(self.formula.values, self.formula.bands())

    def matrix(self, base: Tensor, index: int, transposed: bool) -> Tensor:
        """For `base`, which is that one of the equal matrices that the stack is cut into."""
        box, dim = list(self.formula.box), 2 if transposed else 1
        expert, row = divmod(index * len(base), self.shape[dim])
        box[0], box[dim] = range(expert, expert + 1), range(row, row + len(base))
        values = torch.empty(base.shape, dtype=self.dtype, device=self.device)
        self.formula.fill((values.T if transposed else values)[None], tuple(box))
        return _written(base, values)


def merged(weight: Tensor) -> Tensor:
    return _written(weight.base, values_of(weight)) if isinstance(weight, Adapted) else weight


def _written(base: Tensor, values: Tensor) -> Tensor:
    """A stored base stays stored, with new values beside its bytes, as a write would leave it."""
    if not is_stored(base):
        return values
    if base.is_written:  # The values may undo that, as those of an adapter that is unmerged do.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torchfp8: a weight that is stored")
            return base.with_parts(Tensor.clone).copy_(values)
    old = Decoded(base)
    if all(torch.equal(values[x[0].start : x[0].stop], old.piece(x)) for x in old.bands()):
        return base
    writes = Writes(base.form.matrix_of(values))
    return base.of(base.parts(), base.form, values.dtype, base.kind, base.shape, writes)


class Decoded(Formula):
    """A stored weight's values. It decodes only the rows or the experts that are asked for."""

    def __init__(self, weight: Float8Tensor) -> None:
        form = weight.form
        has_rows = weight.shape == form.shown_shape and (weight.dim() > 2 or not form.transposed)
        super().__init__(Layout.of(weight), (), [0] if has_rows else [])
        self._weight, self._grid = weight, grid_of(weight.rowwise_scale, form.scaling, form.shape)

    def _computed(self, box: Box) -> Tensor:
        weight, form, grid = self._weight, self._weight.form, self._grid
        if not self.cuts:
            return weight.decoded()
        first, end = (x * math.prod(form.shape[1:-1]) for x in (box[0].start, box[0].stop))
        if weight.written is not None:
            rows = weight.written[first:end].to(self.dtype)
        else:
            top, columns = first, form.shape[-1]
            if height := form.scaling.tile[0]:
                top, grid = first - first % height, grid[first // height : ceil_div(end, height)]
            parts = padded(weight.rowwise_data[top:end, :columns]), packed_scale(grid, form.scaling)
            rows = ops._dequantize(*parts, form.scaling.text, self.dtype)
            rows = rows[first - top : end - top, :columns]
        rows = rows.reshape(len(box[0]), *form.shape[1:])
        return rows.mT if form.transposed else rows
