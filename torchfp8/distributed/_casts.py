"""Quantizes one rank's part of a matrix, with the amaxes of the whole matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._tensor.form import ceil_div, matrix_shape
from torchfp8._tensor.operand import LINE, WHOLE, CastSpec, Operand
from torchfp8.distributed._collectives import Groups, reduce_amax, reduce_amaxes


class AxisSharding(NamedTuple):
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


class MatrixSharding(NamedTuple):
    rows: AxisSharding = AxisSharding()
    columns: AxisSharding = AxisSharding()

    @property
    def divide_anything(self) -> bool:
        return bool(self.rows.groups or self.columns.groups)


class Cast(NamedTuple):
    """How a rank casts its part of a matrix."""

    spec: CastSpec
    sharding: MatrixSharding
    delayed_amaxes: Tensor | None
    role: int

    def of(self, x: Tensor, sums: bool = False) -> Operand:
        """With the bytes that `x` has in the whole matrix's cast. `sums` adds its columns'."""
        if not any(self.spec):
            return Operand()
        [known], records = measure([(x, self)]), self.delayed_amaxes is not None
        amaxes = known.rowwise_amax, known.colwise_amax
        return Operand(*ops.quantize(x, *self.spec.texts, *amaxes, records, sums))


def measure(parts: Sequence[tuple[Tensor, Cast]]) -> list[Operand]:
    """The amaxes of the tiles that ranks share, each reduced over the ranks that share it."""
    local = [_spanning_amaxes(x, cast) for x, cast in parts]
    reduced = iter(reduce_amaxes([each for own in local for each in own.values()]))
    return [
        _with_split_tiles(x, cast, {tile: next(reduced) for tile in own})
        for (x, cast), own in zip(parts, local, strict=True)
    ]


def _spanning_amaxes(x: Tensor, cast: Cast) -> dict[tuple[int, ...], tuple[Tensor, Groups]]:
    """Of the tiles that span an axis, with the groups that divide them, by their shape in `x`."""
    spec, sharding, delayed_amaxes, role = cast
    by_row, by_column = (scaling is not None and scaling.tile == LINE for scaling in spec)
    amaxes: dict[tuple[int, ...], tuple[Tensor, Groups]] = {}
    if spec.has_tile(WHOLE):
        groups = sharding.rows.groups + sharding.columns.groups
        amaxes[WHOLE] = ops._amax_candidates(x, delayed_amaxes, role), groups
    if by_column:
        rows, columns = ops._line_amax(x).split(matrix_shape(x.shape))
        amaxes[LINE[::-1]] = columns, sharding.rows.groups
    if by_row:
        amaxes[LINE] = rows if by_column else ops.amax(x, LINE).flatten(), sharding.columns.groups
    return amaxes


def _with_split_tiles(x: Tensor, cast: Cast, spanning: dict[tuple[int, ...], Tensor]) -> Operand:
    spec, sharding = cast[:2]
    rows = None if spec.rowwise is None else spanning.get(spec.rowwise.tile)
    columns = None if spec.colwise is None else spanning.get(spec.colwise.tile[::-1])
    if sharding.rows.splits_tiles or sharding.columns.splits_tiles:
        matrix = x.reshape(matrix_shape(x.shape))
        if rows is None and spec.rowwise is not None:
            rows = _split_tile_amaxes(matrix, spec.rowwise.tile, sharding)
        if columns is None and spec.transposes_exactly:
            columns = None if rows is None else rows.t().contiguous()
        elif columns is None and spec.colwise is not None:
            columns = _split_tile_amaxes(
                matrix.t(), spec.colwise.tile, MatrixSharding(*sharding[::-1])
            )
    return Operand(rowwise_amax=rows, colwise_amax=columns)


def _split_tile_amaxes(
    matrix: Tensor, tile: tuple[int, int], sharding: MatrixSharding
) -> Tensor | None:
    """The grid of amaxes, or None if the sharding leaves these tiles whole."""
    split = [dim for dim, axis in enumerate(sharding) if axis.splits_tiles and tile[dim] > 1]
    if not split:
        return None
    grid = ops.amax(matrix, tile)
    for dim in split:
        axis, count = sharding[dim], grid.shape[dim]
        first = axis.start // tile[dim]
        after = ceil_div(axis.length, tile[dim]) - first - count
        of_axis = functional.pad(grid, (0, 0) * (1 - dim) + (first, after))
        grid = reduce_amax(of_axis, axis.groups).narrow(dim, first, count)
    return grid.contiguous()
