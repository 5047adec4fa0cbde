"""A frozen weight that exists only as FP8, laid out as the GEMM takes it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, SupportsIndex, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchfp8._native import ops
from torchfp8._scaling import Scaling, parse_scaling
from torchfp8._tensor import rounding
from torchfp8._tensor.entry import Entry
from torchfp8._tensor.layout import pack_data, pack_scale, unpack_scale
from torchfp8._tensor.operand import Operand, OperandTensor, shape_of_view
from torchfp8._tensor.parts import matrix_shape
from torchfp8._tensor.read_only import DequantizedView, map_tensors
from torchfp8._torch_compat import tensor_without_memory, written_by

if TYPE_CHECKING:
    import numpy as np
    from torch._ops import OpOverload

aten = torch.ops.aten

WAY_OUT = "Call torchfp8.convert_from_float8(model) first, which dequantizes it."
_NO_MEMORY = "a weight that is stored in FP8 has no memory to share. Call .clone() first."
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Values that differ from the stored ones by this share of their own norm are another weight.
_UNRELATED = 0.9
# A difference of more than this share of the norm is never taken for rounding, even in bf16.
_MOST_ROUNDING = 2**-9


class Form(NamedTuple):
    scaling: Scaling
    #: [..., out_features, in_features]. The leading dimensions count as more rows.
    shape: tuple[int, ...]
    #: Whether the tensor shows the last two dimensions exchanged.
    transposed: bool = False

    @property
    def shown_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    def matrix_of(self, shown: Tensor) -> Tensor:
        whole = shown.reshape(self.shown_shape)
        return (whole.mT if self.transposed else whole).reshape(matrix_shape(self.shape))

    def shown(self, padded: Tensor) -> Tensor:
        rows, columns = matrix_shape(self.shape)
        whole = padded[:rows, :columns].reshape(self.shape)
        return whole.mT if self.transposed else whole


@dataclass
class Writes:
    """What a stored weight shares with its views."""

    #: The values that writes have left, as an unpadded matrix. None while the bytes are current.
    matrix: Tensor | None = None


class StoredWeight(OperandTensor):
    """Layers multiply its bytes. Other operators get its values, in its nominal dtype.

    A move, a change of dtype, a transpose and a reshape stay stored, and the last two share the
    bytes. A view of a part of it is read-only. A write to all of it leaves the bytes alone: the
    result is kept beside them, and layers multiply that, until it is undone or stored again.
    """

    rowwise_data: Tensor  # uint8, since plain pickle cannot load an FP8 dtype.
    rowwise_scale: Tensor
    form: Form
    writes: Writes
    part_names = ("rowwise_data", "rowwise_scale")

    @staticmethod
    def __new__(cls: type[StoredWeight], data: Tensor, requires_grad: bool = False) -> Any:
        """Accelerate makes a parameter anew by calling its class, as if that were nn.Parameter."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of_parts(
        cls,
        data: Tensor,
        scale: Tensor,
        form: Form,
        dtype: torch.dtype,
        shape: Sequence[int] | None = None,
        writes: Writes | None = None,
    ) -> StoredWeight:
        shape = form.shown_shape if shape is None else shape
        tensor = tensor_without_memory(cls, shape, None, dtype, data.device, _NO_MEMORY)
        vars(tensor).update(
            rowwise_data=data, rowwise_scale=scale, form=form, writes=writes or Writes()
        )
        return tensor

    @staticmethod
    def of_values(values: Tensor, form: Form) -> StoredWeight:
        values = values.dequantize() if isinstance(values, StoredWeight) else values.detach()
        values = values.float() if values.dtype == torch.float64 else values
        parts = rounding.rounded(form.matrix_of(values), form.scaling)
        return StoredWeight.of_parts(*parts, form, values.dtype)

    @staticmethod
    def of_grid(codes: Tensor, grid: Tensor, scaling: Scaling, dtype: torch.dtype) -> StoredWeight:
        """From an unpadded matrix and a scale for each tile. The copies are aligned for a GEMM."""
        data, scale = pack_data(codes).clone(), pack_scale(grid, scaling).clone()
        return StoredWeight.of_parts(data, scale, Form(scaling, tuple(codes.shape)), dtype)

    @property
    def written(self) -> Tensor | None:
        return self.writes.matrix

    @property
    def is_written(self) -> bool:
        return self.writes.matrix is not None

    def stored_again(self) -> StoredWeight:
        """With what was written rounded into new bytes."""
        if self.written is None:
            return self
        parts = rounding.rounded_again(self.written, self.form.scaling, self.rowwise_scale)
        return StoredWeight.of_parts(*parts, self.form, self.dtype, self.shape)

    def grid(self) -> Tensor:
        return unpack_scale(self.rowwise_scale, self.form.scaling, *matrix_shape(self.form.shape))

    def operand(self) -> Operand:
        if self.requires_grad and torch.is_grad_enabled():
            refuse_gradient()
        data, scale, text = self.rowwise_data, self.rowwise_scale, self.form.scaling.text
        if self.shape != self.form.shown_shape or self.is_written:
            return Operand()
        if self.form.transposed:
            return Operand(colwise_data=data, colwise_scale=scale, scaling=text)
        return Operand(data, scale, scaling=text)

    def in_high_precision(self) -> Tensor:
        if self.written is None:
            matrix = self._matrix_in(self.rowwise_data, self.rowwise_scale)
        else:
            matrix = self.written.to(self.dtype, copy=True)
        return self.form.shown(matrix).reshape(self.shape).contiguous()

    def _matrix_in(self, data: Tensor, scale: Tensor) -> Tensor:
        rows, columns = matrix_shape(self.form.shape)
        return ops._dequantize(data, scale, self.form.scaling.text, self.dtype)[:rows, :columns]

    def entry_for(self, parameter: Tensor) -> Tensor:
        """What `state_dict` holds. `parameter` is this tensor, or a DTensor around it.

        It is on the CPU: PEFT takes the whole dictionary to save an adapter, and a GPU that holds
        the model as FP8 may have no room for it.
        """
        device = "meta" if self.is_meta else "cpu"
        return Entry.of(lambda: self.in_high_precision().to(device), self._alias().load)

    def _alias(self) -> StoredWeight:
        """It shares the bytes, and is no parameter, which conversion may swap."""
        return cast(StoredWeight, self.detach())

    def load(self, values: Tensor) -> None:
        self.copy_(self.holding(self, values))

    def holding(self, parameter: Tensor, values: Tensor) -> Tensor:
        """A tensor like `parameter`, which stores `values`."""
        if isinstance(values, StoredWeight) and values.form == self.form:
            return values
        if not self.is_meta and not values.is_meta:
            values = values.to(self.device)
            # A checkpoint's own scales need not be those that its values would get, and a write
            # may yet be undone.
            if torch.equal(values, self.in_high_precision()):
                return self._alias()
        return StoredWeight.of_values(values, self.form)

    def write(self, values: Tensor) -> None:
        """Takes `values` over."""
        if self.is_meta:
            return
        new, stored = (
            self.form.matrix_of(values),
            self._matrix_in(self.rowwise_data, self.rowwise_scale),
        )
        if torch.equal(new, stored) or _undoes(new, self.written, stored):
            self.writes.matrix = None
            return
        parts = rounding.to_nearest(new, self.form.scaling)
        is_related = _norm(new - stored) < _UNRELATED * _norm(new)
        if not is_related or torch.equal(new, self._matrix_in(*parts)):
            self.copy_bytes(StoredWeight.of_parts(*parts, self.form, self.dtype))
            return
        warnings.warn(
            "torchfp8: a weight that is stored in FP8 was changed, as by merging an adapter. It is "
            "kept and multiplied in high precision until the change is undone. To store it again, "
            "call torchfp8.convert_to_float8(model, store_frozen=True).",
            stacklevel=1,
        )
        self.writes.matrix = new.contiguous()

    def copy_bytes(self, source: StoredWeight) -> None:
        self.rowwise_data.copy_(source.rowwise_data)
        self.rowwise_scale.copy_(source.rowwise_scale)
        written = source.written
        self.writes.matrix = None if written is None else written.to(self.device, copy=True)

    def with_parts(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> StoredWeight:
        data, scale = change(self.rowwise_data), change(self.rowwise_scale)
        writes = Writes(None if self.written is None else change(self.written))
        return StoredWeight.of_parts(
            data, scale, self.form, dtype or self.dtype, self.shape, writes
        )

    def view_by(self, func: OpOverload, args: tuple[Any, ...]) -> StoredWeight | None:
        """The view that `func` takes, if it can share the bytes."""
        form, shape = self.form, shape_of_view(func, args)
        if shape is None and self.shape == form.shown_shape and _exchanges_last_two(func, args):
            form = form._replace(transposed=not form.transposed)
        elif shape is None:
            return None
        return self.of_parts(
            self.rowwise_data, self.rowwise_scale, form, self.dtype, shape, self.writes
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], StoredWeight) else None
        if first is not None and (result := first._on_parts(func, args, kwargs)) is not None:
            return result
        if targets := [x for x in written_by(func, args, kwargs) if isinstance(x, StoredWeight)]:
            return _run_and_write(func, args, kwargs, targets)
        # Under inference_mode, composites such as linear and reshape arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(StoredWeight, lambda x: x.in_high_precision(), (args, kwargs))
        result = func(*args, **kwargs)
        if first is None or not func.is_view:
            return result
        return first._as_view(lambda: map_tensors(Tensor, DequantizedView, result))

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that needs no values, else None."""
        if func.is_view:
            return self._as_view(lambda: self.view_by(func, args))
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, *_DTYPES):
            device, later = kwargs.get("device"), kwargs.get("non_blocking", False)
            return self.with_parts(
                lambda x: x.to(device, non_blocking=later, copy=True), kwargs.get("dtype")
            )
        if func is aten._pin_memory.default:
            return self.with_parts(Tensor.pin_memory)
        if func is aten.is_pinned.default:
            return self.rowwise_data.is_pinned()
        source = args[1] if func is aten.copy_.default else None
        if isinstance(source, StoredWeight) and source._position() == self._position():
            self.copy_bytes(source)
            return self
        return None

    def _position(self) -> tuple[object, ...]:
        """Equal for tensors whose bytes mean the same elements."""
        return self.form, self.shape

    def _as_view(self, make: Callable[[], Any]) -> Any:
        if not torch.is_inference_mode_enabled() or self.is_inference():
            return make()
        # A view shares its base's version counter, which an inference tensor cannot hold.
        with torch.inference_mode(False):
            return make()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self._assign(value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def _assign(self, value: Tensor) -> None:
        if not isinstance(value, StoredWeight):
            if value.shape != self.shape or value.dtype not in _DTYPES:
                raise RuntimeError(
                    f"a weight of {tuple(self.shape)} that is stored in FP8 cannot become "
                    f"{value.dtype} {tuple(value.shape)}. {WAY_OUT}"
                )
            # Through the present bytes, so that one that cannot be written refuses.
            self.copy_(value.detach())
            value = self.with_parts(lambda x: x.to(value.device), value.dtype)
        super().__setattr__("data", value)
        vars(self).update(
            {name: vars(value)[name] for name in (*self.part_names, "form", "writes")}
        )

    def requires_grad_(self, requires_grad: bool = True) -> StoredWeight:
        # FSDP2 and transformers wrap a tensor in nn.Parameter, which asks for a gradient, before
        # they freeze it. One that stays so is refused when a layer takes it.
        if requires_grad and isinstance(self, nn.Parameter):
            refuse_gradient()
        Tensor.requires_grad_(self, requires_grad)
        return self

    def dequantize(self) -> Tensor:
        return self.in_high_precision()

    def tolist(self) -> Any:
        return self.in_high_precision().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.in_high_precision().numpy(force=force)
        array.flags.writeable = force  # Without `force`, the caller expects shared memory.
        return array

    def share_memory_(self) -> StoredWeight:
        self.with_parts(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.rowwise_data.is_shared()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.with_parts(Tensor.clone)
        return nn.Parameter(copy, False) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        scaling, *rest = self.form
        parts = self.rowwise_data, self.rowwise_scale, scaling.text, *rest
        shown = self.dtype, tuple(self.shape), isinstance(self, nn.Parameter)
        return _rebuild, (*parts, *shown, self.written)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, "
            f"scaling={self.form.scaling.text!r}, dtype={self.dtype}, device='{self.device}')"
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if self.is_written:  # A compiled graph is guarded by the context, so that differs too.
            return [*self.part_names, "written"], (self.form, self.dtype, "written")
        return list(self.part_names), (self.form, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> StoredWeight:
        (form, dtype, *_), writes = context, Writes(parts.get("written"))
        return cls.of_parts(
            parts["rowwise_data"], parts["rowwise_scale"], form, dtype, size, writes
        )


def stored_in(tensor: object) -> StoredWeight | None:
    """The tensor itself if it is stored in FP8, or a DTensor's shard if that is."""
    local = getattr(tensor, "_local_tensor", tensor)
    return local if isinstance(local, StoredWeight) else None


def is_written(weight: Tensor) -> bool:
    """Whether it is stored and changed. A cast of its values would round the change away."""
    return isinstance(weight, StoredWeight) and weight.is_written


def refuse_gradient() -> NoReturn:
    raise RuntimeError(f"a weight that is stored in FP8 can have no gradient. {WAY_OUT}")


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def _undoes(new: Tensor, old: Tensor | None, stored: Tensor) -> bool:
    """Whether `new` has taken `old` back to `stored`, but for the rounding of both sums."""
    if old is None:
        return False
    change, left, eps = old - stored, new - stored, torch.finfo(new.dtype).eps
    if not _norm(left) < _norm(change).minimum(min(4 * eps, _MOST_ROUNDING) * _norm(old)):
        return False
    return bool((left.abs_() <= stored.abs().add_(change.abs().max()).mul_(2 * eps)).all())


def _exchanges_last_two(func: OpOverload, args: tuple[Any, ...]) -> bool:
    dims = args[0].dim()
    if func is aten.transpose.int:
        return {args[1] % dims, args[2] % dims} == {dims - 2, dims - 1}
    return func is aten.t.default


def _run_and_write(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[StoredWeight]
) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} would reshape a weight that is stored in FP8. {WAY_OUT}")
    values = {id(x): x.in_high_precision() for x in targets}
    args, kwargs = tree_map_only(
        StoredWeight,
        lambda x: values[id(x)] if id(x) in values else x.in_high_precision(),
        (args, kwargs),
    )
    result = func(*args, **kwargs)
    if func.namespace == "c10d":  # As in DDP's first broadcast. Its last result is the work.
        (result[-1] if isinstance(result, tuple) else result).wait()
    for target in targets:
        target.write(values[id(target)])
    owners = {id(values[id(x)]): x for x in targets}
    return map_tensors(Tensor, lambda x: owners.get(id(x), x), result)


def _rebuild(
    data: Tensor,
    scale: Tensor,
    text: str,
    stored_shape: tuple[int, ...],
    transposed: bool,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    is_parameter: bool,
    written: Tensor | None = None,
) -> Tensor:
    """Saved files refer to this function, so its name and arguments are kept for good."""
    form = Form(parse_scaling(text), stored_shape, transposed)
    tensor = StoredWeight.of_parts(data, scale, form, dtype, shape, Writes(written))
    return nn.Parameter(tensor, False) if is_parameter else tensor


torch.serialization.add_safe_globals([_rebuild])
