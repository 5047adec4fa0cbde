"""Where each tensor of a linear layer lies on a mesh, given where its weight lies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchfp8._tensor.form import ceil_div
from torchfp8._tensor.operand import casts_for
from torchfp8.distributed._casts import AxisSharding
from torchfp8.distributed._collectives import groups_of


class Plan(NamedTuple):
    mesh: DeviceMesh
    input: Sequence[Placement]
    bias: Sequence[Placement]
    output: Sequence[Placement]
    grad_output: Sequence[Placement]
    grad_input: Sequence[Placement]
    grad_weight: Sequence[Placement]
    grad_bias: Sequence[Placement]
    # How the tokens are divided, the input's features and the output's.
    tokens: AxisSharding
    inputs: AxisSharding
    outputs: AxisSharding

    def adds_bias(self) -> bool:
        """Of the ranks whose outputs are summed, only the first does."""
        summed = (dim for dim, placement in enumerate(self.output) if placement.is_partial())
        return all(self.mesh.get_local_rank(dim) == 0 for dim in summed)


def plan_for(input: Tensor, weight: Tensor, recipe: str) -> Plan:
    if not isinstance(weight, DTensor):
        raise TypeError(
            "the input is a DTensor and the weight is not. Give this layer a parallel style, "
            "or pass it input.to_local()."
        )
    if not isinstance(input, DTensor):
        raise TypeError(
            "the weight is a DTensor and the input is not. Call the module that fully_shard or "
            "parallelize_module was applied to, so that its hooks run, or pass a DTensor."
        )
    mesh, whole, summed, features = (
        weight.device_mesh,
        Replicate(),
        Partial(),
        Shard(input.ndim - 1),
    )
    rows: list[tuple[Placement, ...]] = []
    sharding: tuple[list[int], ...] = ([], [], [])
    for dim, (place, given) in enumerate(zip(weight.placements, input.placements, strict=True)):
        if place == Shard(0):
            rows.append((whole, place, features, features, summed, place, place))
            sharding[2].append(dim)
        elif place == Shard(1):
            rows.append((features, whole, summed, whole, features, place, whole))
            sharding[1].append(dim)
        elif place != whole:
            raise ValueError(
                f"the weight is placed as {weight.placements}. Use Shard(0), Shard(1) or Replicate."
            )
        elif type(given) is Shard and given != features:
            rows.append((given, whole, given, given, given, summed, summed))
            sharding[0].append(dim)
        else:
            rows.append((whole,) * 7)
    fields: list[Any] = [
        *zip(*rows, strict=True),
        AxisSharding(groups_of(mesh, sharding[0])),
        feature_cut(mesh, sharding[1], int(weight.shape[1]), recipe),
        feature_cut(mesh, sharding[2], int(weight.shape[0]), recipe),
    ]
    return Plan(mesh, *fields)


def feature_cut(mesh: DeviceMesh, dims: list[int], length: int, recipe: str) -> AxisSharding:
    """An axis of the weight, divided along each of the mesh's `dims` in turn."""
    groups = groups_of(mesh, dims)
    side = max((x.tile[1] for spec in casts_for(recipe)[:3] for x in spec if x), default=0)
    if not side or not groups:
        return AxisSharding(groups)
    own, parts = range(length), [range(length)]
    for dim in dims:
        own = chunks(own, mesh.size(dim))[mesh.get_local_rank(dim)]
        parts = [part for span in parts for part in chunks(span, mesh.size(dim))]
    if not any(part.start % side for part in parts if part):
        return AxisSharding(groups)
    lead = own.start % side
    return AxisSharding(groups, True, lead, own.start - lead, length)


def chunks(indices: range, ranks: int) -> list[range]:
    """What `torch.chunk` gives each rank, which may be nothing."""
    size = ceil_div(len(indices), ranks)
    return [indices[rank * size : (rank + 1) * size] for rank in range(ranks)]


def spread(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """`from_local`, which by itself would take all ranks' parts to be of one size."""
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def placed(x: Any, placements: Sequence[Placement]) -> Any:
    if not isinstance(x, DTensor) or x.placements == placements:
        return x
    return x.redistribute(placements=placements)


def local_of(x: Any) -> Any:
    """For use below autograd."""
    local = x._local_tensor if isinstance(x, DTensor) else x
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local
