"""A stored weight under FSDP2, which shards and gathers its bytes.

Every rank keeps all of the scales. So any number of rows can be divided over any number of ranks,
and a gather is of the bytes alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

from torchfp8._tensor.entry import Entry
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, of_codes
from torchfp8._tensor.form import Form, ceil_div, padded
from torchfp8._tensor.stored import store, stored_again
from torchfp8._tensor.views import shape_of_view
from torchfp8.distributed._collectives import gather_rows, groups_of, reduce_amax
from torchfp8.distributed._fsdp.records import Record
from torchfp8.distributed._fsdp.weights import Unsharded, in_use_here, unsharded
from torchfp8.distributed._parallel_state import ParallelState

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten


@dataclass(unsafe_hash=True)
class Sharding:
    """What a rank's shard shares with its views and copies."""

    #: The length, along the first dimension, of a shard that is full.
    chunk: int
    scales_were_compared: bool = field(default=False, compare=False)


class StoredShard(Float8Tensor):
    """`rowwise_data` has this tensor's shape: the weight's codes from element `start` on.

    Values that a loader copies in wait in `writes`, flat, since their scales depend on other
    ranks' values. `load_state_dict` or the next gather stores them.
    """

    sharding: Sharding
    start: int

    @staticmethod
    def of_whole(
        whole: Float8Tensor, sharding: Sharding, start: int, shape: Sequence[int]
    ) -> StoredShard:
        codes = whole.form.shown(whole.rowwise_data).reshape(-1)[start : start + math.prod(shape)]
        parts = codes.view(shape).clone(), whole.rowwise_scale.clone()
        return _shard(*parts, whole.form, whole.dtype, sharding, start)

    def _view(self, codes: Tensor, start: int) -> StoredShard:
        view = _shard(codes, self.rowwise_scale, self.form, self.dtype, self.sharding, start)
        view.writes = self.writes
        return view

    def with_parts(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> StoredShard:
        codes, scale = change(self.rowwise_data), change(self.rowwise_scale)
        shard = _shard(codes, scale, self.form, dtype or self.dtype, self.sharding, self.start)
        shard.writes.matrix = None if self.written is None else change(self.written)
        return shard

    def _view_by(self, func: OpOverload, args: tuple[Any, ...]) -> StoredShard | None:
        codes, start = self.rowwise_data, self.start
        if (shape := shape_of_view(func, *args)) is not None:
            return self._view(codes.view(shape), start)
        if func is aten.slice.Tensor and args[1:2] == (0,) and args[4:] in ((), (1,)):
            part = func(codes, *args[1:])
            start += part.storage_offset() - codes.storage_offset()
            return self._view(part, start)
        return None

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or func is aten._unsafe_view.default:
            return self._view_by(func, args)
        if func is aten.empty_like.default and kwargs.get("dtype") in (None, self.dtype):
            return self.with_parts(lambda x: torch.zeros_like(x, device=kwargs.get("device")))
        # This is how FSDP2 pads a short shard.
        if func is aten.new_zeros.default and tuple(args[1]) == self._padded_shape():
            parts = self.rowwise_data.new_zeros(args[1]), self.rowwise_scale.clone()
            return _shard(*parts, self.form, self.dtype, self.sharding, self.start)
        if func is not aten.copy_.default:
            return super()._on_parts(func, args, kwargs)
        target, source = args[:2]
        if target is self and not isinstance(source, Float8Tensor):
            self.load(source)
            return self
        is_alike = type(source) is type(target) and source.start == target.start
        return super()._on_parts(func, args, kwargs) if is_alike else None

    def _padded_shape(self) -> tuple[int, ...]:
        return self.sharding.chunk, *self.form.shown_shape[1:]

    def _whole(self) -> Float8Tensor:
        """The weight, with zeros in place of the other ranks' codes."""
        codes = self.rowwise_data.new_zeros(math.prod(self.form.shape))
        own = codes[self.start : self.start + self.numel()]
        own.copy_(self.rowwise_data.view(-1)[: len(own)])
        return self.with_codes(codes)

    def with_codes(self, codes: Tensor) -> Float8Tensor:
        """The weight, given all of its codes."""
        data = padded(self.form.matrix_of(codes))
        return of_codes(data, self.rowwise_scale, self.form, self.dtype, Kind.STORED)

    def _full_size(self) -> int:
        return math.prod(self._padded_shape())

    def _stored_values(self, dtype: torch.dtype) -> Tensor:
        """Flat, and without the padding of a short shard."""
        return self._whole().in_high_precision(dtype).view(-1)[self.start :][: self.numel()]

    def in_high_precision(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.written is None:
            own = self._stored_values(dtype)
        else:
            own = self.written[self.start % self._full_size() :][: self.numel()].to(dtype)
        return torch.cat([own, own.new_zeros(self.numel() - len(own))]).view(self.shape)

    def is_unchanged_by(self, values: Tensor, mesh: DeviceMesh) -> bool:
        """Whether every rank's are those of its bytes. It is a collective.

        A checkpoint's own scales need not be those that its values would get.
        """
        is_own = not (self.is_meta or values.is_meta) and bool(self.rowwise_scale.any())
        is_own = is_own and self._stored_values(self.dtype).equal(values.to(self.device).flatten())
        differs = torch.tensor([float(not is_own)], device=mesh.device_type)
        return not reduce_amax(differs, groups_of(mesh, range(mesh.ndim))).item()

    def entry_for(self, parameter: Tensor) -> Tensor:
        return _like(parameter, Entry.of(self.in_high_precision, self.load))

    def load(self, values: Tensor) -> None:
        full, left = self._full_size(), max(math.prod(self.form.shape) - self.start, 0)
        if self.start % full or self.numel() != min(full, left):
            _refuse_write()
        if not self.is_meta:
            own = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            self.writes.matrix = own.copy_(values).view(-1)

    def _store_loaded(self, mesh: DeviceMesh) -> None:
        """A collective, if values are waiting."""
        if (own := self.written) is None:
            return
        full, count = self._full_size(), math.prod(self.form.shape)
        if full * (mesh.size() - 1) >= count:  # A rank with no rows has seen no write.
            _refuse_write()
        if self.is_unchanged_by(own, mesh):
            self.writes.matrix = None
            return
        own = functional.pad(own.to(mesh.device_type, self.dtype), (0, full - len(own)))
        values = gather_rows(own.view(torch.uint8), mesh.size(), mesh.get_group().group_name)
        whole = store(values.view(self.dtype).view(-1)[:count], self.form)
        own = StoredShard.of_whole(whole, self.sharding, self.start, self.shape)
        self.copy_bytes(own.rowwise_data, own.rowwise_scale, None)

    def holding(self, parameter: Tensor, values: Tensor) -> Tensor:
        """A collective, since a scale depends on the rows of other ranks."""
        assert isinstance(parameter, DTensor)
        if not isinstance(values, DTensor):
            return values  # torch explains that it needs a DTensor.
        is_comparable = not values.is_meta and values.placements == parameter.placements
        if is_comparable and self.is_unchanged_by(values.to_local(), parameter.device_mesh):
            parts = self.rowwise_data, self.rowwise_scale, self.form, self.dtype
            return _like(parameter, _shard(*parts, self.sharding, self.start))
        moved: Any = values if values.is_meta else values.to(parameter.device_mesh.device_type)
        whole = store(moved.full_tensor(), self.form)
        return _like(parameter, StoredShard.of_whole(whole, self.sharding, self.start, self.shape))

    def write(self, values: Tensor) -> None:
        if not self.is_meta:
            _refuse_write()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.in_high_precision().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.part_names), (self.form, self.dtype, self.sharding, self.start)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> StoredShard:
        return _shard(parts["rowwise_data"], parts["rowwise_scale"], *context)

    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, size: torch.Size, stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        self._store_loaded(mesh)
        if not self.sharding.scales_were_compared:
            self._compare_scales(mesh)
        codes = self.rowwise_data
        if (missing := self.sharding.chunk - len(codes)) > 0:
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
    local, mesh = parameter._local_tensor, parameter.device_mesh
    assert isinstance(local, StoredShard)
    if local.written is not None and not local.is_unchanged_by(local.written, mesh):
        values = cast(DTensor, parameter.to(mesh.device_type)).full_tensor()
        return store(values, local.form)
    shard = local.with_parts(lambda x: x.to(mesh.device_type))
    codes = DTensor.from_local(
        shard.rowwise_data,
        mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return shard.with_codes(codes.full_tensor())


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
    local, chunk = parameter._local_tensor, ceil_div(len(whole), ranks)
    start = rank * chunk * math.prod(whole.shape[1:])
    whole = stored_again(whole)
    shard = StoredShard.of_whole(whole, Sharding(chunk), start, local.shape).to(local.device)
    parameter.requires_grad_(False)  # Moving it to the mesh's device, FSDP2 asked for a gradient.
    parameter._local_tensor = shard
    record.param._sharded_param_data = shard.view(-1)
    record.forget_gathers()


def _shard(
    codes: Tensor, scale: Tensor, form: Form, dtype: torch.dtype, sharding: Sharding, start: int
) -> StoredShard:
    parts = {"rowwise_data": codes, "rowwise_scale": scale}
    shard = StoredShard.of(parts, form, dtype, Kind.STORED, codes.shape)
    shard.sharding, shard.start = sharding, start
    return shard


def _like(parameter: Tensor, local: Tensor) -> DTensor:
    assert isinstance(parameter, DTensor)
    return DTensor(local, parameter._spec, requires_grad=False)


def _refuse_write() -> NoReturn:
    raise RuntimeError(
        "a weight that is stored in FP8 and sharded by FSDP2 can be changed only by "
        "load_state_dict. torchfp8.hf.export merges an adapter into what it writes."
    )
