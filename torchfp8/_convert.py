"""Converts a model's linear layers in place."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from torchfp8._linear import Float8Linear
from torchfp8._projection import Projection
from torchfp8._recipe import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def convert_to_float8(
    model: Model,
    recipe: str | Recipe = "tensorwise",
    *,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Makes the linear layers of `model` compute in FP8, and returns `model`."""
    chosen = as_recipe(recipe)
    for name, module in model.named_modules():
        if type(module) is nn.Linear and (filter_fn is None or filter_fn(module, name)):
            module.__class__ = Float8Linear
            module._float8 = Projection(chosen, module.weight.device)  # type: ignore[assignment]
    return model
