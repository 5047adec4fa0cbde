"""A stored weight under FSDP2, which shards and gathers its bytes.

Every rank keeps all of the scales. So any number of rows can be divided over any number of ranks,
and a gather is of the bytes alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.nn import functional

from torchfp8._tensor.entry import Entry
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, of_codes
from torchfp8._tensor.form import Form, ceil_div, padded
from torchfp8._tensor.stored import store, stored_again
from torchfp8._tensor.views import shape_of_view
from torchfp8.distributed._collectives import groups_of, reduce_amax
from torchfp8.distributed._fsdp.records import Record
from torchfp8.distributed._fsdp.weights import Unsharded, in_use_here, unsharded
from torchfp8.distributed._parallel_state import ParallelState
from torchfp8.distributed._tp.plan import spread

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten


@dataclass(unsafe_hash=True)
class Sharding:
    """What a rank's shard shares with its views and copies."""

    #: That of a shard that is full. FSDP2 pads a short one to it.
    shape: tuple[int, ...]
    #: The element of the weight at which this rank's begin.
    start: int
    scales_were_compared: bool = field(default=False, compare=False)

    def own(self, whole: Tensor, count: int) -> Tensor:
        """Up to `count` of this rank's elements, flat."""
        return whole.reshape(-1)[self.start :][:count]

    def shard_of(self, whole: Float8Tensor, shape: Sequence[int]) -> StoredShard:
        codes = self.own(whole.form.shown(whole.rowwise_data), math.prod(shape)).view(shape)
        return _shard(codes.clone(), whole.rowwise_scale.clone(), whole.form, whole.dtype, self)


class StoredShard(Float8Tensor):
    """`rowwise_data` has this tensor's shape: this rank's codes, or for a view, the first of them.

    Values that a loader copies in wait in `writes`, flat, since their scales depend on other
    ranks' values. `load_state_dict` or the next gather stores them.
    """

    sharding: Sharding

    def _of(self, codes: Tensor, scale: Tensor, dtype: torch.dtype | None = None) -> StoredShard:
        return _shard(codes, scale, self.form, dtype or self.dtype, self.sharding)

    def with_parts(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> StoredShard:
        shard = self._of(change(self.rowwise_data), change(self.rowwise_scale), dtype)
        shard.writes.matrix = None if self.written is None else change(self.written)
        return shard

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # FSDP2 pads a short shard by copying it into the first rows of new zeros.
        if func is aten.new_zeros.default and tuple(args[1]) == self.sharding.shape:
            return self._of(self.rowwise_data.new_zeros(args[1]), self.rowwise_scale.clone())
        are_first_rows = (
            func is aten.slice.Tensor and args[1:3] == (0, 0) and args[4:] in ((), (1,))
        )
        if are_first_rows or shape_of_view(func, *args) is not None:
            view = self._of(func(self.rowwise_data, *args[1:]), self.rowwise_scale)
            view.writes = self.writes
            return view
        if func is aten.empty_like.default and kwargs.get("dtype") in (None, self.dtype):
            return self.with_parts(lambda x: torch.zeros_like(x, device=kwargs.get("device")))
        if func is not aten.copy_.default:
            return None if func.is_view else super()._on_parts(func, args, kwargs)
        target, source = args[:2]
        if target is self and not isinstance(source, Float8Tensor):
            self.load(source)
            return self
        is_alike = type(source) is type(target) and source.sharding == target.sharding
        return super()._on_parts(func, args, kwargs) if is_alike else None

    def with_codes(self, codes: Tensor) -> Float8Tensor:
        """The weight, given all of its codes."""
        data, scale = padded(self.form.matrix_of(codes)), self.rowwise_scale.to(codes.device)
        return of_codes(data, scale, self.form, self.dtype, Kind.STORED)

    def _stored_values(self, dtype: torch.dtype) -> Tensor:
        """Flat, and without the padding of a short shard. Zeros stand in for other ranks' codes."""
        codes = self.rowwise_data.new_zeros(math.prod(self.form.shape))
        own = self.sharding.own(codes, self.numel())
        own.copy_(self.rowwise_data.view(-1)[: len(own)])
        return self.sharding.own(self.with_codes(codes).in_high_precision(dtype), self.numel())

    def in_high_precision(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        own = self._stored_values(dtype) if self.written is None else self.written[: self.numel()]
        return functional.pad(own.to(dtype), (0, self.numel() - len(own))).view(self.shape)

    def is_changed_by(self, values: Tensor | None, mesh: DeviceMesh) -> bool:
        """Whether any rank has values other than those of its bytes. It is a collective.

        A checkpoint's own scales need not be those that its values would get.
        """
        differs = values is not None and (
            self.is_meta
            or not self.rowwise_scale.any()
            or not self._stored_values(self.dtype).equal(values.to(self.device).flatten())
        )
        vote = torch.tensor([float(differs)], device=mesh.device_type)
        return bool(reduce_amax(vote, groups_of(mesh)))

    def entry_for(self, parameter: Tensor) -> Tensor:
        return _like(parameter, Entry.of(self.in_high_precision, self.load))

    def load(self, values: Tensor) -> None:
        left = max(math.prod(self.form.shape) - self.sharding.start, 0)
        if self.numel() != min(math.prod(self.sharding.shape), left):
            _refuse_write()
        if not self.is_meta:
            own = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            self.writes.matrix = own.copy_(values).view(-1)

    def gathered(self, mesh: DeviceMesh, placements: Sequence[Placement]) -> Float8Tensor:
        """The whole weight, with what any rank has loaded. It is a collective."""
        shape = self.form.shown_shape
        if self.is_changed_by(self.written, mesh):
            values = spread(self.in_high_precision(), mesh, placements, shape)
            return store(values.full_tensor(), self.form)
        return self.with_codes(spread(self.rowwise_data, mesh, placements, shape).full_tensor())

    def _store_loaded(self, mesh: DeviceMesh) -> None:
        """A collective. A rank with no rows has seen no write, and would not join it."""
        if self.sharding.shape[0] * (mesh.size() - 1) >= self.form.shown_shape[0]:
            _refuse_write()
        own = self.sharding.shard_of(self.gathered(mesh, [Shard(0)]), self.shape)
        self.copy_bytes(own.rowwise_data, own.rowwise_scale, None)

    def holding(self, parameter: Tensor, values: Tensor) -> Tensor:
        """A collective, since a scale depends on the rows of other ranks."""
        assert isinstance(parameter, DTensor)
        if not isinstance(values, DTensor):
            return values  # torch explains that it needs a DTensor.
        is_comparable = not values.is_meta and values.placements == parameter.placements
        if is_comparable and not self.is_changed_by(values.to_local(), parameter.device_mesh):
            return _like(parameter, self._of(self.rowwise_data, self.rowwise_scale))
        moved: Any = values if values.is_meta else values.to(parameter.device_mesh.device_type)
        whole = store(moved.full_tensor(), self.form)
        return _like(parameter, self.sharding.shard_of(whole, self.shape))

    def write(self, values: Tensor) -> None:
        if not self.is_meta:
            _refuse_write()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.in_high_precision().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.part_names), (self.form, self.dtype, self.sharding)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> StoredShard:
        return _shard(parts["rowwise_data"], parts["rowwise_scale"], *context)

    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, size: torch.Size, stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        if self.is_written:
            self._store_loaded(mesh)
        if not self.sharding.scales_were_compared:
            self._compare_scales(mesh)
        codes = self.rowwise_data
        if (missing := self.sharding.shape[0] - len(codes)) > 0:
            codes = torch.cat([codes, codes.new_zeros(missing, *codes.shape[1:])])
        return (codes,), self.rowwise_scale

    def _compare_scales(self, mesh: DeviceMesh) -> None:
        own = self.rowwise_scale.view(torch.uint8)
        extremes = torch.stack([own, ~own])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, mesh.get_group())
        if not torch.equal(extremes[0], ~extremes[1]):
            raise RuntimeError(
                "the ranks stored different weights in FP8, so one rank's scales do not fit "
                "another's shard. Build the model alike on every rank, or load a state dictionary "
                "after fully_shard."
            )
        self.sharding.scales_were_compared = True

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], scale: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> Unsharded:
        codes = outputs[0].data[: self.form.shown_shape[0]]
        parts = {
            "rowwise_data": padded(self.form.matrix_of(codes)),
            "rowwise_scale": in_use_here(scale),
        }
        return unsharded(parts, self.form, dtype, Kind.GATHERED_STORED, outputs[0], out)


def gathered(parameter: DTensor) -> Float8Tensor:
    """The whole weight, apart from FSDP2's own. It is a collective."""
    local = parameter._local_tensor
    assert isinstance(local, StoredShard)
    return local.gathered(parameter.device_mesh, parameter.placements)


def adopt_if_stored(state: ParallelState, record: Record) -> None:
    """FSDP2 has cut its shard from a stored weight's values. The bytes take their place."""
    whole, state.replaced = state.replaced, None
    if whole is None:
        return
    placement, parameter = record.param.fsdp_placement, record.param.sharded_param
    assert isinstance(parameter, DTensor)
    if placement.dim != 0:
        raise ValueError(
            f"a weight that is stored in FP8 cannot be sharded along dimension {placement.dim}. "
            "Have shard_placement_fn return None for it."
        )
    mesh, dim = parameter.device_mesh, record.param.mesh_info.shard_mesh_dim
    rank, ranks = (0, 1) if dim is None else (mesh.get_local_rank(dim), mesh.size(dim))
    local, full = parameter._local_tensor, (ceil_div(len(whole), ranks), *whole.shape[1:])
    sharding = Sharding(full, start=rank * math.prod(full))
    shard = sharding.shard_of(stored_again(whole), local.shape).to(local.device)
    parameter.requires_grad_(False)  # Moving it to the mesh's device, FSDP2 asked for a gradient.
    parameter._local_tensor = shard
    record.param._sharded_param_data = shard.view(-1)
    record.forget_gathers()


def _shard(
    codes: Tensor, scale: Tensor, form: Form, dtype: torch.dtype, sharding: Sharding
) -> StoredShard:
    parts = {"rowwise_data": codes, "rowwise_scale": scale}
    shard = StoredShard.of(parts, form, dtype, Kind.STORED, codes.shape)
    shard.sharding = sharding
    return shard


def _like(parameter: Tensor, local: Tensor) -> DTensor:
    assert isinstance(parameter, DTensor)
    return DTensor(local, parameter._spec, requires_grad=False)


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "a weight that is stored in FP8 and sharded by FSDP2 can be changed only by "
        "load_state_dict. torchfp8.hf.export merges an adapter into what it writes."
    )
