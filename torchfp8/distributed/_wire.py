"""The bytes that carry a quantized matrix from its shards to every rank.

A payload is a rank's unpadded FP8 data, then the scales of the tiles that it alone holds. Scales
of tiles that ranks share do not travel: every rank derives them from the reduced amax.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx
from torchfp8._tensor.form import grid_shape, packed_scale, padded, tile_count
from torchfp8._tensor.operand import Operand


class RowSharding(NamedTuple):
    """A matrix whose rows are `outer` runs of `length`. A rank has `chunk` rows of each run.

    The last ranks may have fewer, and are padded to `chunk`.
    """

    outer: int
    length: int
    chunk: int
    ranks: int
    width: int

    def padded(self, local: Tensor) -> Tensor:
        """`local` is [outer, rows, width]."""
        missing = self.chunk - local.shape[1]
        return functional.pad(local, (0, 0, 0, missing)) if missing else local


@dataclass(frozen=True)
class PayloadLayout:
    """The payload of one orientation."""

    row_sharding: RowSharding
    scaling: Scaling
    transposed: bool
    carries_scales: bool

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._pieces()))

    def encode(self, local: Operand) -> list[Tensor]:
        """The flat pieces of the payload. `local` is this rank's padded part, quantized."""
        lines, depth = self._shape(self.row_sharding.chunk)
        data, scale = local[2:4] if self.transposed else local[:2]
        assert data is not None and scale is not None  # noqa: PT018
        pieces = [data.view(torch.uint8)[:lines, :depth].contiguous().view(-1)]
        if self.carries_scales:
            grid = ops._unpack_scale(scale, self.scaling.text, lines, depth)
            pieces.append(grid.view(-1).view(torch.uint8))
        return pieces

    def encode_part(self, whole: Tensor, rank: int) -> Tensor:
        """The payload, cut from the FP8 data of the matrix at full size."""
        _, length, chunk, ranks, _ = self.row_sharding
        lines, depth = self._shape(length)
        before, _, after = self._pieces()[0]
        data = whole.view(torch.uint8)[:lines, :depth].reshape(before, length, after)
        data = functional.pad(data, (0, 0, 0, chunk * ranks - length))
        return data[:, rank * chunk : (rank + 1) * chunk].reshape(-1)

    def decode(self, payloads: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Joins [ranks, size] bytes. `scale` is needed unless the payloads carry the scales."""
        length = self.row_sharding.length
        lines, depth = self._shape(length)
        shapes = self._pieces()
        parts = payloads[:, : self.size].split([math.prod(shape) for shape in shapes], dim=1)
        data = _joined(parts[0], shapes[0], length).reshape(lines, depth)
        if scale is None:
            side = rows_in_tile(self.scaling, self.transposed)
            grid = _fresh(_joined(parts[1], shapes[1], length // side))
            grid = grid if is_mx(self.scaling) else grid.view(torch.float32)
            scale = packed_scale(grid.view(grid_shape(data.shape, self.scaling)), self.scaling)
        return padded(data), scale

    def _shape(self, run: int) -> tuple[int, int]:
        rows = self.row_sharding.outer * run
        return (
            (self.row_sharding.width, rows) if self.transposed else (rows, self.row_sharding.width)
        )

    def _pieces(self) -> list[tuple[int, int, int]]:
        """Each piece's shape in bytes, with the divided dimension in the middle."""
        outer, _, chunk, _, width = self.row_sharding
        pieces = [(width * outer, chunk, 1) if self.transposed else (outer, chunk, width)]
        if self.carries_scales:
            tiles = chunk // rows_in_tile(self.scaling, self.transposed)
            across = tile_count(width, self.scaling.tile[0 if self.transposed else 1])
            each = 1 if is_mx(self.scaling) else 4
            pieces.append(
                (across * outer, tiles, each) if self.transposed else (outer, tiles, across * each)
            )
        return pieces


def rows_in_tile(scaling: Scaling, transposed: bool) -> int:
    """How many rows of the untransposed matrix share a scale. 0 is all of them."""
    return scaling.tile[1 if transposed else 0]


def shared_scale(amax: Tensor, scaling: Scaling) -> Tensor:
    """The packed scale for a whole tensor's single amax, or for one amax a line."""
    return packed_scale(ops.scale(amax, scaling.text)[0].view(-1, 1), scaling)


def concatenated(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _joined(parts: Tensor, shape: tuple[int, int, int], length: int) -> Tensor:
    ranks, (before, each, after) = parts.shape[0], shape
    joined = parts.reshape(ranks, *shape).transpose(0, 1).reshape(before, ranks * each, after)
    return joined[:, :length]


def _fresh(x: Tensor) -> Tensor:
    """A flat copy, which is aligned for a view as another dtype."""
    return x.reshape(-1).clone(memory_format=torch.contiguous_format)
