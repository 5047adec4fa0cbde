"""Casts the gradient of a tensor-parallel layer's output, where that takes a collective."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import Form, matrix_shape
from torchfp8._tensor.operand import GRAD_OUTPUT, CastSpec, Operand, parts_of
from torchfp8.distributed._casts import MatrixSharding, Part, cast, measure


@dataclass
class Gradient:
    """How one call's gradient is cast ahead of the layer. With an empty spec, it is not."""

    spec: CastSpec
    sharding: MatrixSharding
    delayed_amaxes: Tensor | None
    is_summed: bool  # For the bias.

    def cast(self, grad: Tensor) -> Tensor:
        [known] = measure([Part(grad, self.spec, self.sharding, self.delayed_amaxes, GRAD_OUTPUT)])
        records = self.delayed_amaxes is not None
        parts = parts_of(cast(grad, self.spec, known, records=records, sums=self.is_summed))
        return CastGradient.like(grad, {**parts, "exact": grad}, self.spec)


class CastGradient(Float8Tensor):
    """Answers the layer's `quantize` with the casts that it holds."""

    @classmethod
    def like(cls, grad: Tensor, parts: dict[str, Tensor], spec: CastSpec) -> Tensor:
        scaling = spec.rowwise or spec.colwise
        assert scaling is not None
        return cls.of(parts, Form(scaling, tuple(grad.shape)), grad.dtype, Kind.ACTIVATION)

    def in_high_precision(self, dtype: torch.dtype | None = None) -> Tensor:
        if (exact := vars(self).get("exact")) is None:
            return super().in_high_precision(dtype)
        return self.form.shown(exact.reshape(matrix_shape(exact.shape))).reshape(self.shape)

    def _on_parts(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is ops.quantize.default:
            return tuple(map(vars(self).get, Operand._fields[:6]))
        return super()._on_parts(func, args, kwargs)
