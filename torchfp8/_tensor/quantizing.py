"""`torchfp8.quantize`."""

from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, parse_scaling, runs_along_rows, transposed
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, of_codes
from torchfp8._tensor.form import Form, matrix_shape
from torchfp8._torch_compat import opaque_to_dynamo, register_opaque


def quantize(x: Tensor, scaling: Scaling = Scaling()) -> Float8Tensor:  # noqa: B008 (it is frozen)
    """Quantizes `x`. Gradients pass straight through, as they do through `.dequantize()`.

    Example:
        by_row = torchfp8.Scaling(tile=(1, 0))
        quantized = torchfp8.quantize(torch.randn(4, 64), by_row)
        values = quantized.dequantize()
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}. Pass a tensor.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is sparse or nested. Pass a dense tensor.")
    if not isinstance(scaling, Scaling):
        raise TypeError(f"scaling is {scaling!r}. Pass a torchfp8.Scaling.")
    if torch.compiler.is_dynamo_compiling():
        register_opaque()
    return quantize_as(x, scaling.text)


# Under dynamic=True, Dynamo would treat a tile's sides as symbolic sizes. It also cannot pass a
# Scaling to the constructor of a tensor subclass.
@opaque_to_dynamo
def quantize_as(x: Tensor, text: str) -> Float8Tensor:
    return _Quantize.apply(x, parse_scaling(text))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scaling: Scaling) -> Float8Tensor:
        if runs_along_rows(scaling):
            form = Form(scaling, tuple(x.shape))
            data, scale = ops.quantize(x, scaling.text)[:2]
        else:
            form = Form(transposed(scaling), matrix_shape(x.shape)[::-1], transposed=True)
            data, scale = ops.quantize(x, None, form.scaling.text)[2:4]
        rows, columns = matrix_shape(form.shape)
        codes = data[:rows, :columns].contiguous()
        return of_codes(codes, scale, form, x.dtype, Kind.QUANTIZED, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
