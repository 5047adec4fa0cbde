"""A weight's two forms under FSDP2: the high-precision shard, and the gathered FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._tensor.operand import OperandTensor, parts_of
from torchfp8._torch_compat import backward_pass_id, written_by
from torchfp8.distributed._fsdp.shard import WeightShard
from torchfp8.distributed._parallel_state import state_of_layer

aten = torch.ops.aten

# How FSDP2 and `Module.to` make the shard's successor.
_SUCCESSORS = (
    aten._to_copy.default,
    aten._pin_memory.default,
    aten.empty_like.default,
    aten.new_zeros.default,
)


class ShardedWeight(Tensor):
    """The local tensor of a sharded parameter. It owns FSDP2's hooks, and notices writes."""

    master: Tensor
    layer_id: int

    @staticmethod
    def __new__(cls: type[ShardedWeight], master: Tensor, layer_id: int) -> ShardedWeight:
        tensor = Tensor._make_wrapper_subclass(
            cls,
            master.shape,
            master.stride(),
            master.storage_offset(),
            dtype=master.dtype,
            device=master.device,
        )
        tensor.master, tensor.layer_id = master, layer_id
        return tensor

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        shard, dtype = _shard_of(self.layer_id), policy.param_dtype or self.dtype
        amaxes = shard.amaxes(dtype, self.device, in_backward=backward_pass_id() is not None)
        return tuple(shard.encode(self.master.to(dtype), amaxes)), amaxes

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor, ...],
        amaxes: Tensor,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """FSDP2 frees the outputs and the tensors returned here, and allocates them anew."""
        if amaxes.is_cuda:  # It was allocated on FSDP2's own stream.
            amaxes.record_stream(torch.cuda.current_stream())
        shard = _shard_of(self.layer_id)
        parts = parts_of(shard.layout.decode([x.data for x in outputs], amaxes))
        # Data that needs no padding or joining stays where it arrived.
        gathered = {x.untyped_storage() for x in outputs}
        in_place = {name for name, x in parts.items() if x.untyped_storage() in gathered}
        for storage in gathered - {parts[name].untyped_storage() for name in in_place}:
            storage.resize_(0)
        copied = {name: x for name, x in parts.items() if name not in in_place}
        if out is not None:
            weight = getattr(out, "_local_tensor", out)
            for name, part in copied.items():
                # Through `.data`, since a compiled backward has saved it and checks its version.
                getattr(weight, name).data.copy_(part)
            return None
        copied = {name: x.clone() for name, x in copied.items()}
        parts |= {**copied, "layer_id": shard.state.layer_id_tensor}
        shape = (shard.layout.division.length, shard.layout.division.width)
        return GatheredWeight(parts, shard.layout.spec, shape, dtype), tuple(copied.values())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Fused optimizers bump no version counter, and c10d's schemas declare no writes.
        is_c10d = func.namespace == "c10d"
        for target in tree_leaves(args) if is_c10d else written_by(func, args, kwargs):
            if isinstance(target, cls):
                target._forget_amaxes()
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x.master, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not args or not isinstance(args[0], cls):
            return result
        if func._schema.is_mutable and result is args[0].master:
            return args[0]
        if func.is_view or func in _SUCCESSORS:
            return tree_map_only(Tensor, lambda x: cls(x, args[0].layer_id), result)
        return result

    def _forget_amaxes(self) -> None:
        state = state_of_layer(self.layer_id)
        shard = None if state is None else state.shard
        if shard is not None and self.master.untyped_storage() is shard.master.untyped_storage():
            shard.measurement = None

    def untyped_storage(self) -> torch.UntypedStorage:
        # FSDP2 compares storages to learn whether the shard is still its padded one.
        return Tensor.untyped_storage(self.master if type(self.master) is Tensor else self)

    def data_ptr(self) -> int:
        return self.master.data_ptr()

    def tolist(self) -> Any:
        return self.master.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.master.numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.master.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.master.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.master!r})"

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return ["master"], self.layer_id

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], layer_id: int, size: Any, stride: Any
    ) -> ShardedWeight:
        return ShardedWeight(parts["master"], layer_id)


class GatheredWeight(OperandTensor):
    """The unsharded weight. FSDP2 frees and refills its parts in place.

    Its values in high precision come from the shards, in a collective of their own.
    """

    rowwise_data: Tensor
    layer_id: Tensor  # On the CPU.

    def in_high_precision(self) -> Tensor:
        return _gathered_values(self.rowwise_data, self.layer_id, self.dtype, self.shape)


def _shard_of(layer_id: int) -> WeightShard:
    state = state_of_layer(layer_id)
    if state is None or state.shard is None:
        raise RuntimeError(
            "this weight was sharded for an FP8 layer that no longer exists. Call "
            "convert_from_float8 on the sharded model before replacing its layers."
        )
    return state.shard


@torch.library.custom_op(
    "torchfp8::_gathered_values", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _gathered_values(
    beside: Tensor, layer_id: Tensor, dtype: torch.dtype, shape: list[int]
) -> Tensor:
    return _shard_of(int(layer_id)).gather_values(dtype, beside.device)


@_gathered_values.register_fake
def _(beside: Tensor, layer_id: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    return beside.new_empty(shape, dtype=dtype)
