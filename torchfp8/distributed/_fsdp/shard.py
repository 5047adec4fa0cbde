"""One rank's shard of a weight that FSDP2 gathers as FP8: its amaxes and its payloads."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._tensor.layout import ceil_div
from torchfp8._tensor.operand import LINE, WEIGHT, WHOLE, CastSpec, Operand, casts_for
from torchfp8.distributed import _casts, _wire
from torchfp8.distributed._collectives import gather_bytes, groups_of, reduce_amax
from torchfp8.distributed._parallel_state import ParallelState
from torchfp8.distributed._tp.plan import chunks, feature_cut
from torchfp8.distributed._wire import Division, PayloadLayout

# For each group, how many weights have been sharded over it. Ranks shard them in one order.
_shard_counts: Counter[str] = Counter()
_SAME_READS = (
    "A weight that FSDP2 gathers as FP8 takes a collective of its own wherever it is needed in "
    "high precision: outside its layer, or under torchfp8.autocast with another recipe or none. "
    "Make those uses on every rank in one order, or convert with fsdp_all_gather=False."
)


@dataclass(frozen=True)
class WeightLayout:
    """What each gather holds: the payloads, and a vector of amaxes.

    A gather must serve forward, backward and a checkpoint's recomputation alike, since only FSDP2's
    hooks run in one order on all ranks. So it has a second payload unless the first one transposes.
    The vector is the whole tensor's amax to scale by, the one that was measured, and then, if the
    recipe needs them, each row's and each column's.
    """

    spec: CastSpec
    division: Division

    @cached_property
    def sent(self) -> CastSpec:
        return CastSpec(self.spec.rowwise) if self.spec.transposes_exactly else self.spec

    @cached_property
    def payloads(self) -> list[PayloadLayout]:
        return [
            PayloadLayout(self.division, scaling, bool(index), carries_scales=scaling.tile[1] != 0)
            for index, scaling in enumerate(self.sent)
            if scaling is not None
        ]

    def obstacle(self) -> str | None:
        _, length, chunk, ranks, _ = self.division
        with_scales = [each for each in self.payloads if each.carries_scales]
        for payload in with_scales:
            if chunk % _wire.rows_in_tile(payload.scaling, payload.transposed):
                tile = "x".join(map(str, payload.scaling.tile[:: -1 if payload.transposed else 1]))
                return f"shards of {chunk} rows split a {tile} tile"
        # FSDP2 lets an uneven shard send nothing beside its rows.
        if with_scales and chunk * ranks != length:
            return f"{length} rows are uneven on {ranks} ranks, which leaves no room for scales"
        return None

    def amax_of(self, amaxes: Tensor, transposed: bool) -> Tensor | None:
        rows = self.division.length
        lines = amaxes[2 + rows :] if transposed else amaxes[2 : 2 + rows]
        return _casts.amax_for(self.spec[transposed], amaxes[:1], lines)

    def decode(self, gathered: Sequence[Tensor], amaxes: Tensor) -> Operand:
        pieces = [each.view(self.division.ranks, -1) for each in gathered]
        if len(pieces) < len(self.payloads):
            pieces = list(pieces[0].split([layout.size for layout in self.payloads], dim=1))
        parts: list[Any] = []
        for layout, piece in zip(self.payloads, pieces, strict=True):
            amax = self.amax_of(amaxes, layout.transposed)
            scale = None if amax is None else _wire.shared_scale(amax, layout.scaling)
            parts += layout.decode(piece, scale)
        return Operand(*parts)._replace(block_amax=amaxes[1:2])


class Measurement(NamedTuple):
    """Amaxes of the master weight over all ranks."""

    whole: Tensor
    lines: Tensor  # Of the weight's rows, then its columns. Empty unless the recipe needs them.
    stamp: tuple[Any, ...]
    reusable: bool


class WeightShard:
    """FSDP2 shards along `mesh_dim`. Later mesh dimensions belong to tensor parallelism."""

    def __init__(self, state: ParallelState, mesh_dim: int) -> None:
        self.state, self.mesh_dim = state, mesh_dim
        parameter = self.parameter
        mesh = parameter.device_mesh
        self.rank = mesh.get_local_rank(mesh_dim)
        self.group = mesh.get_group(mesh_dim).group_name
        _shard_counts[self.group] += 1
        self.number = _shard_counts[self.group]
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

        division = Division(1, rows, ceil_div(rows, ranks), ranks, columns)
        self.layout = WeightLayout(casts_for(state.site.recipe.text).weight, division)
        self.measurement: Measurement | None = None
        self.forward_amaxes: Tensor | None = None
        self.was_read_whole = False

    def obstacle(self) -> str | None:
        parameter, recipe = self.parameter, self.state.site.recipe
        later = list(enumerate(parameter.placements))[self.mesh_dim + 1 :]
        for axis, length in enumerate(parameter.shape):
            dims = [dim for dim, place in later if place.is_shard(axis)]
            if feature_cut(parameter.device_mesh, dims, length, recipe.text).splits_tiles:
                return "tensor parallelism splits a tile"
        return self.layout.obstacle()

    @property
    def parameter(self) -> DTensor:
        return self.state.record.param.sharded_param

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
        if self.layout.spec.has_tile(WHOLE) or self.layout.spec.has_tile(LINE):
            self.forward_amaxes = self._current_amaxes(dtype, device)
        else:
            self.forward_amaxes = torch.zeros(2, dtype=torch.float32, device=device)
        return self.forward_amaxes

    def encode(self, local: Tensor, amaxes: Tensor) -> list[Tensor]:
        """This rank's payloads."""
        layout, (_, _, chunk, ranks, width) = self.layout, self.layout.division
        rows, columns = (layout.amax_of(amaxes, transposed) for transposed in (False, True))
        if rows is not None and layout.payloads[0].scaling.tile == LINE:
            rows = rows[self.rank * chunk : (self.rank + 1) * chunk]
            rows = functional.pad(rows, (0, chunk - len(rows))) if len(rows) < chunk else rows
        known = Operand(rowwise_amax=rows, colwise_amax=columns)
        casts = _casts.cast(self._padded(local), layout.sent, known)
        payloads = [_wire.concatenated(each.encode(casts)) for each in layout.payloads]
        if ranks == 1:  # FSDP2 then copies only the first.
            return [_wire.concatenated(payloads)]
        # With uneven shards, FSDP2 accepts no other shape.
        return [x.view(chunk, width) if len(x) == chunk * width else x for x in payloads]

    def gather_values(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """No hook of FSDP2's orders this, so the ranks first compare what they are reading."""
        self.was_read_whole = True
        self.state.warn_of_gather()
        _, length, _, ranks, width = self.layout.division
        own = torch.tensor([self.number, dtype.itemsize], device=device)
        try:
            reads = gather_bytes(own, ranks, self.group).tolist()
        except RuntimeError as error:
            raise RuntimeError(f"another rank did not read this weight. {_SAME_READS}") from error
        if any(read != reads[0] for read in reads):
            raise RuntimeError(f"the ranks are reading different weights. {_SAME_READS}")
        local = self._padded(self.master.to(device, dtype)).view(torch.uint8)
        return gather_bytes(local, ranks, self.group).view(dtype).view(-1, width)[:length]

    def _padded(self, local: Tensor) -> Tensor:
        return self.layout.division.padded(local[None])

    def _current_amaxes(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.measurement is None or self.measurement.stamp != self.stamp():
            cohort = (member.shard for member in self.state.cohort())
            alike = [shard for shard in cohort if shard is not None and shard.groups == self.groups]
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
        site = self.state.site
        if (history := site.recipe.history) is not None:
            remembered = site.state_for(history, device).begin_step(history)[WEIGHT]
            if not history.reduce_amax:  # Each rank has its own history, and the weight one scale.
                remembered = reduce_amax(remembered.clone(), self.groups)
            amaxes[0] = torch.where(remembered > 0, remembered, amaxes[0])
        return amaxes


@torch.no_grad()
def measure_together(shards: Iterable[WeightShard], *, reusable: bool) -> None:
    """Measures weights with one all-reduce for each set of ranks that shares some."""
    alike = defaultdict(list)
    for shard in shards:
        spec = shard.layout.spec
        if (spec.has_tile(WHOLE) or spec.has_tile(LINE)) and not shard.master.is_meta:
            alike[shard.groups].append(shard)
    for groups, members in alike.items():
        sizes = [sum(shard.parameter.shape) * shard.layout.spec.has_tile(LINE) for shard in members]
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
    if any(shard.layout.spec.has_tile(WHOLE) for shard in shards):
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
