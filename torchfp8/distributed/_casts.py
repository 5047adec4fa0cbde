"""Quantizes one rank's part of a matrix, with the amaxes of the whole matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling
from torchfp8._tensor import layout as _layout
from torchfp8._tensor.float8_tensor import matrix_shape
from torchfp8.distributed._collectives import Groups, reduce_amax

INPUT, WEIGHT, GRAD_OUTPUT = range(3)
WHOLE, LINE = (0, 0), (1, 0)


class Fp8(NamedTuple):
    """An operand of `scaled_mm`, in the operators' padded layout."""

    data: Tensor
    scale: Tensor
    scaling: str


class Wanted(NamedTuple):
    """How a matrix is to be quantized, and how its transpose is. None skips that one."""

    rows: Scaling | None = None
    columns: Scaling | None = None

    def has_tile(self, tile: tuple[int, int]) -> bool:
        return any(scaling is not None and scaling.tile == tile for scaling in self)

    def is_within(self, held: "Wanted") -> bool:
        return all(mine in (None, other) for mine, other in zip(self, held, strict=True))

    @property
    def texts(self) -> list[str | None]:
        return [scaling.text if scaling else None for scaling in self]

    @property
    def transposes_exactly(self) -> bool:
        """Whether the second orientation is the first one's bytes, transposed."""
        return self.rows is not None and self.rows == self.columns and self.rows.tile[0] != 1


class Amaxes(NamedTuple):
    """What to scale each orientation by. None has `quantize` measure."""

    rows: Tensor | None = None
    columns: Tensor | None = None


class Casts(NamedTuple):
    rows: Fp8 | None = None
    columns: Fp8 | None = None
    measured: Tensor | None = None  # Candidates for the amax, which delayed scaling records.
    column_sums: Tensor | None = None


class Cut(NamedTuple):
    """The groups among which an axis is divided.

    Where the parts split tiles, a rank puts `lead` zeros before its own, so that it has the tiles
    of the whole axis. With those zeros, the part begins at `start` of `length`.
    """

    groups: Groups = ()
    splits_tiles: bool = False
    lead: int = 0
    start: int = 0
    length: int = 0

    def aligned(self, x: Tensor, dim: int = -1) -> Tensor:
        return functional.pad(x, (0, 0) * (-1 - dim) + (self.lead, 0)) if self.lead else x

    def trimmed(self, x: Tensor, dim: int = -1) -> Tensor:
        if not self.lead:
            return x
        kept = x.narrow(dim, self.lead, x.shape[dim] - self.lead)
        return kept.clone(memory_format=torch.contiguous_format)


class Cuts(NamedTuple):
    rows: Cut = Cut()
    columns: Cut = Cut()


def measure(x: Tensor, wanted: Wanted, cuts: Cuts, step: Tensor | None, operand: int) -> Amaxes:
    """The amaxes of the tiles that ranks share, each reduced over the ranks that share it."""
    by_row, by_column = (scaling is not None and scaling.tile == LINE for scaling in wanted)
    whole = rows = columns = None
    if wanted.has_tile(WHOLE):
        groups = cuts.rows.groups + cuts.columns.groups
        whole = reduce_amax(ops._amax_candidates(x, step, operand), groups)
    if by_column:
        rows, columns = ops._line_amax(x).split(matrix_shape(x.shape))
        columns = reduce_amax(columns, cuts.rows.groups)
    if by_row:
        rows = ops.amax(x, LINE).flatten() if rows is None else rows
        rows = reduce_amax(rows, cuts.columns.groups)
    rows, columns = amax_for(wanted.rows, whole, rows), amax_for(wanted.columns, whole, columns)
    if cuts.rows.splits_tiles or cuts.columns.splits_tiles:
        matrix = x.reshape(matrix_shape(x.shape))
        if rows is None and wanted.rows is not None:
            rows = _split_tile_amaxes(matrix, wanted.rows.tile, cuts)
        if columns is None and wanted.transposes_exactly:
            columns = None if rows is None else rows.t().contiguous()
        elif columns is None and wanted.columns is not None:
            columns = _split_tile_amaxes(matrix.t(), wanted.columns.tile, Cuts(*cuts[::-1]))
    return Amaxes(rows, columns)


def _split_tile_amaxes(matrix: Tensor, tile: tuple[int, int], cuts: Cuts) -> Tensor | None:
    """The grid of amaxes, or None if the cuts leave these tiles whole."""
    split = [dim for dim, cut in enumerate(cuts) if cut.splits_tiles and tile[dim] > 1]
    if not split:
        return None
    grid = ops.amax(matrix, tile)
    for dim in split:
        cut, count = cuts[dim], grid.shape[dim]
        first = cut.start // tile[dim]
        after = _layout.ceil_div(cut.length, tile[dim]) - first - count
        of_axis = functional.pad(grid, (0, 0) * (1 - dim) + (first, after))
        grid = reduce_amax(of_axis, cut.groups).narrow(dim, first, count)
    return grid.contiguous()


def amax_for(scaling: Scaling | None, whole: Tensor | None, lines: Tensor | None) -> Tensor | None:
    if scaling is None:
        return None
    return {WHOLE: whole, LINE: lines}.get(scaling.tile)


def cast(
    x: Tensor, wanted: Wanted, amaxes: Amaxes, *, records: bool = False, sums: bool = False
) -> Casts:
    rows, columns = wanted.texts
    if rows is None and columns is None:
        return Casts()
    results = ops.quantize(
        x, rows, columns, amaxes.rows if rows else None, amaxes.columns if columns else None,
        records, sums,
    )  # fmt: skip
    return _as_casts(results, rows, columns)


def cast_alone(
    x: Tensor, wanted: Wanted, step: Tensor | None, operand: int, *, sums: bool, compiling: bool
) -> Casts:
    """An input or gradient that no other rank has a part of, cast as in an unsharded layer."""
    rows, columns = wanted.texts
    is_gradient = operand == GRAD_OUTPUT
    results = ops._cast_activation.default(x, rows, columns, step, is_gradient, sums, compiling)
    return _as_casts(results, rows, columns)


def _as_casts(results: Any, rows: str | None, columns: str | None) -> Casts:
    return Casts(
        Fp8(results[0], results[1], rows) if rows else None,
        Fp8(results[2], results[3], columns) if columns else None,
        *results[4:],
    )


def transpose(x: Fp8, scaling: Scaling, rows: int, columns: int) -> Fp8:
    """The transpose of a [rows, columns] matrix whose tiles are square, or the whole of it."""
    grid = _layout.unpack_scale(x.scale, scaling, rows, columns)
    data = x.data.view(torch.uint8).t().contiguous()
    return Fp8(data, _layout.pack_scale(grid.t(), scaling), x.scaling)
