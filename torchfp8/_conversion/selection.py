"""Decides which sites convert."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchfp8._conversion import adapters, classes
from torchfp8._conversion.sites import Role, Site, sites_of
from torchfp8._conversion.source import bypasses_child
from torchfp8._nn.linear import DTYPES, Converted

# Packages whose tensor subclasses hold ordinary weights: DTensor, FakeTensor and our own.
TRANSPARENT_SUBCLASSES = ("torch.distributed.", "torch._subclasses.", "torchfp8.")
SMALLEST_DIMENSION = 16

# The least N·K / (N + K) for `large_enough`. Calculated, not yet measured on a GPU: for each token,
# an H100 saves 6·N·K FLOPs at 800 instead of 1,400 TFLOP/s, and casts move 6·(N + K) bytes at
# 3 TB/s. These are equal at 622. The rest is headroom for the weight's casts and for launches.
SMALLEST_PAYING_SIZE = 1024


def obstacle(site: Site) -> str | None:
    """Why the site cannot run in FP8, whatever the filter says."""
    parents = [(classes.original_class(parent), child) for parent, child in site.parents]
    if parents and all(bypasses_child(*each) for each in parents):
        return f"{parents[0][0].__name__} reads its weight without calling it"
    return _weight_obstacle(site) or _forward_obstacle(site.module)


def default_exclusion(site: Site) -> str | None:
    """Why the site is left alone when there is no filter."""
    if min(site.shape) < SMALLEST_DIMENSION:
        return f"a dimension is under {SMALLEST_DIMENSION}"
    if site.role is Role.ADAPTER:
        return "it is a PEFT adapter matrix"
    return None


def large_enough(module: nn.Module, name: str) -> bool:
    """A `filter_fn` that takes the default choice, less the layers too small to gain on a GPU.

    It keeps a weight of N by K if N·K / (N + K) is at least 1024, as for 2048 by 2048. That bound
    is calculated from an H100's rates, and has not been measured.
    """
    for site in sites_of(module):
        site.module_names.append(name)
        if not default_exclusion(site):
            rows, columns = site.shape
            return rows * columns >= SMALLEST_PAYING_SIZE * (rows + columns)
    return False


def _weight_obstacle(site: Site) -> str | None:
    weights = site.stored_weights()
    if not weights or len(site.shape) != 2:
        return "its weight is not a matrix"
    for weight in weights:
        kind = type(weight)
        if nn.parameter.is_lazy(weight):
            return "its weight is not initialised; run a forward pass first"
        if weight.dtype not in DTYPES:
            return f"its weight is {weight.dtype}"
        if weight.layout != torch.strided:
            return f"its weight is {weight.layout}"
        is_plain = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        if not is_plain and not kind.__module__.startswith(TRANSPARENT_SUBCLASSES):
            return f"its weight is a {kind.__name__}"
    return None


def _forward_obstacle(module: nn.Module) -> str | None:
    # A wrapper that was added after conversion holds the FP8 forward.
    if classes.has_foreign_forward(module) and not (
        isinstance(module, Converted) and classes.wraps_class_forward(module)
    ):
        return "its forward is replaced on the instance"
    cls = classes.original_class(module)
    if issubclass(cls, Converted) or adapters.inherits_gemm(cls):
        return None
    if not adapters.calls_functional_linear(cls):
        return "its own forward is not known to call super().forward or F.linear on its weight"
    if parametrize.is_parametrized(module, "weight"):
        return "its own forward calls F.linear on a parametrized weight"
    return None
