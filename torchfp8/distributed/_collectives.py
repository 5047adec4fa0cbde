"""The two collectives that FP8 adds. Both trace, and both take groups by name."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

Groups = tuple[str, ...]

_functional = torch.ops._c10d_functional


class RowSharding(NamedTuple):
    """A matrix whose rows are `outer` runs of `length`. A rank has `chunk` rows of each run.

    The last ranks may have fewer, and are padded to `chunk`. csrc/ops/kernels/payload.cpp has the
    bytes by which it is gathered as FP8.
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


def groups_of(mesh: DeviceMesh, dims: Iterable[int] | None = None) -> Groups:
    """The groups over which to reduce, in turn, to reduce over `dims` of `mesh`, or all of it."""
    dims = range(mesh.ndim) if dims is None else dims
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
        joined = reduce_amax(concatenated(parts), groups)
        for index, part in zip(alike, joined.split([x.numel() for x in parts]), strict=True):
            reduced[index] = part
    return reduced


def gather_rows(rows: Tensor, ranks: int, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(rows, ranks, group))


def concatenated(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
