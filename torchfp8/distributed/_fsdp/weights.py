"""A weight's shard in high precision, and the hooks by which FSDP2 gathers it as FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import Form
from torchfp8._torch_compat import backward_pass_id, is_compiler_running, written_by
from torchfp8.distributed._fsdp.shard import WeightShard
from torchfp8.distributed._parallel_state import state_of_layer

aten = torch.ops.aten
Unsharded = tuple[Tensor, tuple[Tensor, ...]] | None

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
        return (shard.encode(self.master.to(dtype), amaxes),), amaxes

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor, ...],
        amaxes: Tensor,
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> Unsharded:
        shard = _shard_of(self.layer_id)
        parts = shard.decode(outputs[0].data, in_use_here(amaxes))
        return unsharded(parts, shard.form, dtype, Kind.GATHERED_WEIGHT, outputs[0], out)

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
            for member in shard.stack():
                member.measurement = None

    def untyped_storage(self) -> torch.UntypedStorage:
        # FSDP2 compares storages to learn whether the shard is still its padded one.
        # Dynamo cannot make a fake of a wrapper that has its inner tensor's storage.
        is_real = type(self.master) is Tensor and not is_compiler_running()
        return Tensor.untyped_storage(self.master if is_real else self)

    def data_ptr(self) -> int:
        """A Triton kernel is launched with this, so it is all that shows of FlashOptim's step.

        Ranks must agree on when to measure again. So it counts as a write only where all of them
        step: the weight has a gradient, and no rank's shard is empty.
        """
        state = state_of_layer(self.layer_id)
        shard = None if state is None else state.shard
        if shard is not None and shard.sees_every_write and shard.parameter.grad is not None:
            self._forget_amaxes()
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

    @classmethod
    def __metadata_guard__(cls, traced_layer_id: int, layer_id: int) -> bool:
        """Else torchao's optimizers would compile their step again for each layer.

        A compiled write needs no layer: it raises the version in `WeightShard.stamp`.
        """
        return True

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], layer_id: int, size: Any, stride: Any
    ) -> ShardedWeight:
        return ShardedWeight(parts["master"], layer_id)


def in_use_here(x: Tensor) -> Tensor:
    """For a tensor that may have been allocated on FSDP2's own stream."""
    if x.is_cuda:
        x.record_stream(torch.cuda.current_stream())
    return x


def unsharded(
    parts: dict[str, Tensor], form: Form, dtype: torch.dtype, kind: Kind, received: Tensor, out: Any
) -> Unsharded:
    """FSDP2 frees `received` and the tensors returned here, and allocates them anew for `out`."""
    # Data that needs no padding or turning stays where it arrived.
    storage = received.untyped_storage()
    copied = {name: x for name, x in parts.items() if x.untyped_storage() is not storage}
    if len(copied) == len(parts):
        storage.resize_(0)
    if out is None:
        copied = {name: x.clone() for name, x in copied.items()}
        return Float8Tensor.of(parts | copied, form, dtype, kind), tuple(copied.values())
    for name, part in copied.items():
        # Through `.data`, since a compiled backward has saved it and checks its version.
        getattr(getattr(out, "_local_tensor", out), name).data.copy_(part)
    return None


def _shard_of(layer_id: int) -> WeightShard:
    state = state_of_layer(layer_id)
    if state is None or state.shard is None:
        raise RuntimeError(
            "this weight was sharded for an FP8 layer that no longer exists. Call "
            "convert_from_float8 on the sharded model before replacing its layers."
        )
    return state.shard
