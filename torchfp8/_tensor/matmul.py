"""The product of two Float8Tensors, and the operators that take their bytes for one."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import runs_along_rows, transposed
from torchfp8._tensor.float8_tensor import HANDLERS, Float8Tensor, Kind
from torchfp8._tensor.form import matrix_shape
from torchfp8._tensor.wrapper import values_of
from torchfp8._torch_compat import checkpoint_like, opaque_to_dynamo, register_opaque

# torch's list of costly operators, from which policies are made, has only its own FP8 GEMM.
checkpoint_like(
    ops.scaled_mm.default,
    torch.ops.aten._scaled_mm.default,
    lambda a, a_scale, _, b, b_scale, *rest: (a, b.t(), a_scale, b_scale),
)
checkpoint_like(
    ops._scaled_addmm.default,
    torch.ops.aten._scaled_mm.default,
    lambda addend, a, a_scale, _, b, b_scale, *rest: (a, b.t(), a_scale, b_scale),
)


def scaled_mm(
    a: Float8Tensor,
    b: Float8Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`a @ b.T + bias` in FP8, for `a` [..., K] and `b` [N, K].

    The result has `out_dtype`, or else `a`'s dtype. Gradients are computed in high precision.

    Example:
        a = torchfp8.quantize(torch.randn(4, 64))
        b = torchfp8.quantize(torch.randn(8, 64))
        product = torchfp8.scaled_mm(a, b)  # [4, 8]
    """
    if torch.compiler.is_dynamo_compiling():
        register_opaque()
    return checked_product(a, b, bias, out_dtype, fast_accum)


@opaque_to_dynamo
def checked_product(
    a: Float8Tensor,
    b: Float8Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> Tensor:
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, Float8Tensor):
            raise TypeError(
                f"{name} is a {type(operand).__name__}. Pass torchfp8.quantize({name}, scaling)."
            )
        if operand.is_written or not operand.form.is_matrix_of(operand.shape):
            raise ValueError(f"{name} is a stored weight that was changed or cut. Quantize it.")
        if not runs_along_rows(operand.scaling):
            raise ValueError(
                f"{name} has the tile {operand.scaling.tile}, which does not run along K. "
                f"Quantize it with {operand.scaling.tile[::-1]}."
            )
    if a.dim() == 0 or b.dim() != 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"a is {tuple(a.shape)} and b is {tuple(b.shape)}. scaled_mm computes a @ b.T, so it "
            "needs the shapes [..., K] and [N, K]."
        )
    return _ScaledMm.apply(a, b, bias, out_dtype or a.dtype, fast_accum)


class _ScaledMm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Float8Tensor,
        b: Float8Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        fast_accum: bool,
    ) -> Tensor:
        ctx.save_for_backward(a, b)
        return _product(a, b, bias, dtype, fast_accum)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        for_a, for_b, for_bias, *_ = ctx.needs_input_grad
        matrix = grad.reshape(matrix_shape(grad.shape))
        return (
            grad @ b.dequantize(grad.dtype) if for_a else None,
            matrix.t() @ a.dequantize(grad.dtype).reshape(matrix_shape(a.shape)) if for_b else None,
            matrix.sum(0) if for_bias else None,
            None,
            None,
        )


def _along(x: Float8Tensor, transposes: bool = False) -> tuple[Tensor, Tensor, str]:
    """The codes of `x`, or of its transpose. Their tiles must run along the rows of the result."""
    data, scale, text = x.packed()
    if x.form.transposed != transposes:
        data, scale = ops._transpose(data, scale, text)
    return data, scale, text


def _product(
    a: Float8Tensor, b: Float8Tensor, bias: Tensor | None, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    size = (*a.shape[:-1], b.shape[0])
    return ops.scaled_mm(*_along(a), *_along(b), size, bias, dtype, fast_accum)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if not (isinstance(a, Float8Tensor) and isinstance(b, Float8Tensor)):
        return None
    # torch's own error describes a wrong shape.
    if {a.kind, b.kind} != {Kind.QUANTIZED} or a.dim() != 2 or a.shape[1:] != b.shape[:-1]:
        return None
    if runs_along_rows(a.scaling) and runs_along_rows(transposed(b.scaling)):
        size = (a.shape[0], b.shape[1])
        return ops.scaled_mm(*_along(a), *_along(b, transposes=True), size, bias, dtype)
    warnings.warn(
        f"torchfp8: a @ b with the tiles {a.scaling.tile} and {b.scaling.tile} runs in high "
        "precision. For FP8, the tiles of both must run along the summed dimension.",
        stacklevel=2,
    )
    return None


def _addmm(
    _: object, term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    term = values_of(term)
    if beta == 1 and alpha == 1 and term.shape == b.shape[1:]:
        return _multiply(a, b, term, a.dtype)
    sums = _multiply(a, b, None, torch.float32)
    if sums is None:
        return None
    sums.mul_(alpha)
    return (sums.add_(term, alpha=beta) if beta != 0 else sums).to(a.dtype)


def _quantize(
    func: Any,
    x: Tensor,
    rows: str | None = "e4m3/0x0/none",
    columns: str | None = None,
    *extras: Tensor | bool | None,
) -> tuple[Tensor | None, ...] | None:
    """Gives the bytes that `x` holds, for each orientation that asks for their scaling."""
    has_extras = any(each is not None and each is not False for each in extras)
    if not isinstance(x, Float8Tensor) or x.kind is not Kind.QUANTIZED or has_extras:
        return None
    holds = [
        text == own.text and runs_along_rows(own)
        for text, own in ((rows, x.scaling), (columns, transposed(x.scaling)))
    ]
    if not any(holds):
        return None
    missing = None if holds[0] else rows, None if holds[1] else columns
    results = [None] * 6 if missing == (None, None) else [*func(x.in_high_precision(), *missing)]
    for first, is_held in zip((0, 2), holds, strict=True):
        if is_held:
            data, scale, _ = _along(x, transposes=first > 0)
            results[first : first + 2] = data.view(x.scaling.dtype), scale
    return tuple(results)


HANDLERS[torch.ops.aten.mm.default] = lambda _, a, b: _multiply(a, b, None, a.dtype)
HANDLERS[torch.ops.aten.addmm.default] = _addmm
HANDLERS[ops.quantize.default] = _quantize
