"""Finds a model's linear layers, and decides which of them convert."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchfp8._conversion import classes as _classes
from torchfp8._conversion.source import bypasses_child
from torchfp8._nn.linear import Converted

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Packages whose tensor subclasses hold ordinary weights: DTensor, FakeTensor and our own.
TRANSPARENT_SUBCLASSES = ("torch.distributed.", "torch._subclasses.", "torchfp8.")
SMALLEST_DIMENSION = 16

# The least N·K / (N + K) for `large_enough`. Calculated, not yet measured on a GPU: for each token,
# an H100 saves 6·N·K FLOPs at 800 instead of 1,400 TFLOP/s, and casts move 6·(N + K) bytes at
# 3 TB/s. These are equal at 622. The rest is headroom for the weight's casts and for launches.
SMALLEST_PAYING_SIZE = 1024


@dataclass
class Layer:
    """A linear layer, with every name and parent under which it is registered."""

    module: nn.Module
    names: list[str] = field(default_factory=list)
    #: Each parent, and its name for the layer.
    parents: list[tuple[nn.Module, str]] = field(default_factory=list)


def linear_layers(model: nn.Module) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    modules = dict(model.named_modules(remove_duplicate=False))
    layers: dict[int, Layer] = {}
    for name, module in modules.items():
        if _classes.known_base(type(module)) is not None:
            layer = layers.setdefault(id(module), Layer(module))
            layer.names.append(name)
            if name:
                parent, _, child = name.rpartition(".")
                layer.parents.append((modules[parent], child))
    return list(layers.values())


def stored_weights(module: nn.Module) -> list[Tensor]:
    """The tensors that make up the weight. Computing it could advance a parametrization's state."""
    own = module.named_parameters(recurse=False)
    if parametrize.is_parametrized(module, "weight"):
        originals = module.get_submodule("parametrizations.weight")
        return [*originals.parameters(recurse=False), *originals.buffers(recurse=False)]
    if "weight" in vars(module) and (parts := [p for n, p in own if n.startswith("weight_")]):
        return list(parts)  # Pruning and the older weight_norm compute the weight in a hook.
    weight = getattr(module, "weight", None)
    return [weight] if isinstance(weight, Tensor) else []


def weight_shape(module: Any) -> tuple[int, ...]:
    """[out_features, in_features], however the weight is stored."""
    transposed = _classes.is_transposed(module)
    if not parametrize.is_parametrized(module, "weight"):
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight):
            return tuple(weight.shape[::-1] if transposed else weight.shape)
    return (module.nf, module.nx) if transposed else (module.out_features, module.in_features)


def obstacle(layer: Layer) -> str | None:
    """Why the layer cannot run in FP8, whatever the filter says."""
    if layer.parents and all(bypasses_child(type(p), child) for p, child in layer.parents):
        parent = _classes.original_class(layer.parents[0][0])
        return f"{parent.__name__} reads its weight without calling it"
    return _weight_obstacle(layer.module) or _forward_obstacle(layer.module)


def default_exclusion(module: nn.Module, name: str) -> str | None:
    """Why the layer is left alone when there is no filter."""
    if min(weight_shape(module)) < SMALLEST_DIMENSION:
        return f"a dimension is under {SMALLEST_DIMENSION}"
    if is_adapter(name):
        return "it is a PEFT adapter matrix"
    return None


def is_adapter(name: str) -> bool:
    return not _adapter_names().isdisjoint(name.split("."))


def large_enough(module: nn.Module, name: str) -> bool:
    """A `filter_fn` that takes the default choice, less the layers too small to gain on a GPU.

    It keeps a weight of N by K if N·K / (N + K) is at least 1024, as for 2048 by 2048. That bound
    is calculated from an H100's rates, and has not been measured.
    """
    if _classes.known_base(type(module)) is None or default_exclusion(module, name):
        return False
    rows, columns = weight_shape(module)
    return rows * columns >= SMALLEST_PAYING_SIZE * (rows + columns)


def _weight_obstacle(module: nn.Module) -> str | None:
    weights = stored_weights(module)
    if not weights or len(weight_shape(module)) != 2:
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
    if _classes.has_foreign_forward(module) and not (
        isinstance(module, Converted) and _classes.wraps_class_forward(module)
    ):
        return "its forward is replaced on the instance"
    cls = _classes.original_class(module)
    if issubclass(cls, Converted) or _classes.inherits_gemm(cls):
        return None
    if not _classes.calls_functional_linear(cls):
        return "its own forward is not known to call super().forward or F.linear on its weight"
    if parametrize.is_parametrized(module, "weight"):
        return "its own forward calls F.linear on a parametrized weight"
    return None


def _adapter_names() -> set[str]:
    """The attributes under which PEFT's methods keep their adapters."""
    names = {"lora_A", "lora_B"}
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        for method in tuners.BaseTunerLayer.__subclasses__():
            names.update(method.adapter_layer_names)
    return names
