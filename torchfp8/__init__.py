"""FP8 training for PyTorch."""

from torchfp8._convert import convert_from_float8, convert_to_float8
from torchfp8._linear import Float8Linear
from torchfp8._matmul import scaled_mm
from torchfp8._recipe import Recipe
from torchfp8._scaling import Scaling
from torchfp8._tensor import Float8Tensor, quantize

__all__ = [
    "Float8Linear",
    "Float8Tensor",
    "Recipe",
    "Scaling",
    "convert_from_float8",
    "convert_to_float8",
    "quantize",
    "scaled_mm",
]
