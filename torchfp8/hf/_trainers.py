"""What Float8Callback needs of a trainer, which transformers does not show its callbacks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from transformers import Trainer, TrainerCallback

from torchfp8._conversion.names import without_wrappers
from torchfp8._conversion.plan import usual_recipe
from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import Site, sites
from torchfp8._convert import convert_to_float8
from torchfp8._recipe import PRESETS, Recipe

# Where TRL keeps a model that it compares the policy with.
REFERENCES = ("ref_model", "teacher_model")
# DPO and KTO cache the reference's log-probabilities on disk, under a hash of its weights.
CACHE_KEY = "_precompute_model_hash"
_PEFT_PREFIX = "base_model.model."


def trainer_calling(callback: TrainerCallback) -> Trainer | None:
    """The trainer whose method has raised the event that `callback` is handling."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
        frame = frame.f_back
    return None


def compares_batches(trainer: Trainer) -> bool:
    """Whether its loss may subtract what the model gave in different batches."""
    of_trl = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    return hasattr(trainer, "ref_model") or (bool(of_trl) and "SFTTrainer" not in of_trl)


def held_models(trainer: Trainer) -> Iterator[tuple[str, object]]:
    """What may be a reference, and under which of `REFERENCES`."""
    yield from ((name, getattr(trainer, name, None)) for name in REFERENCES)
    yield from (("teacher_model", x) for x in getattr(trainer, "teacher_models", {}).values())


def is_reference(policy: nn.Module, attribute: str, value: object) -> bool:
    """A teacher is one only if it is the policy's own model, as in self-distillation."""
    if attribute not in REFERENCES or not isinstance(value, nn.Module) or value is policy:
        return False
    return attribute == "ref_model" or _source_of(value) == _source_of(policy) != ""


@contextmanager
def intercepting_assignments(
    trainer: Trainer, intercept: Callable[[str, object], object]
) -> Iterator[None]:
    """TRL loads, shards and even runs its reference after the last event of its constructor."""
    original = type(trainer)

    def assign(self: Trainer, name: str, value: object) -> None:
        original.__setattr__(self, name, intercept(name, value))

    members = {"__setattr__": assign, "__module__": original.__module__}
    trainer.__class__ = type(original.__name__, (original,), members)
    try:
        yield
    finally:
        trainer.__class__ = original


def arithmetic_of(model: nn.Module) -> dict[str, Recipe | None]:
    return {name: x.state.recipe if x.state else None for name, x in _by_name(model).items()}


def convert_like(reference: nn.Module, policy: nn.Module) -> None:
    """Gives each layer its namesake's recipe. A model with other names gets the usual one."""
    recipes, own = arithmetic_of(policy), _by_name(reference)
    states = [site.state for site in sites(policy) if site.state is not None]
    gathers = any(state.parallel.fp8_gather for state in states)
    # The rest is never returned to high precision, which would widen a stored weight.
    skip = [
        x.name for key, x in own.items() if x.state or x.role is Role.EXPERT if not recipes.get(key)
    ]
    for site in own.values():
        site.declined = None
    if recipes.keys().isdisjoint(own):
        convert_to_float8(reference, usual_recipe(sites(policy)), fsdp_all_gather=gathers)
    for recipe in dict.fromkeys(filter(None, map(recipes.get, own))):
        chosen = [site for name, site in own.items() if recipes.get(name) == recipe]
        modules = {site.module for site in chosen}
        has_experts = any(site.role is Role.EXPERT for site in chosen)
        convert_to_float8(
            reference,
            recipe,
            filter_fn=lambda module, _: module in modules,  # noqa: B023 (it is called at once)
            skip=skip,
            experts=has_experts or None,
            fsdp_all_gather=gathers,
        )
    if states:
        convert_to_float8(reference, fuse=any(state.asked_to_fuse for state in states))


def replace_tensorwise(model: nn.Module) -> None:
    """It is the default elsewhere, so a layer that has it may never have been given it."""
    default = PRESETS["tensorwise"]
    if modules := {x.module for x in sites(model) if x.state and x.state.recipe == default}:
        convert_to_float8(model, "rowwise", filter_fn=lambda module, _: module in modules)


def _by_name(model: nn.Module) -> dict[str, Site]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        without_wrappers(site.name, modules).removeprefix(_PEFT_PREFIX): site
        for site in sites(model)
    }


def _source_of(model: nn.Module) -> str:
    return getattr(getattr(model, "config", None), "name_or_path", "")
