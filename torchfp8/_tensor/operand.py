"""What exists of a matrix's FP8 form: Note [Operands] in csrc/ops/autograd/operand.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchfp8._native import _C, ops
from torchfp8._scaling import Scaling, parse_scaling, runs_along_rows
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.parts import matrix_shape, packed, transposed_matrix
from torchfp8._torch_compat import tensor_without_memory, written_by

aten = torch.ops.aten

# The roles of a layer's operands. They index delayed scaling's amaxes.
INPUT, WEIGHT, GRAD_OUTPUT = range(3)
WHOLE, LINE = (0, 0), (1, 0)
_NO_MEMORY = "a tensor that is held as FP8 has no memory to share. Call .clone() first."


class CastSpec(NamedTuple):
    """How to quantize a matrix, and how its transpose. None skips that orientation."""

    rowwise: Scaling | None = None
    colwise: Scaling | None = None

    def has_tile(self, tile: tuple[int, int]) -> bool:
        return any(scaling is not None and scaling.tile == tile for scaling in self)

    def is_within(self, held: CastSpec) -> bool:
        return self.rowwise in (None, held.rowwise) and self.colwise in (None, held.colwise)

    @property
    def texts(self) -> list[str | None]:
        return [scaling.text if scaling else None for scaling in self]

    @property
    def transposes_exactly(self) -> bool:
        """Whether the second orientation is the first one's bytes, transposed."""
        rowwise = self.rowwise
        return rowwise is not None and rowwise == self.colwise and rowwise.tile[0] != 1


class LayerCasts(NamedTuple):
    input: CastSpec
    weight: CastSpec
    grad_output: CastSpec
    #: What the input's producer should measure.
    input_report: str


@cache
def casts_for(recipe: str, grad_input: bool = True, grad_weight: bool = True) -> LayerCasts:
    """The casts of a layer that computes these gradients. `recipe` is a Recipe's text."""
    rows = _C.casts_for(recipe, grad_input, grad_weight)
    specs = [CastSpec(*(parse_scaling(x) if x else None for x in row[:2])) for row in rows]
    return LayerCasts(specs[INPUT], specs[WEIGHT], specs[GRAD_OUTPUT], rows[0][2])


def casts_of_call(recipe: str, input: Tensor, weight: Tensor) -> LayerCasts:
    records = torch.is_grad_enabled()
    return casts_for(recipe, records and input.requires_grad, records and weight.requires_grad)


class Operand(NamedTuple):
    """Any part may be absent. The first six are what `ops.quantize` returns, in its layouts."""

    rowwise_data: Tensor | None = None
    rowwise_scale: Tensor | None = None
    colwise_data: Tensor | None = None
    colwise_scale: Tensor | None = None
    block_amax: Tensor | None = None
    column_sums: Tensor | None = None
    #: What to scale an orientation by, where its cast is yet to be made.
    rowwise_amax: Tensor | None = None
    colwise_amax: Tensor | None = None
    #: How the data is scaled, if not as the layer's recipe would have it.
    scaling: str | None = None


class OperandTensor(Tensor):
    """An operand where only a tensor can go: through autograd, a DTensor or FSDP2's parameters.

    It is read-only. Layers take its parts as they are; other operators get its values. Parts are
    attributes, named as in `Operand`.
    """

    spec: CastSpec
    part_names: tuple[str, ...]

    @staticmethod
    def __new__(
        cls: type[OperandTensor],
        parts: dict[str, Tensor],
        spec: CastSpec,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> OperandTensor:
        device = next(iter(parts.values())).device
        tensor = tensor_without_memory(cls, shape, None, dtype, device, _NO_MEMORY)
        vars(tensor).update(parts, part_names=tuple(parts), spec=spec)
        return tensor

    def operand(self) -> Operand:
        return Operand(*map(vars(self).get, Operand._fields))

    def in_high_precision(self) -> Tensor:
        assert self.spec.rowwise is not None
        rows, columns = matrix_shape(self.shape)
        values = ops._dequantize(*self.operand()[:2], self.spec.rowwise.text, self.dtype)
        return values[:rows, :columns].reshape(self.shape).contiguous()

    def data_ptr(self) -> int:
        """Zero, by which torch knows a tensor that has no memory."""
        return 0

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (ops._linear.default, ops._mlp.default):  # Whole, under inference_mode.
            return func.decompose(*args, **kwargs)
        shape = shape_of_view(func, args)
        if shape is not None and shape[-1:] == args[0].shape[-1:]:
            x = args[0]
            return type(x)(
                {name: getattr(x, name) for name in x.part_names}, x.spec, shape, x.dtype
            )
        if any(isinstance(target, OperandTensor) for target in written_by(func, args, kwargs)):
            raise RuntimeError(
                f"{func} writes to a tensor that was gathered as FP8, which is read-only. Call "
                "reshard() before changing a weight, or clone() an activation."
            )
        args, kwargs = tree_map_only(OperandTensor, values_of, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[CastSpec, torch.dtype]]:
        return list(self.part_names), (self.spec, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls,
        parts: dict[str, Tensor],
        context: tuple[CastSpec, torch.dtype],
        size: Sequence[int],
        stride: Sequence[int],
    ) -> OperandTensor:
        return cls(parts, context[0], size, context[1])


QUANTIZED = (Float8Tensor, OperandTensor)


def parts_of(operand: Operand) -> dict[str, Tensor]:
    return {name: part for name, part in operand._asdict().items() if isinstance(part, Tensor)}


def operand_of(x: Tensor, spec: CastSpec) -> Operand | None:
    """What a quantized tensor holds for a layer that needs `spec`. None for any other tensor."""
    if isinstance(x, OperandTensor):
        # Cast for another recipe, it serves only through its values, unless it names its scaling.
        held = x.operand()
        return held if held.scaling or spec.is_within(x.spec) else Operand()
    if not isinstance(x, Float8Tensor):
        return None
    # A user's own scaling takes the place of the recipe's.
    lies_transposed = x.dim() == 2 and x.scaling.tile[0] != 1 and x.stride(1) != 1
    if runs_along_rows(x.scaling) and not lies_transposed:
        data, scale, scaling = packed(x)
        return Operand(data, scale, scaling=scaling)
    data, scale, scaling = packed(transposed_matrix(x))
    return Operand(colwise_data=data, colwise_scale=scale, scaling=scaling)


def values_of(x: Tensor) -> Tensor:
    return x.in_high_precision() if isinstance(x, OperandTensor) else x


def shape_of_view(func: Any, args: tuple[Any, ...]) -> torch.Size | None:
    """The result's shape, if `func` keeps all elements in their order."""
    if func in (aten.detach.default, aten.alias.default):
        return args[0].shape
    if func in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
        given = math.prod(side for side in args[1] if side != -1)
        return torch.Size(args[0].numel() // given if side == -1 else side for side in args[1])
    if func is aten.as_strided.default:
        x, size, stride, *offset = args
        if x.shape == tuple(size) and x.stride() == tuple(stride) and not any(offset):
            return x.shape
    return None
