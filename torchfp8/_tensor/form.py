"""How a tensor's elements map to a matrix of FP8 codes, and to the grid of its scales."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx


class Form(NamedTuple):
    #: Its tiles run along the rows of the codes.
    scaling: Scaling
    #: [..., rows, columns] of the codes. The leading dimensions count as more rows.
    shape: tuple[int, ...]
    #: Whether the tensor shows the last two dimensions exchanged.
    transposed: bool = False
    #: That of a second cast, of the transpose, if the tensor holds one.
    colwise: Scaling | None = None

    @property
    def shown_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    def is_matrix_of(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of `shape`, taken as a matrix, is the codes or their transpose."""
        is_stack = self.transposed and len(self.shape) > 2
        return not is_stack and matrix_shape(shape) == matrix_shape(self.shown_shape)

    def matrix_of(self, shown: Tensor) -> Tensor:
        whole = shown.reshape(self.shown_shape)
        return (whole.mT if self.transposed else whole).reshape(matrix_shape(self.shape))

    def shown(self, padded: Tensor) -> Tensor:
        rows, columns = matrix_shape(self.shape)
        whole = padded[:rows, :columns].reshape(self.shape)
        return whole.mT if self.transposed else whole


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def tile_count(size: int, side: int) -> int:
    return ceil_div(size, side) if side else 1


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def grid_shape(shape: Sequence[int], scaling: Scaling) -> tuple[int, int]:
    down, across = map(tile_count, matrix_shape(shape), scaling.tile)
    return down, across


def scale_shape(shape: Sequence[int], scaling: Scaling) -> tuple[int, ...]:
    """That of `Float8Tensor.scale`."""
    if scaling.tile == (0, 0):
        return ()
    down, across = grid_shape(shape, scaling)
    return (*shape[:-1], across) if scaling.tile[0] == 1 else (down, across)


def padded(codes: Tensor) -> Tensor:
    """A matrix of codes as bytes, in the GEMM's layout. It is no copy if it lies so already."""
    return ops._pad_codes(codes.view(torch.uint8)).contiguous()


def packed_scale(grid: Tensor, scaling: Scaling) -> Tensor:
    return ops._pack_scale(grid.view(torch.uint8) if is_mx(scaling) else grid, scaling.text)


def grid_of(scale: Tensor, scaling: Scaling, shape: Sequence[int]) -> Tensor:
    grid = ops._unpack_scale(scale, scaling.text, *matrix_shape(shape))
    return grid.view(torch.float8_e8m0fnu) if is_mx(scaling) else grid
