"""Carries out a conversion's plan, and undoes a conversion."""

import warnings
from collections.abc import Sequence

from torch import nn

from torchfp8._conversion import (
    adapters,
    classes,
    expert_lora,
    fused_loss,
    scaling_state,
    sharing,
    storing,
)
from torchfp8._conversion.fusion import swap as fusion
from torchfp8._conversion.plan import Features, Plan, check_restorable, make_plan, recipe_taken
from torchfp8._conversion.selection import Filter
from torchfp8._conversion.sites import Site, converted_sites, sites
from torchfp8._nn.experts import FUSED_GATE
from torchfp8._recipe import Recipe
from torchfp8._state.site_state import SiteGroup, SiteState, attribute_for, states_of
from torchfp8._torch_compat import hooks_around, remove_forward_hook
from torchfp8.distributed import _parallel


def convert(
    model: nn.Module,
    recipe: Recipe | None = None,
    filter_fn: Filter | None = None,
    skip: Sequence[str] | None = (),
    **features: bool | None,
) -> None:
    plan = make_plan(model, recipe, filter_fn, skip, Features(**features))
    _parallel.check(model, plan.gathers)
    _parallel.check_restorable(model, plan.returning)
    for message in plan.warnings:  # Before any change, since a warning may be an error.
        warnings.warn(message, stacklevel=3)
    storing.check_memory(plan.to_store, [*plan.returning, *plan.unstoring])
    _apply(model, plan)


def convert_back(model: nn.Module) -> None:
    found = sites(model)
    converted = [site for site in found if site.state is not None]
    check_restorable(converted)
    _parallel.check_restorable(model, converted)
    storing.check_memory({}, converted)
    _restore(model, converted)
    storing.restore_unbuilt(model)
    sharing.remove(model)
    fusion.unfuse(model)
    expert_lora.refresh(model)
    fused_loss.apply(model, [])
    for site in found:
        site.declined = None
        scaling_state.drop_unused_histories(site)
        for parent, _ in site.parents:
            remove_forward_hook(parent, _block_fast_path)


def _apply(model: nn.Module, plan: Plan) -> None:
    """Whatever can refuse has been asked."""
    _restore(model, plan.returning)
    for site, reason in plan.declined.items():
        site.declined = reason
    for site, recipe in plan.recipes.items():
        if recipe is not None:
            _convert(site, recipe)
    fused_loss.apply(model, plan.fused_losses)
    group, converted = SiteGroup(), converted_sites(model)
    for _, state in converted:
        state.join(group)
        state.fuse = state.fuse if plan.keeps_fuse else plan.fuse
    for site, reason in plan.storing.items():
        storing.store(site, reason)
    for site in plan.unstoring:
        storing.restore(site)
    for site, state in converted:
        state.notice_weight(site.module._parameters.get(site.parameter))
    sharing.remove(model)
    if plan.fuse is False:
        fusion.unfuse(model)
    fusion.fuse(plan.fusions)
    sharing.install(model, plan.sharing)
    expert_lora.refresh(model)
    _parallel.prepare(model, plan.gathers)


def _restore(model: nn.Module, converted: list[Site]) -> None:
    _parallel.prepare(model, dict.fromkeys(converted, False))
    for site in converted:
        storing.restore(site)
        state = vars(site.module).pop(attribute_for(site.parameter))
        state.join(SiteGroup())
        for module in (site.module, *site.owners()):
            if not _has_converted_site(module):
                classes.swap(module, classes.unswapped)
                vars(module).pop(FUSED_GATE, None)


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
