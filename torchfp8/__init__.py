"""FP8 training for PyTorch."""

from torchfp8._autocast import autocast
from torchfp8._convert import convert_from_float8, convert_to_float8
from torchfp8._layers import large_enough
from torchfp8._linear import Float8Linear
from torchfp8._matmul import scaled_mm
from torchfp8._monitor import monitor
from torchfp8._recipe import Recipe
from torchfp8._scaling import Scaling
from torchfp8._summary import summary
from torchfp8._scaling_state import load_scaling_state_dict, scaling_state_dict
from torchfp8._tensor import Float8Tensor, quantize

__all__ = [
    "Float8Linear",
    "Float8Tensor",
    "Recipe",
    "Scaling",
    "autocast",
    "convert_from_float8",
    "convert_to_float8",
    "load_scaling_state_dict",
    "large_enough",
    "monitor",
    "quantize",
    "scaled_mm",
    "scaling_state_dict",
    "summary",
]
