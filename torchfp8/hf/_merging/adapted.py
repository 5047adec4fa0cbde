"""A weight with its adapters merged, which an export computes one matrix at a time."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, Writes, is_stored, of_codes
from torchfp8._tensor.form import Form, ceil_div, grid_of, matrix_shape, packed_scale, padded
from torchfp8._tensor.wrapper import NO_MEMORY, Wrapper, values_of
from torchfp8._torch_compat import tensor_without_memory
from torchfp8.hf._merging.formula import Box, Formula, Held, Kept, Layout

_ROWS_AT_ONCE = 128  # The tallest tile.


class Adapted(Wrapper):
    """What `formula` gives, in the place of `base`: a matrix, or a stack of experts."""

    base: Tensor
    formula: Formula
    part_names = ("base",)

    @staticmethod
    def __new__(cls: type[Adapted], base: Tensor, formula: Formula) -> Adapted:
        layout = formula.shape, None, formula.dtype, formula.device
        tensor = tensor_without_memory(cls, *layout, NO_MEMORY)
        tensor.base = base
        tensor.formula = formula.source if isinstance(formula, Kept) else formula
        return tensor

    def in_high_precision(self) -> Tensor:
        formula = self.formula
        return formula.tensor.contiguous() if isinstance(formula, Held) else formula.values()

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
    """What a write would make of a stored base, without the copies that a whole one takes."""
    if not is_stored(base):
        return values
    matrix, old = base.form.matrix_of(values), Decoded(base)
    bands = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(matrix), _ROWS_AT_ONCE))
    effects = (_effect(old.tiles(rows), matrix[rows]) for rows in bands)
    if (effect := next(effects)) != "changes" and any(x != effect for x in effects):
        effect = "changes"
    if effect == "replaces":
        return values
    writes = Writes(matrix if effect == "changes" else None)
    return base.of(base.parts(), base.form, values.dtype, base.kind, base.shape, writes)


def _effect(rows: Float8Tensor, values: Tensor) -> Literal["restores", "replaces", "changes"]:
    """What writing `values` does to the bytes. An unmerge restores them, as no change does."""
    data, scale, scaling = rows.packed()
    new = data.clone(), scale.clone()
    if not ops._write_stored(*new, scaling, values, rows.written):
        return "changes"
    return "restores" if all(map(torch.equal, new, (data, scale))) else "replaces"


class Decoded(Formula):
    """A stored weight's values. It decodes only the tiles or the experts that are asked for."""

    def __init__(self, weight: Float8Tensor) -> None:
        form = weight.form
        cuts = [0] if weight.dim() != 2 else [] if form.transposed else [0, 1]
        super().__init__(Layout.of(weight), (), cuts if weight.shape == form.shown_shape else [])
        self._weight, self._grid = weight, grid_of(weight.rowwise_scale, form.scaling, form.shape)

    def tiles(self, rows: slice, columns: slice = slice(0, None)) -> Float8Tensor:
        """Of the matrix of codes. A tile starts where `rows` and `columns` do."""
        weight, scaling, grid = self._weight, self._weight.form.scaling, self._grid
        height, width = matrix_shape(weight.form.shape)
        codes = weight.rowwise_data[:height, :width][rows, columns]
        for dim, (part, side) in enumerate(zip((rows, columns), scaling.tile, strict=True)):
            if side:
                grid = grid.narrow(dim, part.start // side, ceil_div(codes.shape[dim], side))
        writes = Writes(None if weight.written is None else weight.written[rows, columns])
        form = Form(scaling, tuple(codes.shape))
        parts = padded(codes), packed_scale(grid, scaling)
        return of_codes(*parts, form, weight.dtype, Kind.STORED, None, writes)

    def _computed(self, box: Box) -> Tensor:
        form = self._weight.form
        if not self.cuts:
            return self._weight.decoded()
        first, end = (x * math.prod(form.shape[1:-1]) for x in (box[0].start, box[0].stop))
        columns = box[1] if 1 in self.cuts else range(form.shape[-1])
        height, width = (max(side, 1) for side in form.scaling.tile)
        above, before = first % height, columns.start % width
        tiles = self.tiles(slice(first - above, end), slice(columns.start - before, columns.stop))
        values = tiles.decoded()[above:, before:].reshape(len(box[0]), *form.shape[1:-1], -1)
        return values.mT if form.transposed else values
