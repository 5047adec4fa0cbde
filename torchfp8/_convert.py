"""Converts a model's linear layers in place."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from torchfp8._conversion import (
    adapters,
    classes,
    coverage,
    fused_loss,
    scaling_state,
    sharing,
    storing,
)
from torchfp8._conversion.fusion import forwards as fusion
from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import Filter, as_patterns, is_wanted, obstacle, skipped_by
from torchfp8._conversion.sites import Site, converted_sites, sites
from torchfp8._nn.grouped import recipe_for_experts
from torchfp8._nn.linear import Converted
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state.site_state import Cohort, SiteState, attribute_for, states_of
from torchfp8._torch_compat import hooks_around, remove_forward_hook
from torchfp8.distributed import _parallel

Model = TypeVar("Model", bound=nn.Module)


def convert_to_float8(
    model: Model,
    recipe: str | Recipe = "tensorwise",
    *,
    filter_fn: Filter | None = None,
    fsdp_all_gather: bool = False,
    fuse: bool = False,
    skip: str | Iterable[str] = (),
    fuse_loss: bool = False,
    store_frozen: bool = False,
    experts: bool = False,
) -> Model:
    """Makes the linear layers of `model` compute in FP8, in place, and returns `model`.

    Modules and parameters stay the same objects, and `state_dict()` does not change.
    `torchfp8.summary(model)` shows what was converted, and why the rest was not.

    Args:
        recipe: A preset's name or a `Recipe`. Layers that are already converted switch to it.
        filter_fn: Called with each layer that can convert and its name. It replaces the default
            choice, which leaves out vocabulary heads, routers, PEFT adapter matrices and layers
            with a dimension under 16. Layers that it rejects stay as they are.
        fsdp_all_gather: Whether FSDP2 gathers the weights as FP8.
        fuse: Whether norms and MLPs run fused with the casts around them, and save less.
        skip: More layers to keep in high precision, or to return to it. Each pattern is a dotted
            part of a name or a glob, such as "k_proj" or "layers.0.*", and must match something.
        fuse_loss: Whether a transformers language model, in training and given labels, computes
            its loss with `linear_cross_entropy`. It then returns no logits.
        store_frozen: Whether converted weights that need no gradient are kept as FP8 alone, in half
            the memory. `state_dict()` then has their dequantized values.
        experts: Whether a mixture's experts that are held as 3-D parameters convert too. Under
            "tensorwise" and "delayed" they take "rowwise". `filter_fn` is not asked about them.

    Example:
        model = torchfp8.convert_to_float8(model, "rowwise", fuse=True)
        model(batch).loss.backward()
    """
    chosen = as_recipe(recipe)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}. Pass a function of (module, name), or None.")
    flags = {"fsdp_all_gather": fsdp_all_gather, "store_frozen": store_frozen, "experts": experts}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}. Pass True or False.")
    found, patterns = sites(model), as_patterns(skip)
    skipped = skipped_by(patterns, model, found)
    possible = [site for site in found if site not in skipped and not obstacle(site)]
    selected = [site for site in possible if is_wanted(site, filter_fn, experts)]
    _parallel.check(model, selected, fsdp_all_gather)
    if returning := [site for site in found if site in skipped and site.state is not None]:
        _restore(model, returning)
    if not selected:
        warnings.warn(
            f"No layer of this {type(model).__name__} was converted to FP8. "
            "print(torchfp8.summary(model)) gives the reasons.",
            stacklevel=2,
        )
    is_first_conversion = all(site.state is None for site in found)
    for site in selected:
        _convert(site, chosen)
    if selected and is_first_conversion:
        coverage.warn_if_much_is_left(model, found, skipped, patterns)
    if fuse_loss or fused_loss.heads(model):  # As with `fuse`, a later call leaves it on.
        fused_loss.remove(model)
        fused_loss.install(model)
    cohort = Cohort()
    for _, state in converted_sites(model):
        state.join(cohort)
        state.asked_to_fuse |= bool(fuse)
    if store_frozen:
        storing.store_frozen(model, selected)
    # A fused loss centres its weight, which takes the high-precision values. A stored weight is
    # gathered as the FP8 that it is.
    heads = fused_loss.heads(model)
    uncast = {x for x in selected if x.module in heads or storing.stored_weight(x) is not None}
    _parallel.prepare(model, [x for x in selected if x not in uncast], fsdp_all_gather)
    _parallel.prepare(model, [x for x in selected if x in uncast], fsdp_all_gather=False)
    sharing.remove(model)
    if fuse:
        fusion.fuse(model)
    sharing.install(model)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8` in place, and returns `model`.

    Example:
        train(torchfp8.convert_to_float8(model))
        torchfp8.convert_from_float8(model)
        torch.save(model, "plain.pt")  # It loads without torchfp8.
    """
    found = sites(model)
    _restore(model, [site for site in found if site.state is not None])
    sharing.remove(model)
    fusion.unfuse(model)
    fused_loss.remove(model)
    for site in found:
        scaling_state.drop_unused_histories(site)
        for parent, _ in site.parents:
            remove_forward_hook(parent, _block_fast_path)
    return model


def _restore(model: nn.Module, converted: list[Site]) -> None:
    """Returns these sites to high precision, or raises and changes nothing."""
    for site in converted:
        _check_restorable(site)
        storing.check_restorable(site)
    _parallel.check_restorable(model, converted)
    _parallel.prepare(model, converted, fsdp_all_gather=False)
    for site in converted:
        storing.restore(site)
        state = vars(site.module).pop(attribute_for(site.parameter))
        state.join(Cohort())
        for module in (site.module, *site.owners()):
            if not _has_converted_site(module):
                classes.swap(module, classes.unswapped)


def _has_converted_site(module: nn.Module) -> bool:
    adapter = adapters.adapter_for(type(module))
    children = map(module.get_submodule, adapter.children if adapter else ())
    return any(map(states_of, (module, *children)))


def _convert(site: Site, given: Recipe) -> None:
    recipe = recipe_for_experts(given) if site.role is Role.EXPERT else given
    state, device = site.state, site.stored_weights()[0].device
    if state is None:
        for module in (site.module, *site.owners()):
            classes.swap(module, adapters.converted_class)
        state = SiteState(recipe, device)
        setattr(site.module, attribute_for(site.parameter), state)
        scaling_state.take_up_unused_histories(site, state)
    elif state.recipe != recipe:
        state.set_recipe(recipe, device)
    if site.role is Role.EXPERT:
        state.replaced_recipe = None if recipe is given else given.name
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
