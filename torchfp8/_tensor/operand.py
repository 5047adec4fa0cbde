"""What exists of a matrix's FP8 form: Note [Operands] in csrc/ops/autograd/operand.h."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchfp8._native import _C
from torchfp8._scaling import Scaling, parse_scaling

# The roles of a layer's operands. They index delayed scaling's amaxes.
INPUT, WEIGHT, GRAD_OUTPUT = range(3)
WHOLE, LINE = (0, 0), (1, 0)


class CastSpec(NamedTuple):
    """How to quantize a matrix, and how its transpose. None skips that orientation."""

    rowwise: Scaling | None = None
    colwise: Scaling | None = None

    def has_tile(self, tile: tuple[int, int]) -> bool:
        return any(scaling is not None and scaling.tile == tile for scaling in self)

    def is_within(self, held: CastSpec) -> bool:
        return self.rowwise in (None, held.rowwise) and self.colwise in (None, held.colwise)

    @property
    def texts(self) -> list[str | None]:
        return [scaling.text if scaling else None for scaling in self]

    @property
    def transposes_exactly(self) -> bool:
        """Whether the second orientation is the first one's bytes, transposed."""
        rowwise = self.rowwise
        return rowwise is not None and rowwise == self.colwise and rowwise.tile[0] != 1


class LayerCasts(NamedTuple):
    input: CastSpec
    weight: CastSpec
    grad_output: CastSpec
    #: What the input's producer should measure.
    input_report: str


@cache
def casts_for(recipe: str, grad_input: bool = True, grad_weight: bool = True) -> LayerCasts:
    """The casts of a layer that computes these gradients. `recipe` is a Recipe's text."""
    rows = _C.casts_for(recipe, grad_input, grad_weight)
    specs = [CastSpec(*(parse_scaling(x) if x else None for x in row[:2])) for row in rows]
    return LayerCasts(specs[INPUT], specs[WEIGHT], specs[GRAD_OUTPUT], rows[0][2])


def casts_of_call(recipe: str, input: Tensor, weight: Tensor) -> LayerCasts:
    records = torch.is_grad_enabled()
    return casts_for(recipe, records and input.requires_grad, records and weight.requires_grad)


class Operand(NamedTuple):
    """Any part may be absent. The first six are what `ops.quantize` returns, in its layouts."""

    rowwise_data: Tensor | None = None
    rowwise_scale: Tensor | None = None
    colwise_data: Tensor | None = None
    colwise_scale: Tensor | None = None
    block_amax: Tensor | None = None
    column_sums: Tensor | None = None
    #: What to scale an orientation by, where its cast is yet to be made.
    rowwise_amax: Tensor | None = None
    colwise_amax: Tensor | None = None
    #: How the data is scaled, if not as the layer's recipe would have it.
    scaling: str | None = None


def parts_of(operand: Operand) -> dict[str, Tensor]:
    return {name: part for name, part in operand._asdict().items() if isinstance(part, Tensor)}
