"""The names of `torchao.float8`, translated to torchfp8's. torchao need not be installed.

The submodules are named as torchao's are, so an import changes only in its first two parts.
"""

from torchfp8 import distributed as _distributed
from torchfp8.compat.torchao.config import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    ScalingGranularity,
    ScalingType,
)
from torchfp8.compat.torchao.float8_linear import Float8Linear
from torchfp8.compat.torchao.float8_linear_utils import (
    _auto_filter_for_recipe,
    convert_to_float8_training,
)
from torchfp8.compat.torchao.fsdp_utils import precompute_float8_dynamic_scale_for_fsdp

__all__ = [
    "CastConfig",
    "Float8ColwiseParallel",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "Float8RowwiseParallel",
    "PrepareFloat8ModuleInput",
    "ScalingGranularity",
    "ScalingType",
    "_auto_filter_for_recipe",
    "convert_to_float8_training",
    "precompute_float8_dynamic_scale_for_fsdp",
]


def __getattr__(name: str) -> object:
    # The parallel styles need DTensor, which takes seconds to import.
    if name in __all__:
        return getattr(_distributed, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
