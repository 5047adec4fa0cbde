"""Converts a model's linear layers in place."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from torchfp8._conversion import adapters, classes, fused_loss, sharing
from torchfp8._conversion.fusion import forwards as fusion
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import Site, converted_sites, sites
from torchfp8._nn.linear import Converted
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state.site_state import Cohort, SiteState, attribute_for
from torchfp8._torch_compat import hooks_around, remove_forward_hook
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
    fuse_loss: bool = False,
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
        fuse_loss: Whether a transformers language model, in training and given labels, computes
            its loss with `linear_cross_entropy`. It then returns no logits.

    Example:
        model = torchfp8.convert_to_float8(model, "rowwise", fuse=True)
        model(batch).loss.backward()
    """
    chosen = as_recipe(recipe)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}. Pass a function of (module, name), or None.")
    if not isinstance(fsdp_all_gather, bool):
        raise TypeError(f"fsdp_all_gather is {fsdp_all_gather!r}. Pass True or False.")
    selected = [site for site in sites(model) if _is_selected(site, filter_fn)]
    _parallel.check(model, selected, fsdp_all_gather)
    if not selected:
        warnings.warn(
            f"No layer of this {type(model).__name__} was converted to FP8. "
            "print(torchfp8.summary(model)) gives the reasons.",
            stacklevel=2,
        )
    for site in selected:
        _convert(site, chosen)
    fused_loss.remove(model)
    if fuse_loss:
        fused_loss.install(model)
    cohort = Cohort()
    for _, state in converted_sites(model):
        state.join(cohort)
    # A fused loss centres its weight, which takes the high-precision values.
    heads = fused_loss.heads(model)
    _parallel.prepare(model, [x for x in selected if x.module not in heads], fsdp_all_gather)
    _parallel.prepare(model, [x for x in selected if x.module in heads], fsdp_all_gather=False)
    sharing.remove(model)
    if fuse:
        fusion.fuse(model)
    sharing.install(model)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8` in place, and returns `model`."""
    converted = [site for site, _ in converted_sites(model)]
    for site in converted:
        _check_restorable(site)
    _parallel.check_restorable(model, converted)
    sharing.remove(model)
    fusion.unfuse(model)
    fused_loss.remove(model)
    _parallel.prepare(model, converted, fsdp_all_gather=False)
    for site in converted:
        classes.swap(site.module, classes.unswapped)
        delattr(site.module, attribute_for(site.parameter))
        for parent, _ in site.parents:
            remove_forward_hook(parent, _block_fast_path)
    return model


def _is_selected(site: Site, filter_fn: Filter | None) -> bool:
    if obstacle(site):
        return False
    if filter_fn is None:
        return not default_exclusion(site)
    return all(filter_fn(site.module, name) for name in site.module_names)


def _convert(site: Site, recipe: Recipe) -> None:
    state, device = site.state, site.stored_weights()[0].device
    if state is None:
        classes.swap(site.module, adapters.converted_class)
        setattr(site.module, attribute_for(site.parameter), SiteState(recipe, device))
    elif state.recipe != recipe:
        state.set_recipe(recipe, device)
    for parent, _ in site.parents:
        is_encoder = isinstance(parent, nn.TransformerEncoderLayer)
        if is_encoder and _block_fast_path not in hooks_around(parent):
            parent.register_forward_pre_hook(_block_fast_path)


def _check_restorable(site: Site) -> None:
    name, cls = site.name or "the model", classes.original_class(site.module)
    if issubclass(cls, Converted):
        raise TypeError(
            f"{name} is a {cls.__name__}, which has no high-precision class to return to. "
            "Derive it from nn.Linear and use convert_to_float8."
        )
    if classes.has_foreign_forward(site.module):
        raise ValueError(
            f"the forward of {name} was replaced after conversion, and may hold the FP8 one. "
            "Remove it first, with `del layer.forward`."
        )


def _block_fast_path(module: nn.Module, args: object) -> None:
    """In eval, an encoder layer without hooks runs one fused kernel and calls no submodule."""
