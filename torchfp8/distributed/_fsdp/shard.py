"""One rank's shard of a weight that FSDP2 gathers as FP8: its amaxes and its payload."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from torchfp8._native import ops
from torchfp8._tensor.form import Form, ceil_div, packed_scale
from torchfp8._tensor.operand import LINE, WEIGHT, WHOLE, Operand, parts_of
from torchfp8.distributed._collectives import RowSharding, concatenated, groups_of, reduce_amax
from torchfp8.distributed._parallel_state import ParallelState, parallel_state
from torchfp8.distributed._tp.plan import chunks, feature_cut


class Measurement(NamedTuple):
    #: Of the master weight over all ranks: its own, or each row's. Its stack has one each.
    amaxes: list[Tensor]
    stamp: tuple[Any, ...]
    reusable: bool


class WeightShard:
    """FSDP2 shards along `mesh_dim`. Later mesh dimensions belong to tensor parallelism.

    A gather must serve forward, backward and a checkpoint's recomputation alike, since only FSDP2's
    hooks run in one order on all ranks. So it holds forward's cast, whose bytes backward uses too.
    A stack travels as one tall matrix of all its rows. It is cut along `axis`: between its
    matrices, or through each of them, in which case FSDP2 puts the gathered bytes back in order.
    """

    state_dict_hook: RemovableHandle

    def __init__(self, state: ParallelState, mesh_dim: int, axis: int, transposed: bool) -> None:
        self.state, self.mesh_dim, self.axis = state, mesh_dim, axis
        parameter = self.parameter
        mesh = parameter.device_mesh
        self.rank = mesh.get_local_rank(mesh_dim)
        cutting = [dim for dim, at in enumerate(parameter.placements) if not at.is_replicate()]
        self.groups = groups_of(mesh, cutting)

        # FSDP2 gathers the block that tensor parallelism left on this rank.
        self.block = [range(side) for side in parameter.shape]
        every_part = [[span] for span in self.block]
        for dim in reversed(cutting):
            cut, count = parameter.placements[dim].dim, mesh.size(dim)  # type: ignore[attr-defined]
            every_part[cut] = [part for span in every_part[cut] for part in chunks(span, count)]
            if dim > mesh_dim:
                self.block[cut] = chunks(self.block[cut], count)[mesh.get_local_rank(dim)]
        ranks, shape = mesh.size(mesh_dim), tuple(map(len, self.block))
        shape = (*shape[:-2], *shape[:-3:-1]) if transposed else shape
        own = [*self.block]
        own[axis] = chunks(own[axis], ranks)[self.rank]
        row_dims = [dim for dim in range(len(shape)) if dim != len(shape) - 1 - transposed]
        #: The shape of one amax for each row, and where the block's and this rank's lie in that.
        self.rows_shape = [parameter.shape[dim] for dim in row_dims]
        self.rows, self.own_rows = (
            tuple(slice(spans[dim].start, spans[dim].stop) for dim in row_dims)
            for spans in (self.block, own)
        )
        # Loading a checkpoint leaves no trace on an empty shard, and ranks must agree on staleness.
        self.sees_every_write = all(map(all, every_part))

        chunk = ceil_div(shape[axis], ranks) * math.prod(shape[:axis] + shape[axis + 1 : -1])
        self.row_sharding = RowSharding(1, math.prod(shape[:-1]), chunk, ranks, shape[-1])
        assert state.site.recipe.output is not None
        scaling = state.site.recipe.output.b
        self.form, self.tile = Form(scaling, shape, transposed), scaling.tile
        self.carries_scales = self.tile[1] != 0
        self.measurement: Measurement | None = None
        self.forward_amaxes: Tensor | None = None

    def as_matrix(self, local: Tensor) -> Tensor:
        return (local.mT if self.form.transposed else local).flatten(0, -2)

    def obstacle(self, holds_experts: bool) -> str | None:
        parameter, recipe = self.parameter, self.state.site.recipe
        height = math.prod(self.form.shape[1:-1])
        if holds_experts and (self.tile == WHOLE or height % self.tile[0]):
            return "a tile would span two experts"
        if holds_experts and self.form.shown_shape[1:] != parameter.shape[1:]:
            return "tensor parallelism divides each expert"
        # FSDP2 reorders these bytes as if they were the weight's elements.
        if self.carries_scales and self.axis > 0:
            return "each matrix of its stack is sharded, which leaves no room for scales"
        later = list(enumerate(parameter.placements))[self.mesh_dim + 1 :]
        for axis, length in enumerate(() if holds_experts else parameter.shape):
            dims = [dim for dim, place in later if place.is_shard(axis)]
            if feature_cut(parameter.device_mesh, dims, length, recipe.text).splits_tiles:
                return "tensor parallelism splits a tile"
        _, length, chunk, ranks, _ = self.row_sharding
        if self.carries_scales and chunk % self.tile[0]:
            return f"shards of {chunk} rows split a {self.tile[0]}x{self.tile[1]} tile"
        if self.axis > 0 and chunk * ranks != length:
            return f"each matrix of its stack is sharded, unevenly on {ranks} ranks"
        # FSDP2 lets an uneven shard send nothing beside its rows.
        if self.carries_scales and chunk * ranks != length:
            return f"{length} rows are uneven on {ranks} ranks, which leaves no room for scales"
        return None

    @property
    def parameter(self) -> DTensor:
        return self.state.record.param.sharded_param

    @property
    def master(self) -> Tensor:
        local = self.parameter._local_tensor
        return getattr(local, "master", local)

    def stack(self) -> list[WeightShard]:
        """The weights that it shares one scale with, as it does unsharded: Note [Stacks]."""
        site = self.state.site
        shards = [parallel_state(each).shard for each in site.stack]
        alike = (
            x and x.groups == self.groups and x.state.site.recipe == site.recipe for x in shards
        )
        is_shared = self.tile == WHOLE and site in site.stack and all(alike)
        return shards if is_shared else [self]

    def stamp(self) -> tuple[Any, ...]:
        """Changes when a state dict's alias of the weight is written to, or the data is swapped."""
        return tuple(
            (x.parameter._version, x.master._version, weakref.ref(x.master.untyped_storage()))
            for x in self.stack()
        )

    def amaxes(self, dtype: torch.dtype, device: torch.device, in_backward: bool) -> Tensor:
        """Of the weight as rounded to `dtype`, unless its tiles' scales travel with it.

        They are each row's, or else the whole weight's to scale by, then the one that was measured.
        """
        if not in_backward or self.forward_amaxes is None:
            if self.carries_scales:
                self.forward_amaxes = torch.empty(0, device=device)
            else:
                self.forward_amaxes = self._current_amaxes(dtype, device)
        return self.forward_amaxes

    def encode(self, local: Tensor, amaxes: Tensor) -> Tensor:
        """This rank's payload."""
        row_sharding, own = self.row_sharding, None
        if self.tile == WHOLE:
            own = amaxes[:1]
        elif self.tile == LINE:
            runs = math.prod(self.form.shape[: self.axis])
            length = row_sharding.chunk // runs
            own = amaxes.view(runs, -1)[:, self.rank * length :][:, :length].flatten()
            own = functional.pad(own, (0, row_sharding.chunk - len(own)))
        text, rows = self.form.scaling.text, row_sharding.padded(self.as_matrix(local)[None])
        rounding = "/stochastic" if self.state.site.is_stochastic else ""
        data, scale, *_ = ops.quantize(rows, text + rounding, None, own)
        carried = scale if self.carries_scales else None
        payload = concatenated(ops._to_payload(data, carried, row_sharding, text, False))
        # With uneven shards, FSDP2 accepts no other shape.
        return payload if own is None else payload.view(-1, *local.shape[1:])

    def decode(self, payloads: Tensor, amaxes: Tensor) -> dict[str, Tensor]:
        scale, scaling, is_whole = None, self.form.scaling, self.tile == WHOLE
        if not self.carries_scales:
            grid, _ = ops.scale(amaxes[:1] if is_whole else amaxes, scaling.text)
            scale = packed_scale(grid.view(-1, 1), scaling)
        by_rank = payloads.view(self.row_sharding.ranks, -1)
        data, scale = ops._from_payloads(by_rank, scale, self.row_sharding, scaling.text, False)
        return parts_of(Operand(data, scale, block_amax=amaxes[1:] if is_whole else None))

    def _current_amaxes(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self.measurement is None or self.measurement.stamp != self.stamp():
            shards = (member.shard for member in self.state.converted_together())
            alike = [shard for shard in shards if shard is not None and shard.groups == self.groups]
            measure_together(alike, reusable=False)
        assert self.measurement is not None
        (amaxes, _, reusable), stack = self.measurement, self.stack()
        self.state.shares_stack_scale = len(stack) > 1
        if not reusable:
            self.measurement = None
        measured = reduce(torch.maximum, amaxes).to(dtype).float()  # Rounding keeps order.
        if self.tile == LINE:
            return measured.view(self.rows_shape)[self.rows].flatten()
        chosen, site = measured, self.state.site
        if (history := site.recipe.history) is not None:
            steps = (x.state.site.state_for(history, device).begin_step(history) for x in stack)
            remembered = reduce(torch.maximum, steps)[WEIGHT]
            if not history.reduce_amax:  # Each rank has its own history, and the weight one scale.
                remembered = reduce_amax(remembered.clone(), self.groups)
            chosen = torch.where(remembered > 0, remembered, measured)
        return torch.cat([chosen, measured])


@torch.no_grad()
def measure_together(shards: Iterable[WeightShard], *, reusable: bool) -> None:
    """Measures weights with one all-reduce for each set of ranks that shares some."""
    alike = defaultdict(list)
    for shard in shards:
        if not shard.carries_scales and not shard.master.is_meta:
            alike[shard.groups].append(shard)
    for groups, members in alike.items():
        sizes = [math.prod(x.rows_shape) if x.tile == LINE else 1 for x in members]
        amaxes = members[0].master.new_zeros(sum(sizes), dtype=torch.float32)
        _measure_locally(list(zip(members, amaxes.split(sizes), strict=True)))
        amaxes = reduce_amax(amaxes.abs().to(members[0].parameter.device_mesh.device_type), groups)
        measured = dict(zip(members, amaxes.split(sizes), strict=True))
        for shard in members:
            stack = shard.stack()
            if not reusable or all(x.sees_every_write and x in measured for x in stack):
                shard.measurement = Measurement(
                    [measured[x] for x in stack], shard.stamp(), reusable
                )


def _measure_locally(shards: list[tuple[WeightShard, Tensor]]) -> None:
    """Writes each amax where it lies in the unsharded weight, and leaves zeros elsewhere."""
    filled = [(shard, amaxes) for shard, amaxes in shards if shard.master.numel()]
    if wholes := [(x.master, amax[0]) for x, amax in filled if x.tile == WHOLE]:
        masters, targets = zip(*wholes, strict=True)
        torch._foreach_copy_(targets, torch._foreach_norm(masters, torch.inf))
    if by_row := [(x, amaxes) for x, amaxes in filled if x.tile == LINE]:
        places = [amaxes.view(x.rows_shape)[x.own_rows] for x, amaxes in by_row]
        measured = [ops.amax(x.as_matrix(x.master), LINE) for x, _ in by_row]
        torch._foreach_copy_(places, list(map(Tensor.view_as, measured, places)))
