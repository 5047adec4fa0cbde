"""Converts a model's linear layers in place."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from torchfp8._conversion import classes as _classes
from torchfp8._conversion import fusion as _fusion
from torchfp8._conversion.sites import (
    Layer,
    default_exclusion,
    linear_layers,
    obstacle,
    stored_weights,
)
from torchfp8._nn.linear import Converted
from torchfp8._nn.projection import ATTRIBUTE, Projection
from torchfp8._recipe import Recipe, as_recipe
from torchfp8.distributed import _parallel

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def convert_to_float8(
    model: Model,
    recipe: str | Recipe = "tensorwise",
    *,
    filter_fn: Filter | None = None,
    fsdp_all_gather: bool = False,
    fuse: bool = False,
) -> Model:
    """Makes the linear layers of `model` compute in FP8, in place, and returns `model`.

    Modules and parameters stay the same objects, and `state_dict()` does not change.
    `torchfp8.summary(model)` shows what was converted, and why the rest was not.

    Args:
        recipe: A preset's name or a `Recipe`. Layers that are already converted switch to it.
        filter_fn: Called with each layer that can convert and its name. It replaces the default
            choice, which leaves out PEFT adapter matrices and layers with a dimension under 16.
            Layers that it rejects stay as they are.
        fsdp_all_gather: Whether FSDP2 gathers the weights as FP8.
        fuse: Whether norms and SwiGLU MLPs hand their results to the next layer's cast.
    """
    chosen = as_recipe(recipe)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}. Pass a function of (module, name), or None.")
    layers = [layer for layer in linear_layers(model) if _is_selected(layer, filter_fn)]
    _parallel.check(model, {layer.names[0]: layer.module for layer in layers}, fsdp_all_gather)
    if not layers:
        warnings.warn(
            f"No layer of this {type(model).__name__} was converted to FP8. "
            "print(torchfp8.summary(model)) gives the reasons.",
            stacklevel=2,
        )
    for layer in layers:
        _convert(layer, chosen)
    _parallel.prepare(model, [layer.module for layer in layers], fsdp_all_gather)
    _fusion.prepare(model, fuse)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8` in place, and returns `model`."""
    layers = [layer for layer in linear_layers(model) if isinstance(layer.module, Converted)]
    for layer in layers:
        _check_restorable(layer)
    _parallel.check_restorable(model)
    _fusion.restore(model)
    _parallel.restore(model)
    for layer in layers:
        _classes.from_float8(layer.module)
        delattr(layer.module, ATTRIBUTE)
        for parent, _ in layer.parents:
            for key in _fast_path_blockers(parent):
                del parent._forward_pre_hooks[key]
    return model


def _is_selected(layer: Layer, filter_fn: Filter | None) -> bool:
    if obstacle(layer):
        return False
    if filter_fn is None:
        return not any(default_exclusion(layer.module, name) for name in layer.names)
    return all(filter_fn(layer.module, name) for name in layer.names)


def _convert(layer: Layer, recipe: Recipe) -> None:
    module = layer.module
    fresh = Projection(recipe, stored_weights(module)[0].device)
    if not isinstance(module, Converted):
        _classes.to_float8(module)
        setattr(module, ATTRIBUTE, fresh)
    elif module.recipe != recipe:
        # The projection itself stays, as monitors and parallel styles hold on to it.
        module._float8.recipe, module._float8.amax_state = recipe, fresh.amax_state
    for parent, _ in layer.parents:
        if isinstance(parent, nn.TransformerEncoderLayer) and not _fast_path_blockers(parent):
            parent.register_forward_pre_hook(_block_fast_path)


def _check_restorable(layer: Layer) -> None:
    name, cls = layer.names[0] or "the model", _classes.original_class(layer.module)
    if issubclass(cls, Converted):
        raise TypeError(
            f"{name} is a {cls.__name__}, which has no high-precision class to return to. "
            "Derive it from nn.Linear and use convert_to_float8."
        )
    if _classes.has_foreign_forward(layer.module):
        raise ValueError(
            f"the forward of {name} was replaced after conversion, and may hold the FP8 one. "
            "Remove it first, with `del layer.forward`."
        )


def _block_fast_path(module: nn.Module, args: object) -> None:
    """In eval, an encoder layer without hooks runs one fused kernel and calls no submodule."""


def _fast_path_blockers(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if hook is _block_fast_path]
