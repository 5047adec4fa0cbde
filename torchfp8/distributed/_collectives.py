"""The two collectives that FP8 adds. Both trace, and both take groups by name."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

Groups = tuple[str, ...]

_functional = torch.ops._c10d_functional


def groups_of(mesh: DeviceMesh, dims: Iterable[int]) -> Groups:
    """The groups over which to reduce, in turn, to reduce over `dims` of `mesh`."""
    groups = [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]
    ranks = math.prod(group.size() for group in groups)
    if len(groups) > 1 and ranks == distributed.get_world_size():
        groups = [distributed.distributed_c10d._get_default_group()]
    return tuple(group.group_name for group in groups)


def reduce_amax(amax: Tensor, groups: Groups) -> Tensor:
    """The maximum over ranks. Magnitudes are compared as integers: a float maximum drops NaN."""
    if not groups:
        return amax
    bits = amax.contiguous().view(torch.int32)
    for group in groups:
        bits = _functional.wait_tensor(_functional.all_reduce(bits, "max", group))
    return bits.view(torch.float32)


def gather_bytes(payload: Tensor, ranks: int, group: str) -> Tensor:
    """One row of bytes from each rank."""
    gathered = _functional.all_gather_into_tensor(payload.reshape(-1), ranks, group)
    return _functional.wait_tensor(gathered).view(ranks, payload.numel())
