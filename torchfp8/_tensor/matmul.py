"""The product of two Float8Tensors."""

from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import runs_along_rows
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.parts import matrix_shape, product
from torchfp8._torch_compat import checkpoint_like, opaque_to_dynamo, register_opaque

# torch's list of costly operators, from which policies are made, has only its own FP8 GEMM.
checkpoint_like(
    ops.scaled_mm.default,
    torch.ops.aten._scaled_mm.default,
    lambda a, a_scale, _, b, b_scale, *rest: (a, b.t(), a_scale, b_scale),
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
        return product(a, b, bias, dtype, fast_accum)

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
