"""FP8 data with its scales, and the forms in which the operators take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx, runs_along_rows, transposed
from torchfp8._tensor.layout import pack_data, pack_scale, tile_count
from torchfp8._tensor.read_only import ReadOnlyTensor

Quantized = TypeVar("Quantized", bound="Float8Parts")


class Float8Parts(ReadOnlyTensor):
    """What a Float8Tensor holds. Its operators are written against this base."""

    qdata: Tensor
    scale: Tensor
    scaling: Scaling

    @staticmethod
    def __new__(
        cls: type[Quantized],
        qdata: Tensor,
        scale: Tensor,
        scaling: Scaling,
        dtype: torch.dtype = torch.float32,
    ) -> Quantized:
        _check_parts(qdata, scale, scaling)
        tensor = cls._shaped_like(qdata, dtype)
        tensor.qdata, tensor.scale, tensor.scaling = qdata, scale, scaling
        return tensor

    def _plain(self) -> Tensor:
        return values_of(self, self.dtype)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def scale_shape(shape: Sequence[int], scaling: Scaling) -> tuple[int, ...]:
    if scaling.tile == (0, 0):
        return ()
    rows, columns = matrix_shape(shape)
    across = tile_count(columns, scaling.tile[1])
    if scaling.tile[0] == 1:
        return (*shape[:-1], across)
    return tile_count(rows, scaling.tile[0]), across


def packed(x: Float8Parts) -> tuple[Tensor, Tensor, str]:
    """The arguments by which operators take `x`, whose tiles run along its rows."""
    rows, columns = matrix_shape(x.shape)
    grid = x.scale.reshape(scale_shape((rows, columns), x.scaling))
    return pack_data(x.qdata.reshape(rows, columns)), pack_scale(grid, x.scaling), x.scaling.text


def transposed_matrix(x: Quantized) -> Quantized:
    matrix = matrix_shape(x.shape)
    grid = x.scale.reshape(scale_shape(matrix, x.scaling))
    return type(x)(x.qdata.reshape(matrix).t(), grid.t(), transposed(x.scaling), x.dtype)


def values_of(x: Float8Parts, dtype: torch.dtype) -> Tensor:
    if not runs_along_rows(x.scaling):
        return values_of(transposed_matrix(x), dtype).t().reshape(x.shape).contiguous()
    rows, columns = matrix_shape(x.shape)
    return ops._dequantize(*packed(x), dtype)[:rows, :columns].reshape(x.shape).contiguous()


def product(
    a: Float8Parts, b: Float8Parts, bias: Tensor | None, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    """`a @ b.T + bias`, outside autograd."""
    size = (*a.shape[:-1], b.shape[0])
    return ops.scaled_mm(*packed(a), *packed(b), size, bias, dtype, fast_accum)


def _check_parts(qdata: Tensor, scale: Tensor, scaling: Scaling) -> None:
    if qdata.dtype != scaling.dtype:
        raise TypeError(f"qdata is {qdata.dtype}. Its scaling needs {scaling.dtype}.")
    if qdata.device != scale.device:
        raise ValueError(
            f"qdata is on {qdata.device} and scale is on {scale.device}. Move them to one device."
        )
    dtype = torch.float8_e8m0fnu if is_mx(scaling) else torch.float32
    shape = scale_shape(qdata.shape, scaling)
    if scale.dtype != dtype or scale.shape != shape:
        raise ValueError(
            f"scale is {scale.dtype} {tuple(scale.shape)}. With qdata {tuple(qdata.shape)} and "
            f"the tile {scaling.tile}, it must be {dtype} {shape}."
        )
