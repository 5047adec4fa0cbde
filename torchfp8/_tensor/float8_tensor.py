"""The one FP8 tensor: what `quantize` returns, a frozen layer stores and FSDP2 gathers."""

from __future__ import annotations

import enum
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx, parse_scaling, runs_along_rows, transposed
from torchfp8._tensor.form import (
    Form,
    grid_of,
    grid_shape,
    matrix_shape,
    packed_scale,
    padded,
    scale_shape,
)
from torchfp8._tensor.operand import CastSpec, Operand
from torchfp8._tensor.wrapper import NO_MEMORY, Wrapper
from torchfp8._torch_compat import never_compiled, tensor_without_memory

if TYPE_CHECKING:
    from torch._ops import OpOverload

Self = TypeVar("Self", bound="Float8Tensor")

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WAY_OUT = "Call torchfp8.convert_from_float8(model) first, which dequantizes it."
_STORE_AGAIN = "To store it again, call torchfp8.convert_to_float8(model, store_frozen=True)."
#: Each takes the operator and its arguments. None leaves the operator to run on the values.
HANDLERS: dict[OpOverload, Callable[..., object]] = {}


class Kind(enum.Enum):
    """All but the first stand in for an ordinary tensor, so what is made of them is ordinary."""

    QUANTIZED = enum.auto()
    #: A frozen weight that has no other form. It alone can be written to.
    STORED = enum.auto()
    GATHERED_STORED = enum.auto()
    GATHERED_WEIGHT = enum.auto()
    #: An input or a gradient, which tensor parallelism has cast for one recipe.
    ACTIVATION = enum.auto()


@dataclass
class Writes:
    """What a stored weight shares with its views."""

    #: The values that writes have left, as an unpadded matrix. None while the bytes are current.
    matrix: Tensor | None = None


class _PartNames(list[str]):
    """Dynamo 2.11 takes an attribute of a tensor made in the graph for a constant, unless its name
    is `in` these. The two properties are then traced as the operators that compute them.
    """

    def __contains__(self, name: object) -> bool:
        return name in ("qdata", "scale", *self)


class Float8Tensor(Wrapper):
    """A tensor whose value is `qdata` times `scale`. `torchfp8.quantize` makes a read-only one.

    `mm`, `addmm` and `linear` on two of those run in FP8. Views that keep every tile whole stay
    FP8. Any other read dequantizes, and a view that does so is read-only too.

    Attributes:
        qdata: The FP8 data, in the tensor's shape.
        scale: One entry for each tile: no dimensions for the tile (0, 0), `[..., tiles]` for tiles
            one row high, else a matrix. It is fp32, or `float8_e8m0fnu` for MXFP8.
        scaling: How it was quantized.
    """

    # The parts are named as in `Operand`, and lie as the GEMM reads them. Only the codes of a
    # QUANTIZED one may lack their padding, which would multiply a vector's size by 16.
    rowwise_data: Tensor
    rowwise_scale: Tensor
    form: Form
    kind: Kind
    writes: Writes

    @staticmethod
    def __new__(cls: type[Self], qdata: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Accelerate makes a parameter anew by calling its class, as if that were nn.Parameter.
        if not args and kwargs.keys() <= {"requires_grad"}:
            return nn.Parameter(qdata, **kwargs)
        return _from_grid(qdata, *args, **kwargs)

    @classmethod
    def of(
        cls: type[Self],
        parts: dict[str, Tensor],
        form: Form,
        dtype: torch.dtype,
        kind: Kind,
        shape: Sequence[int] | None = None,
        writes: Writes | None = None,
    ) -> Self:
        shape = form.shown_shape if shape is None else shape
        device = next(iter(parts.values())).device
        tensor = tensor_without_memory(cls, shape, None, dtype, device, NO_MEMORY)
        own = {"part_names": tuple(parts), "form": form, "kind": kind, "writes": writes or Writes()}
        vars(tensor).update(parts, **own)
        return tensor

    @property
    def scaling(self) -> Scaling:
        return transposed(self.form.scaling) if self.form.transposed else self.form.scaling

    @property
    def qdata(self) -> Tensor:
        self._check_current()
        return self.form.shown(self.rowwise_data).reshape(self.shape).view(self.scaling.dtype)

    @property
    def scale(self) -> Tensor:
        self._check_current()
        if not self.form.is_matrix_of(self.shape):
            raise RuntimeError("this view cuts through a weight's tiles. Ask the weight itself.")
        grid = grid_of(self.rowwise_scale, self.form.scaling, self.form.shape)
        grid = grid.t() if self.form.transposed else grid
        return grid.reshape(scale_shape(self.shape, self.scaling))

    def _check_current(self) -> None:
        if self.is_written:
            raise RuntimeError(f"this weight has changed since it was stored. {_STORE_AGAIN}")

    @property
    def is_stored(self) -> bool:
        return self.kind in (Kind.STORED, Kind.GATHERED_STORED)

    @property
    def written(self) -> Tensor | None:
        return self.writes.matrix

    @property
    def is_written(self) -> bool:
        return self.writes.matrix is not None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of `dtype` or else of the original dtype."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def in_high_precision(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.kind is Kind.GATHERED_WEIGHT:
            warnings.warn(
                "torchfp8: a weight that FSDP2 gathered as FP8 is read outside an FP8 GEMM, which "
                "gets its rounded values. For exact ones, convert with fsdp_all_gather=False.",
                stacklevel=1,
            )
        return self.decoded(dtype)

    def decoded(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.written is None:
            matrix = ops._dequantize(*self.packed(), dtype or self.dtype)
        else:
            matrix = self.written.to(dtype or self.dtype, copy=True)
        return self.form.shown(matrix).reshape(self.shape).contiguous()

    def packed(self) -> tuple[Tensor, Tensor, str]:
        """The arguments by which operators take its codes."""
        data = padded(self.rowwise_data) if self.kind is Kind.QUANTIZED else self.rowwise_data
        return data, self.rowwise_scale, self.form.scaling.text

    def operand(self, needed: CastSpec) -> Operand:
        """What it holds for a layer. Its own scaling takes the place of the recipe's."""
        if self.is_stored and self.requires_grad and torch.is_grad_enabled():
            _refuse_gradient()
        form = self.form
        if self.is_written or not form.is_matrix_of(self.shape):
            return Operand()
        if self.kind is Kind.ACTIVATION:
            fits = not form.transposed and needed.is_within(CastSpec(form.scaling, form.colwise))
            return Operand(*map(vars(self).get, Operand._fields)) if fits else Operand()
        data, scale, text = self.packed()
        if form.transposed:
            return Operand(colwise_data=data, colwise_scale=scale, scaling=text)
        return Operand(data, scale, block_amax=vars(self).get("block_amax"), scaling=text)

    def with_parts(
        self: Self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> Self:
        parts = {name: change(part) for name, part in self.parts().items()}
        writes = Writes(None if self.written is None else change(self.written))
        return self.of(parts, self.form, dtype or self.dtype, self.kind, self.shape, writes)

    def viewed_as(self: Self, form: Form, shape: Sequence[int]) -> Self:
        return self.of(self.parts(), form, self.dtype, self.kind, shape, self.writes)

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return HANDLERS[func](func, *args, **kwargs) if func in HANDLERS else None

    def _partial_view(self, values: Tensor) -> Tensor:
        return values if self.kind is Kind.ACTIVATION else super()._partial_view(values)

    def check_writable(self, operation: object) -> None:
        if self.kind is Kind.QUANTIZED:
            super().check_writable(operation)
        elif self.kind is not Kind.STORED:
            raise RuntimeError(
                f"{operation} writes to a tensor that was gathered as FP8, which is read-only. "
                "Call reshard() before changing a weight, or clone() an activation. A stored "
                "weight that is sharded can be changed only by load_state_dict."
            )
        elif torch.Tag.inplace_view in getattr(operation, "tags", ()):
            raise RuntimeError(f"{operation} would reshape a weight stored in FP8. {WAY_OUT}")

    def write(self, values: Tensor) -> None:
        """Arithmetic never rewrites the bytes: its result lies beside them, until it is undone."""
        if self.is_meta:
            return
        new = self.form.matrix_of(values)
        if ops._write_stored(*self.packed(), new, self.written):
            self.writes.matrix = None
        else:
            warnings.warn(
                "torchfp8: a weight that is stored in FP8 was changed, as by merging an adapter. "
                f"It is kept and multiplied in high precision until that is undone. {_STORE_AGAIN}",
                stacklevel=1,
            )
            self.writes.matrix = new.contiguous()

    def copy_bytes(self, data: Tensor, scale: Tensor, written: Tensor | None) -> None:
        self.rowwise_data.copy_(data)
        self.rowwise_scale.copy_(scale)
        self.writes.matrix = None if written is None else written.to(self.device, copy=True)

    def _assign(self, value: Tensor) -> None:
        self.check_writable("assigning .data")
        if not is_stored(value):
            if value.shape != self.shape or value.dtype not in DTYPES:
                raise RuntimeError(
                    f"a weight of {tuple(self.shape)} that is stored in FP8 cannot become "
                    f"{value.dtype} {tuple(value.shape)}. {WAY_OUT}"
                )
            self.copy_(value.detach())
            value = self.with_parts(lambda x: x.to(value.device), value.dtype)
        Tensor.__setattr__(self, "data", value)
        vars(self).update(value.parts(), form=value.form, writes=value.writes)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        # A transpose has no strides to show it. A write to its copy must not reach the weight.
        is_turned = is_stored(self._base) and self._base.form.transposed != self.form.transposed
        return Tensor.contiguous(self.clone() if is_turned else self, memory_format=memory_format)

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        # FSDP2 and transformers wrap a tensor in nn.Parameter, which asks for a gradient, before
        # they freeze it. One that stays so is refused when a layer takes it.
        if requires_grad and self.is_stored and isinstance(self, nn.Parameter):
            _refuse_gradient()
        Tensor.requires_grad_(self, requires_grad)
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.with_parts(Tensor.clone).requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Plain pickle cannot load tensors of an FP8 dtype, so the parts travel as bytes.
        if self.is_stored:
            parts = *self.packed(), self.form.shape, self.form.transposed, self.dtype
            is_parameter = isinstance(self, nn.Parameter)
            return _rebuild_stored, (*parts, tuple(self.shape), is_parameter, self.written)
        scale = self.scale.view(torch.uint8) if is_mx(self.scaling) else self.scale
        plain = self.qdata.view(torch.uint8), scale, self.scaling.text
        return _rebuild, (*plain, self.dtype, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, scaling={self.scaling.text!r}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        # A graph is guarded by the context, so that holds no size which may be dynamic.
        form = self.form._replace(shape=()) if self.form.is_matrix_of(self.shape) else self.form
        names = _PartNames([*self.part_names, *["written"] * self.is_written])
        return names, (form, self.dtype, self.kind, self.is_written)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> Float8Tensor:
        form, dtype, kind, _ = context
        if not form.shape:
            form = form._replace(shape=matrix_shape(size)[::-1] if form.transposed else tuple(size))
        own = {name: part for name, part in parts.items() if name != "written"}
        return cls.of(own, form, dtype, kind, size, Writes(parts.get("written")))


def of_codes(
    data: Tensor, scale: Tensor, form: Form, dtype: torch.dtype, kind: Kind, *view: Any
) -> Float8Tensor:
    parts = {"rowwise_data": data.view(torch.uint8), "rowwise_scale": scale}
    return Float8Tensor.of(parts, form, dtype, kind, *view)


def is_stored(x: object) -> TypeGuard[Float8Tensor]:
    return isinstance(x, Float8Tensor) and x.is_stored


def is_written(weight: Tensor) -> bool:
    """Whether it is stored and changed. A cast of its values would round the change away."""
    return isinstance(weight, Float8Tensor) and weight.is_written


@never_compiled
def _from_grid(
    qdata: Tensor, scale: Tensor, scaling: Scaling, dtype: torch.dtype = torch.float32
) -> Float8Tensor:
    _check_parts(qdata, scale, scaling)
    codes = qdata.reshape(matrix_shape(qdata.shape))
    grid, form = scale.reshape(grid_shape(qdata.shape, scaling)), Form(scaling, tuple(qdata.shape))
    if not runs_along_rows(scaling):
        codes, grid = codes.t(), grid.t()
        form = Form(transposed(scaling), tuple(codes.shape), transposed=True)
    scale = packed_scale(grid, form.scaling)
    return of_codes(codes, scale, form, dtype, Kind.QUANTIZED, qdata.shape)


Float8Tensor.__signature__ = inspect.signature(_from_grid)  # type: ignore[attr-defined]


def _check_parts(qdata: Tensor, scale: Tensor, scaling: Scaling) -> None:
    if qdata.dtype != scaling.dtype:
        raise TypeError(f"qdata is {qdata.dtype}. Its scaling needs {scaling.dtype}.")
    if qdata.device != scale.device:
        raise ValueError(
            f"qdata is on {qdata.device} and scale is on {scale.device}. Move them to one device."
        )
    dtype = torch.float8_e8m0fnu if is_mx(scaling) else torch.float32
    shape = scale_shape(qdata.shape, scaling)
    if scale.dtype != dtype or scale.shape != shape:
        raise ValueError(
            f"scale is {scale.dtype} {tuple(scale.shape)}. With qdata {tuple(qdata.shape)} and "
            f"the tile {scaling.tile}, it must be {dtype} {shape}."
        )


def _refuse_gradient() -> NoReturn:
    raise RuntimeError(f"a weight that is stored in FP8 can have no gradient. {WAY_OUT}")


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Float8Tensor, dtype: torch.dtype) -> Tensor:
        # Detached, the result is no view, and so may be written to.
        return x.in_high_precision(dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


# Saved files refer to these two functions, so their arguments are kept for good.
def _rebuild(
    qdata: Tensor, scale: Tensor, text: str, dtype: torch.dtype, requires_grad: bool
) -> Tensor:
    scaling = parse_scaling(text)
    scale = scale.view(torch.float8_e8m0fnu) if is_mx(scaling) else scale
    tensor = Float8Tensor(qdata.view(scaling.dtype), scale, scaling, dtype)
    return tensor.requires_grad_(requires_grad)


def _rebuild_stored(
    data: Tensor,
    scale: Tensor,
    text: str,
    stored_shape: tuple[int, ...],
    is_transposed: bool,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    is_parameter: bool,
    written: Tensor | None = None,
) -> Tensor:
    form = Form(parse_scaling(text), stored_shape, is_transposed)
    tensor = of_codes(data, scale, form, dtype, Kind.STORED, shape, Writes(written))
    return nn.Parameter(tensor, False) if is_parameter else tensor


# Files keep the first names, so that every release can load what a later one saved.
_rebuild.__module__ = "torchfp8._tensor"
_rebuild_stored.__module__, _rebuild_stored.__qualname__ = "torchfp8._tensor.stored", "_rebuild"
torch.serialization.add_safe_globals([_rebuild, _rebuild_stored])
