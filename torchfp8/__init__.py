"""FP8 training for PyTorch."""

import importlib as _importlib

from torchfp8 import _released_names
from torchfp8._conversion.reuse import reuse_weights
from torchfp8._conversion.scaling_state import load_scaling_state_dict, scaling_state_dict
from torchfp8._conversion.selection import large_enough
from torchfp8._conversion.sharing import allow_shared_casts
from torchfp8._convert import convert_from_float8, convert_to_float8
from torchfp8._diagnostics import flops as _flops  # noqa: F401 (it registers the formulas)
from torchfp8._diagnostics.monitor import monitor
from torchfp8._diagnostics.summary import summary
from torchfp8._nn.grouped import grouped_linear
from torchfp8._nn.linear import Float8Linear
from torchfp8._nn.loss import linear_cross_entropy
from torchfp8._recipe import Recipe
from torchfp8._scaling import Scaling
from torchfp8._state.autocast import autocast
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.matmul import scaled_mm
from torchfp8._tensor.quantizing import quantize
from torchfp8.distributed._parallel import precompute_scales

__all__ = [
    "Float8Linear",
    "Float8Tensor",
    "Recipe",
    "Scaling",
    "allow_shared_casts",
    "autocast",
    "convert_from_float8",
    "convert_to_float8",
    "grouped_linear",
    "large_enough",
    "linear_cross_entropy",
    "load_scaling_state_dict",
    "monitor",
    "precompute_scales",
    "quantize",
    "reuse_weights",
    "scaled_mm",
    "scaling_state_dict",
    "summary",
]


_released_names.install()


def __getattr__(name: str) -> object:
    # These are slow to import or need an optional package, so they load on first use.
    if name in ("axolotl", "compat", "hf", "lightning", "testing", "torchtitan"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
