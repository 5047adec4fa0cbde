"""Reduces the amaxes of the weights that read one gathered input together, as it is gathered.

They travel to the layers on that DTensor. A layer that gets another one reduces its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.operand import (
    LINE,
    WEIGHT,
    WHOLE,
    Operand,
    casts_for,
    parts_of,
)
from torchfp8.distributed._casts import Cut, Cuts, Part, measure
from torchfp8.distributed._collectives import groups_of

_ATTRIBUTE = "_float8_weight_amaxes"


def parts_to_measure(x: DTensor, recipe: str, weights: Sequence[Tensor]) -> dict[Tensor, Part]:
    """Of those `weights` that are divided by rows among the ranks of `x`, and not yet cast."""
    spec = casts_for(recipe, torch.is_grad_enabled() and x.requires_grad).weight
    if any(scaling.tile not in (WHOLE, LINE) for scaling in spec if scaling):
        return {}
    cuts = Cuts(rows=Cut(groups_of(x.device_mesh, [0])))
    return {
        weight: Part(weight._local_tensor.detach(), spec, cuts, None, WEIGHT)
        for weight in weights
        if isinstance(weight, DTensor)
        and (weight.device_mesh, weight.placements) == (x.device_mesh, (Shard(0),))
        and not isinstance(weight._local_tensor, Float8Tensor)
    }


def attach(x: DTensor, parts: dict[Tensor, Part], amaxes: Sequence[Operand]) -> DTensor:
    pairs = zip(parts.items(), amaxes, strict=True)
    setattr(x, _ATTRIBUTE, [(weight, part.spec, own) for (weight, part), own in pairs])
    return x


@torch.compiler.allow_in_graph
def with_weight_amaxes(x: DTensor, recipe: str, weights: list[Tensor]) -> DTensor:
    """For an input that was gathered in high precision, with no all-reduce of its own."""
    parts = parts_to_measure(x, recipe, weights)
    return attach(x, parts, measure(list(parts.values())))


def reduced_with(input: Tensor, weight: Tensor, part: Part) -> Operand | None:
    """The amaxes of `weight`, if they came with `input`."""
    if part.delayed_amaxes is not None or part.cuts.rows.splits_tiles:
        return None
    for measured, spec, earlier in getattr(input, _ATTRIBUTE, ()):
        if measured is weight and spec == part.spec:
            # Any code may have run since. If it has written to the weight, nothing may be clipped.
            now = parts_of(measure([part._replace(cuts=Cuts())])[0])
            rows, columns = (
                torch.maximum(now[name], getattr(earlier, name)) if name in now else None
                for name in ("rowwise_amax", "colwise_amax")
            )
            return Operand(rowwise_amax=rows, colwise_amax=columns)
    return None
