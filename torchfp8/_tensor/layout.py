"""Translates between the operators' padded layouts (csrc/core/layout.h) and plain matrices.

A plain scale is a grid with one entry for each tile. Where a matrix needs no padding, these
functions move no data, except for the few bytes of square and MX scales.
"""

import torch
from torch import Tensor
from torch.nn import functional

from torchfp8._scaling import Scaling, is_mx

PADDING = 16
BLOCK = 128


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def tile_count(size: int, side: int) -> int:
    return ceil_div(size, side) if side else 1


def _padded_to(matrix: Tensor, rows_multiple: int, columns_multiple: int) -> Tensor:
    rows, columns = matrix.shape
    extra_rows = ceil_div(rows, rows_multiple) * rows_multiple - rows
    extra_columns = ceil_div(columns, columns_multiple) * columns_multiple - columns
    # Comparing a symbolic size would have it compiled again where it needs no padding.
    if all(isinstance(extra, int) and extra == 0 for extra in (extra_rows, extra_columns)):
        return matrix
    return functional.pad(matrix, (0, extra_columns, 0, extra_rows))


def pack_data(qdata: Tensor) -> Tensor:
    return _padded_to(qdata.view(torch.uint8), PADDING, PADDING)


def pack_scale(grid: Tensor, scaling: Scaling) -> Tensor:
    if scaling.tile == (0, 0):
        return grid.reshape(1)
    if is_mx(scaling):
        exponents = _padded_to(grid.view(torch.uint8), BLOCK, 4)
        rows, columns = exponents.shape
        return exponents.reshape(rows // BLOCK, 4, 32, columns // 4, 4).transpose(1, 3).flatten()
    if scaling.tile == (BLOCK, BLOCK):
        return _padded_to(grid, 1, 4).flatten()
    return _padded_to(grid, PADDING, 1).t().flatten()


def unpack_scale(scale: Tensor, scaling: Scaling, rows: int, columns: int) -> Tensor:
    """The grid of a [rows, columns] matrix. A whole tensor's scale has no dimensions."""
    if scaling.tile == (0, 0):
        return scale.reshape(())
    across = tile_count(columns, scaling.tile[1])
    bands, groups = ceil_div(rows, BLOCK), ceil_div(across, 4)
    if is_mx(scaling):
        exponents = scale.view(bands, groups, 32, 4, 4).transpose(1, 3)
        grid = exponents.reshape(bands * BLOCK, groups * 4)[:rows, :across]
        return grid.contiguous().view(torch.float8_e8m0fnu)
    if scaling.tile == (BLOCK, BLOCK):
        return scale.view(bands, groups * 4)[:, :across]
    return scale.view(across, ceil_div(rows, PADDING) * PADDING).t()[:rows]
