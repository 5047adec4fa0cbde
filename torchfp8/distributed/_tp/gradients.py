"""Casts the gradient of a tensor-parallel layer's output, where that takes a collective.

Note [Sibling gradients]
Layers that read one gathered input, as q, k and v do, get their gradients one after another, and
nothing waits for their GEMMs but the sum for that input. So each gradient is noted as it arrives,
and its cast takes the gather's low place in autograd's order. The first cast then reduces all that
have been noted. In any other order the results are the same, with more all-reduces.
"""

from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import Form, matrix_shape
from torchfp8._tensor.operand import GRAD_OUTPUT, CastSpec, Operand, parts_of
from torchfp8._torch_compat import run_as_late_as
from torchfp8.distributed._casts import Cuts, Part, cast, measure

_GATHERS = ("GatherInputBackward", "RedistributeBackward")
_RELABELS = ("_FromTorchTensorBackward", "_ToTorchTensorBackward")


class Gradient:
    """How one call's gradient is cast ahead of the layer. With an empty spec, it is not."""

    def __init__(
        self, spec: CastSpec, cuts: Cuts, delayed_amaxes: Tensor | None, is_summed: bool
    ) -> None:
        self.spec, self.cuts, self.delayed_amaxes = spec, cuts, delayed_amaxes
        self.is_summed = is_summed  # For the bias.
        self.is_deferred = False
        # Of this layer and its siblings: the gradients that have arrived, then their amaxes.
        self._arrived: dict[Gradient, Part] = {}
        self._amaxes: Operand | None = None

    def beside_siblings(self, output: Tensor, input: Tensor) -> Tensor:
        """`output`, whose gradient is cast once that of the other readers of `input` is there."""
        node: Any = input.grad_fn
        while node is not None and node.name() in _RELABELS:
            node = node.next_functions[0][0]
        if node is None or node.name() not in _GATHERS:
            return output
        self.is_deferred, self._arrived = True, node.metadata.setdefault(__name__, {})
        output = _DeferredCast.apply(output, self)
        run_as_late_as(output.grad_fn, node)
        return output

    def arrive(self, grad: Tensor) -> None:
        self._arrived[self] = Part(grad, self.spec, self.cuts, self.delayed_amaxes, GRAD_OUTPUT)

    def cast(self, grad: Tensor) -> Tensor:
        if self in self._arrived:
            measured = measure(list(self._arrived.values()))
            for each, amaxes in zip(self._arrived, measured, strict=True):
                each._amaxes = amaxes
            self._arrived.clear()
        known, self._amaxes, records = self._amaxes, None, self.delayed_amaxes is not None
        assert known is not None
        parts = parts_of(cast(grad, self.spec, known, records=records, sums=self.is_summed))
        return CastGradient.like(grad, {**parts, "exact": grad}, self.spec)


class _DeferredCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Gradient) -> Tensor:
        ctx.gradient = gradient
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.cast(grad), None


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
