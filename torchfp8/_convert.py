"""Converts a model's linear layers in place."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from torchfp8 import _fusion, _parallel
from torchfp8._linear import Float8Linear
from torchfp8._projection import Projection
from torchfp8._recipe import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def convert_to_float8(
    model: Model,
    recipe: str | Recipe = "tensorwise",
    *,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    fsdp_all_gather: bool = False,
    fuse: bool = False,
) -> Model:
    """Makes the linear layers of `model` compute in FP8, and returns `model`."""
    chosen = as_recipe(recipe)
    layers: dict[str, nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Float8Linear)
        and (filter_fn(module, name) if filter_fn else min(module.weight.shape) >= 16)
    }
    _parallel.check(model, layers, fsdp_all_gather)
    for module in layers.values():
        if getattr(module, "recipe", None) != chosen:
            module.__class__ = Float8Linear
            module._float8 = Projection(chosen, module.weight.device)  # type: ignore[assignment]
    _parallel.prepare(model, fsdp_all_gather)
    _fusion.prepare(model, fuse)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8`, and returns `model`."""
    _fusion.restore(model)
    _parallel.restore(model)
    for module in model.modules():
        if type(module) is Float8Linear:
            module.__class__ = nn.Linear  # type: ignore[assignment]
            del module._float8
    return model
