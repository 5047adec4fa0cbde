"""One rank's shard of a weight that FSDP2 gathers as FP8: its amaxes and its payloads."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling
from torchfp8._tensor.layout import ceil_div
from torchfp8.distributed import _casts, _wire
from torchfp8.distributed._casts import LINE, WEIGHT, WHOLE, Amaxes, Fp8, Wanted
from torchfp8.distributed._collectives import gather_bytes, groups_of, reduce_amax
from torchfp8.distributed._parallel_state import Sharing
from torchfp8.distributed._tp.plan import chunks, feature_cut
from torchfp8.distributed._wire import Division, Wire


@dataclass(frozen=True)
class WeightLayout:
    """What one gather holds: a payload with one orientation, and a vector of amaxes.

    The vector is the whole tensor's amax to scale by, the one that was measured, and then, if the
    recipe needs them, each row's and each column's.
    """

    rows: Scaling
    columns: Scaling
    division: Division

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.rows, self.columns)

    @property
    def alternates(self) -> bool:
        """Whether backward needs bytes of its own."""
        return not self.wanted.transposes_exactly

    @cached_property
    def wires(self) -> tuple[Wire, ...]:
        """Indexed by `transposed`."""
        return tuple(
            Wire(self.division, scaling, transposed, carries_scales=scaling.tile[1] != 0)
            for scaling, transposed in ((self.rows, False), (self.columns, True))
        )

    def obstacle(self) -> str | None:
        _, length, chunk, ranks, _ = self.division
        with_scales = [wire for wire in self.wires if wire.carries_scales]
        for wire in with_scales:
            if chunk % _wire.rows_in_tile(wire.scaling, wire.transposed):
                tile = "x".join(map(str, wire.scaling.tile[:: -1 if wire.transposed else 1]))
                return f"shards of {chunk} rows split a {tile} tile"
        # FSDP2 lets an uneven shard send nothing beside its rows.
        if with_scales and chunk * ranks != length:
            return f"{length} rows are uneven on {ranks} ranks, which leaves no room for scales"
        return None

    def amax_of(self, amaxes: Tensor, transposed: bool) -> Tensor | None:
        rows = self.division.length
        lines = amaxes[2 + rows :] if transposed else amaxes[2 : 2 + rows]
        return _casts.amax_for(self.wanted[transposed], amaxes[:1], lines)

    def decode(self, payloads: Tensor, amaxes: Tensor, transposed: bool) -> Fp8:
        wire, amax = self.wires[transposed], self.amax_of(amaxes, transposed)
        scale = None if amax is None else _wire.shared_scale(amax, wire.scaling)
        return wire.decode(payloads.view(self.division.ranks, -1), scale)


class Measurement(NamedTuple):
    """Amaxes of the master weight over all ranks."""

    whole: Tensor
    lines: Tensor  # Of the weight's rows, then its columns. Empty unless the recipe needs them.
    stamp: tuple[Any, ...]
    reusable: bool


class WeightShard:
    """FSDP2 shards along `mesh_dim`. Later mesh dimensions belong to tensor parallelism."""

    def __init__(self, sharing: Sharing, mesh_dim: int) -> None:
        self.sharing, self.mesh_dim = sharing, mesh_dim
        parameter = self.parameter
        mesh = parameter.device_mesh
        self.rank = mesh.get_local_rank(mesh_dim)
        self.group = mesh.get_group(mesh_dim).group_name
        cutting = [dim for dim, at in enumerate(parameter.placements) if not at.is_replicate()]
        self.groups = groups_of(mesh, cutting)

        # FSDP2 gathers the block that tensor parallelism left on this rank.
        self.block = [range(side) for side in parameter.shape]
        every_part = [[span] for span in self.block]
        for dim in reversed(cutting):
            axis, count = parameter.placements[dim].dim, mesh.size(dim)  # type: ignore[attr-defined]
            every_part[axis] = [part for span in every_part[axis] for part in chunks(span, count)]
            if dim > mesh_dim:
                self.block[axis] = chunks(self.block[axis], count)[mesh.get_local_rank(dim)]
        ranks, (rows, columns) = mesh.size(mesh_dim), map(len, self.block)
        self.own_rows = chunks(self.block[0], ranks)[self.rank]
        # Loading a checkpoint leaves no trace on an empty shard, and ranks must agree on staleness.
        self.sees_every_write = all(every_part[0]) and all(every_part[1])

        recipe = sharing.projection.recipe
        assert recipe.output is not None and recipe.grad_input is not None  # noqa: PT018
        division = Division(1, rows, ceil_div(rows, ranks), ranks, columns)
        self.layout = WeightLayout(recipe.output.b, recipe.grad_input.b, division)
        self.measurement: Measurement | None = None
        self.forward_amaxes: Tensor | None = None
        self.was_read_whole = False

    def obstacle(self) -> str | None:
        parameter, recipe = self.parameter, self.sharing.projection.recipe
        later = list(enumerate(parameter.placements))[self.mesh_dim + 1 :]
        for axis, length in enumerate(parameter.shape):
            dims = [dim for dim, place in later if place.is_shard(axis)]
            if feature_cut(parameter.device_mesh, dims, length, recipe).splits_tiles:
                return "tensor parallelism splits a tile"
        return self.layout.obstacle()

    @property
    def parameter(self) -> DTensor:
        return self.sharing.managed.sharded_param

    @property
    def master(self) -> Tensor:
        local = self.parameter._local_tensor
        return getattr(local, "master", local)

    def stamp(self) -> tuple[Any, ...]:
        """Changes when a state dict's alias of the weight is written to, or the data is swapped."""
        master = self.master
        return self.parameter._version, master._version, weakref.ref(master.untyped_storage())

    def amaxes(self, dtype: torch.dtype, device: torch.device, in_backward: bool) -> Tensor:
        """The vector that `WeightLayout` describes, for the weight as rounded to `dtype`."""
        if in_backward and self.forward_amaxes is not None:
            return self.forward_amaxes
        if self.layout.wanted.has_tile(WHOLE) or self.layout.wanted.has_tile(LINE):
            self.forward_amaxes = self._current_amaxes(dtype, device)
        else:
            self.forward_amaxes = torch.zeros(2, dtype=torch.float32, device=device)
        return self.forward_amaxes

    def encode(self, local: Tensor, amaxes: Tensor, transposed: bool) -> Tensor:
        """The payload for one orientation. Both have one size, as FSDP2 reuses its buffer."""
        layout, chunk = self.layout, self.layout.division.chunk
        wire, amax = layout.wires[transposed], layout.amax_of(amaxes, transposed)
        if amax is not None and wire.scaling.tile == LINE and not transposed:
            amax = amax[self.rank * chunk : (self.rank + 1) * chunk]
            amax = functional.pad(amax, (0, chunk - len(amax))) if len(amax) < chunk else amax
        wanted = Wanted(None, wire.scaling) if transposed else Wanted(wire.scaling, None)
        quantized = _casts.cast(self._padded(local), wanted, Amaxes(amax, amax))[transposed]
        pieces = wire.encode(quantized)  # type: ignore[arg-type]
        if layout.alternates and (spare := layout.wires[not transposed].size - wire.size) > 0:
            pieces.append(pieces[0].new_zeros(spare))
        payload = _wire.concatenated(pieces)
        # With uneven shards, FSDP2 accepts no other shape.
        is_bare = len(payload) == chunk * layout.division.width
        return payload.view(chunk, layout.division.width) if is_bare else payload

    def gather_orientation(self, amaxes: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        payload = self.encode(self.master.to(amaxes.device, dtype), amaxes, transposed)
        return gather_bytes(payload, self.layout.division.ranks, self.group)

    def gather_values(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.was_read_whole = True
        _, length, _, ranks, width = self.layout.division
        local = self._padded(self.master.to(device, dtype)).view(torch.uint8)
        return gather_bytes(local, ranks, self.group).view(dtype).view(-1, width)[:length]

    def _padded(self, local: Tensor) -> Tensor:
        return self.layout.division.padded(local[None])

    def _current_amaxes(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.measurement is None or self.measurement.stamp != self.stamp():
            family = (member.shard for member in self.sharing.family)
            alike = [shard for shard in family if shard is not None and shard.groups == self.groups]
            measure_together(alike, reusable=False)
        assert self.measurement is not None
        whole, lines, _, reusable = self.measurement
        if not reusable:
            self.measurement = None
        parts = [whole, whole]
        if len(lines):
            of_axes = lines.split(list(self.parameter.shape))
            parts += [
                x[span.start : span.stop] for x, span in zip(of_axes, self.block, strict=True)
            ]
        # Rounding keeps order, so this is the amax of the rounded weight.
        amaxes = torch.cat(parts).to(dtype).float()
        projection = self.sharing.projection
        if (history := projection.recipe.history) is not None:
            remembered = projection.state_for(history, device).begin_step(history)[WEIGHT]
            amaxes[0] = torch.where(remembered > 0, remembered, amaxes[0])
        return amaxes


@torch.no_grad()
def measure_together(shards: Iterable[WeightShard], *, reusable: bool) -> None:
    """Measures weights with one all-reduce for each set of ranks that shares some."""
    alike = defaultdict(list)
    for shard in shards:
        wanted = shard.layout.wanted
        if (wanted.has_tile(WHOLE) or wanted.has_tile(LINE)) and not shard.master.is_meta:
            alike[shard.groups].append(shard)
    for groups, members in alike.items():
        sizes = [
            sum(shard.parameter.shape) * shard.layout.wanted.has_tile(LINE) for shard in members
        ]
        device = members[0].master.device
        amaxes = torch.zeros(len(members) + sum(sizes), dtype=torch.float32, device=device)
        _measure_locally(members, *amaxes.split([len(members), *sizes]))
        amaxes = reduce_amax(amaxes.abs().to(members[0].parameter.device_mesh.device_type), groups)
        wholes, *lines = amaxes.split([len(members), *sizes])
        for shard, whole, own in zip(members, wholes.split(1), lines, strict=True):
            if shard.sees_every_write or not reusable:
                shard.measurement = Measurement(whole, own, shard.stamp(), reusable)


def _measure_locally(shards: list[WeightShard], wholes: Tensor, *lines: Tensor) -> None:
    """Writes each amax where it lies in the unsharded weight, and leaves zeros elsewhere."""
    masters = [shard.master if shard.master.numel() else wholes.new_zeros(1) for shard in shards]
    if any(shard.layout.wanted.has_tile(WHOLE) for shard in shards):
        wholes.copy_(torch.stack(torch._foreach_norm(masters, torch.inf)))
    targets, sources = [], []
    for shard, own in zip(shards, lines, strict=True):
        if len(own) and shard.master.numel():
            spans = (shard.own_rows, shard.block[1])
            of_axes = own.split(list(shard.parameter.shape))
            targets += [x[span.start : span.stop] for x, span in zip(of_axes, spans, strict=True)]
            sources += ops._line_amax(shard.master).split(list(shard.master.shape))
    if targets:
        torch._foreach_copy_(targets, sources)
