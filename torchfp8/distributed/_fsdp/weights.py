"""A weight's two forms under FSDP2: the high-precision shard, and the gathered FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._native import ops
from torchfp8.distributed import _casts
from torchfp8.distributed._casts import Fp8
from torchfp8.distributed._fsdp.shard import WeightLayout, WeightShard
from torchfp8.distributed._gathered import Gathered, written_by
from torchfp8.distributed._parallel_state import sharing_of

aten = torch.ops.aten
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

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
    number: int  # Of the layer's Sharing.

    @staticmethod
    def __new__(cls: type[ShardedWeight], master: Tensor, number: int) -> ShardedWeight:
        tensor = Tensor._make_wrapper_subclass(
            cls,
            master.shape,
            master.stride(),
            master.storage_offset(),
            dtype=master.dtype,
            device=master.device,
        )
        tensor.master, tensor.number = master, number
        return tensor

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor], tuple[Tensor, bool]]:
        shard, dtype = _shard_of(self.number), policy.param_dtype or self.dtype
        in_backward = torch._C._current_graph_task_id() != -1
        transposed = in_backward and shard.layout.alternates
        amaxes = shard.amaxes(dtype, self.device, in_backward)
        return (shard.encode(self.master.to(dtype), amaxes, transposed),), (amaxes, transposed)

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor],
        metadata: tuple[Tensor, bool],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor]] | None:
        amaxes, transposed = metadata
        if amaxes.is_cuda:  # It was allocated on FSDP2's own stream.
            amaxes.record_stream(torch.cuda.current_stream())
        if out is not None:
            # Through `.data`, since a compiled backward has saved these and checks their versions.
            weight: Any = getattr(out, "_local_tensor", out)
            weight.amaxes.data.copy_(amaxes)
            weight.ticket.data[1] = transposed
            return None
        layout = _shard_of(self.number).layout
        ticket = torch.tensor([self.number, transposed], device="cpu")
        parts = {"payloads": outputs[0].data, "amaxes": amaxes.clone(), "ticket": ticket}
        shape = (layout.division.length, layout.division.width)
        return GatheredWeight(parts, layout, shape, dtype), (parts["amaxes"],)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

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
            return tree_map_only(Tensor, lambda x: cls(x, args[0].number), result)
        return result

    def _forget_amaxes(self) -> None:
        sharing = sharing_of(self.number)
        shard = None if sharing is None else sharing.shard
        if shard is not None and _is_alias_of(self.master, shard.master):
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
        return ["master"], self.number

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], number: int, size: Any, stride: Any
    ) -> ShardedWeight:
        return ShardedWeight(parts["master"], number)


class GatheredWeight(Gathered):
    """The unsharded weight. FSDP2 frees and refills its parts in place.

    A gather brings the orientation that its pass needs. Whatever else is asked for, the other
    orientation or high precision, comes from the shards in a collective of its own.
    """

    layout_of_parts: WeightLayout
    payloads: Tensor
    amaxes: Tensor
    ticket: Tensor  # On the CPU: the layer's number, and whether `payloads` is transposed.

    def operand(self, transposed: bool, after: Tensor | None = None) -> Fp8:
        """`after` keeps a compiler from moving the work into the forward pass."""
        layout = self.layout_of_parts
        if type(self.payloads) is Tensor:
            return _operand(self.payloads, self.amaxes, self.ticket, self.dtype, transposed)
        if not transposed and not layout.alternates:
            return layout.decode(self.payloads, self.amaxes, transposed)
        text = layout.wires[transposed].scaling.text
        parts = (self.payloads, self.amaxes, self.ticket)
        data, scale = _opaque_operand(*parts, self.dtype, transposed, text, self.shape, after)
        return Fp8(data, scale, text)

    def values_in_high_precision(self) -> Tensor:
        return _opaque_values(self.payloads, self.ticket, self.dtype, self.shape)


def _shard_of(number: int) -> WeightShard:
    sharing = sharing_of(number)
    if sharing is None or sharing.shard is None:
        raise RuntimeError(
            "this weight was sharded for an FP8 layer that no longer exists. Call "
            "convert_from_float8 on the sharded model before replacing its layers."
        )
    return sharing.shard


def _operand(
    payloads: Tensor, amaxes: Tensor, ticket: Tensor, dtype: torch.dtype, transposed: bool
) -> Fp8:
    number, holds_transposed = ticket.tolist()
    shard = _shard_of(number)
    layout = shard.layout
    if transposed and not layout.alternates:
        rows = layout.decode(payloads, amaxes, transposed=False)
        return _casts.transpose(rows, layout.rows, layout.division.length, layout.division.width)
    if transposed != holds_transposed:
        payloads = shard.gather_orientation(amaxes, dtype, transposed)
    return layout.decode(payloads, amaxes, transposed)


# What a gather holds is known only at run time, so compiled graphs call these.
@torch.library.custom_op(
    "torchfp8::_gathered_operand",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
    schema="(Tensor payloads, Tensor amaxes, Tensor ticket, ScalarType dtype, bool transposed, "
    "str scaling, SymInt[] shape, Tensor? after) -> (Tensor, Tensor)",
)
def _opaque_operand(
    payloads: Tensor, amaxes: Tensor, ticket: Tensor, dtype: torch.dtype, transposed: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    data, scale, _text = _operand(payloads, amaxes, ticket, dtype, transposed)
    return data.clone() if _is_alias_of(data, payloads) else data, scale.clone()


@_opaque_operand.register_fake
def _(payloads: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, dtype, transposed, scaling, shape, _ = arguments
    weight = payloads.new_empty(shape[::-1] if transposed else shape, dtype=dtype)
    data, scale, *_ = ops.quantize(weight, scaling)
    return payloads.new_empty(data.shape), scale


@torch.library.custom_op(
    "torchfp8::_gathered_values", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _opaque_values(
    payloads: Tensor, ticket: Tensor, dtype: torch.dtype, shape: list[int]
) -> Tensor:
    return _shard_of(ticket.tolist()[0]).gather_values(dtype, payloads.device)


@_opaque_values.register_fake
def _(payloads: Tensor, ticket: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    return payloads.new_empty(shape, dtype=dtype)
