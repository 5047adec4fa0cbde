"""The two collectives that FP8 adds. Both trace, and both take groups by name."""

import math
from collections.abc import Iterable, Sequence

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


def reduce_amaxes(amaxes: Sequence[tuple[Tensor, Groups]]) -> list[Tensor]:
    """`reduce_amax` for vectors, with one all-reduce for all that have the same groups."""
    reduced = [amax for amax, _ in amaxes]
    for groups in dict.fromkeys(groups for _, groups in amaxes if groups):
        alike = {index: amax for index, (amax, own) in enumerate(amaxes) if own == groups}
        parts = list(alike.values())
        joined = reduce_amax(torch.cat(parts) if len(parts) > 1 else parts[0], groups)
        for index, part in zip(alike, joined.split([x.numel() for x in parts]), strict=True):
            reduced[index] = part
    return reduced


def gather_bytes(payload: Tensor, ranks: int, group: str) -> Tensor:
    """One row of bytes from each rank."""
    return gather_rows(payload.reshape(-1), ranks, group).view(ranks, payload.numel())


def gather_rows(rows: Tensor, ranks: int, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(rows, ranks, group))
