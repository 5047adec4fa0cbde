"""Measures what a cast to FP8 does to a tensor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling

# A scale and its reciprocal are rounded, so a tile's amax can exceed its limit by this factor.
ROUNDING_SLACK = 1 + 2.0**-20


class Totals(NamedTuple):
    """Sums that can be added over casts. Signal and noise are sums of squares."""

    elements: float
    nonzero: float
    flushed: float
    saturated: float
    signal: float
    noise: float

    @property
    def flushed_share(self) -> float:
        return self.flushed / max(self.nonzero, 1)

    @property
    def saturated_share(self) -> float:
        return self.saturated / max(self.elements, 1)

    @property
    def snr_db(self) -> float:
        if not math.isfinite(self.signal + self.noise):
            return -math.inf
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf


def cast_totals(matrix: Tensor, scaling: Scaling, amax: Tensor | None) -> Tensor:
    """The fields of `Totals`, on the matrix's device. A given `amax` replaces the measured one."""
    rows, columns = matrix.shape
    data, scale, *_ = ops.quantize(matrix, scaling.text, None, amax)
    values = ops._dequantize(data, scale, scaling.text, torch.float32)[:rows, :columns]
    at_limit = data[:rows, :columns].float().abs() == torch.finfo(scaling.dtype).max
    exact = matrix.float()
    nonzero = exact != 0
    counts = [
        nonzero.new_full((), rows * columns, dtype=torch.int64),
        nonzero.sum(),
        (nonzero & (values == 0)).sum(),
        (at_limit & (exact.abs() > values.abs() * ROUNDING_SLACK)).sum(),
    ]
    norms = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in (exact, exact - values)]
    return torch.cat([torch.stack(counts).double(), torch.stack(norms).square()])


def rounded(matrix: Tensor, scaling: Scaling, amax: Tensor | None) -> Tensor:
    """The values that the cast leaves, in fp32."""
    data, scale, *_ = ops.quantize(matrix, scaling.text, None, amax)
    rows, columns = matrix.shape
    return ops._dequantize(data, scale, scaling.text, torch.float32)[:rows, :columns]


def scale_spread(matrix: Tensor, scaling: Scaling) -> Tensor:
    """The largest amax of a tile over the smallest that is not zero. 1 for a matrix of zeros."""
    amaxes = ops.amax(matrix, scaling.tile).double()
    return (amaxes.max() / amaxes.where(amaxes > 0, math.inf).min()).clamp(min=1)
