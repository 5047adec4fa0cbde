"""Converts a model's linear layers in place."""

import warnings
from collections.abc import Iterable
from typing import Literal, TypeVar

from torch import nn

from torchfp8._conversion import adapters, classes, fused_loss, scaling_state, sharing, storing
from torchfp8._conversion.fusion import forwards as fusion
from torchfp8._conversion.plan import Features, Plan, check_restorable, make_plan, recipe_taken
from torchfp8._conversion.selection import Filter, as_patterns
from torchfp8._conversion.sites import Site, converted_sites, sites
from torchfp8._nn.experts import FUSED_ACTIVATION
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state.site_state import Cohort, SiteState, attribute_for, states_of
from torchfp8._torch_compat import hooks_around, remove_forward_hook
from torchfp8.distributed import _parallel

Model = TypeVar("Model", bound=nn.Module)


def convert_to_float8(
    model: Model,
    recipe: str | Recipe | None = None,
    *,
    filter_fn: Filter | None = None,
    skip: str | Iterable[str] | Literal[False] = (),
    fsdp_all_gather: bool | None = None,
    fuse: bool | None = None,
    fuse_loss: bool | None = None,
    experts: bool | None = None,
    store_frozen: bool | None = None,
) -> Model:
    """Makes the linear layers of `model` compute in FP8, in place, and returns `model`.

    Modules and parameters stay the same objects, and `state_dict()` does not change.
    `torchfp8.summary(model)` shows what was converted, and why the rest was not. In a later call,
    an argument that is left out keeps what the model has, and False turns a feature off. A call
    that raises changes nothing.

    Args:
        recipe: A preset's name or a `Recipe`. The default is "tensorwise".
        filter_fn: Called with each layer that can convert and its name. It replaces the default
            choice, which leaves out vocabulary heads, routers, PEFT adapter matrices, what the
            model keeps in fp32, and layers with a dimension under 16. Layers that it rejects stay
            as they are.
        skip: More layers to keep in high precision, or to return to it. Each pattern is a dotted
            part of a name or a glob, such as "k_proj" or "layers.0.*", and must match something.
            False forgets the patterns of earlier calls.
        fsdp_all_gather: Whether FSDP2 gathers the weights as FP8.
        fuse: Whether norms and MLPs run fused with the casts around them, and save less.
        fuse_loss: Whether a transformers language model, in training and given labels, computes
            its loss with `linear_cross_entropy`. It then returns no logits.
        experts: Whether a mixture's experts that are held as 3-D parameters convert too. Under
            "tensorwise" and "delayed" they take "rowwise". `filter_fn` is not asked about them.
        store_frozen: Whether converted weights that need no gradient are kept as FP8 alone, in half
            the memory. `state_dict()` then has their dequantized values.

    Example:
        model = torchfp8.convert_to_float8(model, "rowwise", fuse=True)
        model(batch).loss.backward()
    """
    chosen = None if recipe is None else as_recipe(recipe)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}. Pass a function of (module, name), or None.")
    features = Features(fsdp_all_gather, fuse, fuse_loss, experts, store_frozen)
    plan = make_plan(
        model, chosen, filter_fn, None if skip is False else as_patterns(skip), features
    )
    _parallel.check(model, plan.gathers)
    _parallel.check_restorable(model, plan.returning)
    for message in plan.warnings:  # Before any change, since a warning may be an error.
        warnings.warn(message, stacklevel=2)
    _apply(model, plan)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8` in place, and returns `model`.

    Example:
        train(torchfp8.convert_to_float8(model))
        torchfp8.convert_from_float8(model)
        torch.save(model, "plain.pt")  # It loads without torchfp8.
    """
    found = sites(model)
    converted = [site for site in found if site.state is not None]
    check_restorable(converted)
    _parallel.check_restorable(model, converted)
    _restore(model, converted)
    sharing.remove(model)
    fusion.unfuse(model)
    fused_loss.apply(model, [])
    for site in found:
        site.declined = None
        scaling_state.drop_unused_histories(site)
        for parent, _ in site.parents:
            remove_forward_hook(parent, _block_fast_path)
    return model


def _apply(model: nn.Module, plan: Plan) -> None:
    """Whatever can refuse has been asked."""
    _restore(model, plan.returning)
    for site, reason in plan.declined.items():
        site.declined = reason
    for site, recipe in plan.recipes.items():
        if recipe is not None:
            _convert(site, recipe)
    fused_loss.apply(model, plan.fused_losses)
    cohort = Cohort()
    for _, state in converted_sites(model):
        state.join(cohort)
        if plan.fuse is not None:
            state.asked_to_fuse = plan.fuse
    for site, reason in plan.storing.items():
        storing.store(site, reason)
    for site in plan.unstoring:
        storing.restore(site)
    sharing.remove(model)
    if plan.fuse is False:
        fusion.unfuse(model)
    fusion.fuse(plan.fusions)
    sharing.install(model)
    _parallel.prepare(model, plan.gathers)


def _restore(model: nn.Module, converted: list[Site]) -> None:
    _parallel.prepare(model, dict.fromkeys(converted, False))
    for site in converted:
        storing.restore(site)
        state = vars(site.module).pop(attribute_for(site.parameter))
        state.join(Cohort())
        for module in (site.module, *site.owners()):
            if not _has_converted_site(module):
                classes.swap(module, classes.unswapped)
                vars(module).pop(FUSED_ACTIVATION, None)


def _has_converted_site(module: nn.Module) -> bool:
    adapter = adapters.adapter_for(type(module))
    children = map(module.get_submodule, adapter.children if adapter else ())
    return any(map(states_of, (module, *children)))


def _convert(site: Site, given: Recipe) -> None:
    recipe = recipe_taken(site, given)
    state, device = site.state, site.stored_weights()[0].device
    if state is None:
        for module in (site.module, *site.owners()):
            classes.swap(module, adapters.converted_class)
        state = SiteState(recipe, device)
        setattr(site.module, attribute_for(site.parameter), state)
        scaling_state.take_up_unused_histories(site, state)
    elif state.recipe != recipe:
        state.set_recipe(recipe, device)
    state.replaced_recipe = None if recipe is given else given.name
    for parent, _ in site.parents:
        is_encoder = isinstance(parent, nn.TransformerEncoderLayer)
        if is_encoder and _block_fast_path not in hooks_around(parent):
            parent.register_forward_pre_hook(_block_fast_path)


def _block_fast_path(module: nn.Module, args: object) -> None:
    """In eval, an encoder layer without hooks runs one fused kernel and calls no submodule."""
