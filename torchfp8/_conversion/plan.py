"""Decides all that a conversion will do. It reads the model, and changes nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from torch import nn

from torchfp8._conversion import adapters, classes, coverage, fused_loss, sharing, storing
from torchfp8._conversion.fusion import swap as fusion
from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import (
    BY_EXPERTS,
    BY_FILTER,
    BY_SKIP,
    Filter,
    default_exclusion,
    obstacle,
    passes,
    skipped_by,
)
from torchfp8._conversion.sites import Site, sites
from torchfp8._nn.grouped import recipe_for_experts
from torchfp8._nn.linear import Converted
from torchfp8._recipe import PRESETS, Recipe
from torchfp8._state.site_state import states_of


@dataclass(frozen=True)
class Features:
    """True turns one on, False turns it off, and None keeps what the model has."""

    fsdp_all_gather: bool | None = None
    fuse: bool | None = None
    fuse_loss: bool | None = None
    experts: bool | None = None
    store_frozen: bool | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            if not isinstance(flag := getattr(self, each.name), bool | None):
                raise TypeError(f"{each.name} is {flag!r}. Pass True or False, or leave it out.")


@dataclass
class Plan:
    #: The sites that the call takes, each with its new recipe, or None if it keeps its own.
    recipes: dict[Site, Recipe | None] = field(default_factory=dict)
    #: For each of the model's sites, why later calls leave it in high precision, or None.
    declined: dict[Site, str | None] = field(default_factory=dict)
    returning: list[Site] = field(default_factory=list)
    #: The sites that `store_frozen=True` was asked for: why each stays as it is, or None.
    storing: dict[Site, str | None] = field(default_factory=dict)
    #: Those of them that it stores now, each with its recipe.
    to_store: dict[Site, Recipe] = field(default_factory=dict)
    unstoring: list[Site] = field(default_factory=list)
    #: Whether FSDP2 gathers each as FP8.
    gathers: dict[Site, bool] = field(default_factory=dict)
    #: The language models whose loss is fused afterwards.
    fused_losses: list[nn.Module] = field(default_factory=list)
    #: The classes whose layers share casts, where they are not fused.
    sharing: set[type] = field(default_factory=set)
    #: None fuses the family table's classes, and True also what a trace recognises.
    fuse: bool | None = None
    #: Whether earlier calls gave parts of the model different values of it, which they keep.
    keeps_fuse: bool = False
    fusions: fusion.Fusions = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def make_plan(
    model: nn.Module,
    recipe: Recipe | None,
    filter_fn: Filter | None,
    skip: Sequence[str] | None,
    features: Features,
) -> Plan:
    """`skip` adds to the earlier calls' patterns, and None forgets those."""
    plan, found = Plan(), sites(model)
    skipped = skipped_by(skip or (), model, found)
    usual = recipe or usual_recipe(found) or PRESETS["tensorwise"]
    is_first = all(site.state is None for site in found)
    for site in found:
        forgets = skip is None and site.declined == BY_SKIP
        declined = BY_SKIP if site in skipped else None if forgets else site.declined
        is_taken = not (declined == BY_SKIP or obstacle(site))
        if is_taken and site.role is Role.EXPERT:
            if features.experts is not None:
                declined = None if features.experts else BY_EXPERTS
            # A filter is not shown experts, so a later call that has one leaves them as they are.
            is_asked = features.experts or filter_fn is None or is_first
            excluded = site.state is None and default_exclusion(site, bool(features.experts))
            is_taken = bool(is_asked) and not (declined or excluded)
        elif is_taken and filter_fn is not None:
            is_taken = passes(site, filter_fn)
            declined = None if is_taken or site.state else BY_FILTER
        elif is_taken and site.state is None:
            is_taken = not (declined or default_exclusion(site))
        plan.declined[site] = declined
        if is_taken:
            plan.recipes[site] = recipe if site.state else usual
        elif site.state and declined in (BY_SKIP, BY_EXPERTS):
            plan.returning.append(site)
    check_restorable(plan.returning)
    in_fp8 = ({site for site in found if site.state} - {*plan.returning}) | {*plan.recipes}
    for site in plan.recipes:
        for module in (site.module, *site.owners()):
            classes.rebased(type(module), adapters.converted_class)  # It may refuse a subclass.
    plan.sharing = sharing.plan(model) if in_fp8 else set()

    if not plan.recipes:
        plan.warnings.append(
            f"No layer of this {type(model).__name__} was converted to FP8. "
            "print(torchfp8.summary(model)) gives the reasons."
        )
    elif is_first:
        is_skipped = {site for site in found if plan.declined[site] in (BY_SKIP, BY_EXPERTS)}
        plan.warnings += coverage.warnings_of(model, found, plan.recipes, is_skipped, skip or ())
    _plan_features(plan, model, in_fp8, features)
    return plan


def usual_recipe(found: Sequence[Site]) -> Recipe | None:
    """What most of the converted layers have. Experts count last, as they may take another."""
    converted = [(site.role, site.state.recipe) for site in found if site.state is not None]
    dense = [recipe for role, recipe in converted if role is not Role.EXPERT]
    counts = Counter(dense or [recipe for _, recipe in converted])
    return max(counts, key=counts.__getitem__, default=None)


def recipe_taken(site: Site, given: Recipe) -> Recipe:
    return recipe_for_experts(given) if site.role is Role.EXPERT else given


def check_restorable(converted: Sequence[Site]) -> None:
    """Raises if one of these cannot return to high precision."""
    for site in converted:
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
        storing.check_restorable(site)


def _has_fusion_off(part: nn.Module) -> bool:
    return {state.fuse for module in part.modules() for state in states_of(module)} == {False}


def _plan_features(plan: Plan, model: nn.Module, in_fp8: set[Site], features: Features) -> None:
    if features.fuse_loss:
        plan.fused_losses = fused_loss.plan(model, plan.warnings)
    elif features.fuse_loss is None:
        plan.fused_losses = fused_loss.fused_in(model)
    heads = {each.lm_head for each in plan.fused_losses}
    earlier = {site.state.fuse for site in in_fp8 if site.state}
    plan.keeps_fuse = features.fuse is None and len(earlier) > 1
    plan.fuse = earlier.pop() if features.fuse is None and len(earlier) == 1 else features.fuse
    if plan.fuse is False and features.fuse is None:  # The first release's sites did not record it.
        plan.fuse = any(isinstance(module, fusion.Fused) for module in model.modules())
    if plan.fuse is not False:
        modules = {module for site in in_fp8 for module in (site.module, *site.owners())}
        said = plan.warnings if features.fuse else []
        plan.fusions = fusion.plan(model, modules, bool(plan.fuse), said)
    for part in filter(_has_fusion_off, model.modules()) if plan.keeps_fuse else ():
        for module in part.modules():
            plan.fusions.pop(module, None)
    if features.store_frozen:
        recipes = {site: site.state.recipe for site in plan.recipes if site.state}
        recipes |= {site: recipe_taken(site, new) for site, new in plan.recipes.items() if new}
        plan.storing = storing.plan(model, recipes, heads, plan.warnings)
        plan.to_store = {site: recipes[site] for site, reason in plan.storing.items() if not reason}
    stored = {site for site in plan.recipes if storing.stored_weight(site) is not None}
    if features.store_frozen is False:
        plan.unstoring = list(plan.recipes)
        for site in stored:
            storing.check_restorable(site)
        stored = set()
    stored |= plan.to_store.keys()

    # A fused loss centres its weight, which takes the high-precision values. A stored weight is
    # gathered as the FP8 that it is. Any other site that has no setting follows the model.
    old_heads = fused_loss.heads(model)
    usual = any(site.state.parallel.fp8_gather for site in in_fp8 if site.state)
    for site in plan.recipes:
        gathers = features.fsdp_all_gather
        if gathers is None:
            had_choice = site.module not in old_heads and storing.stored_weight(site) is None
            gathers = site.state.parallel.fp8_gather if site.state and had_choice else usual
        plan.gathers[site] = gathers and site.module not in heads and site not in stored
