"""Keeps a converted policy and its reference alike, in TRL's trainers.

These trainers learn from small differences between log-probabilities, which FP8 in only one of the
two models would swamp. TRL loads the reference itself, and a model cannot see its trainer. So the
first model that is converted, or unpickled so, gives every Trainer a callback, idle for others.
"""

import copy
import gc
import inspect
import itertools
import pkgutil
import warnings
import weakref
from collections.abc import Iterator
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS

from torchfp8._apply import convert, convert_back
from torchfp8._conversion.fused_loss import spare_logits_in_evaluation
from torchfp8._conversion.names import without_wrappers
from torchfp8._conversion.plan import usual_recipe
from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import Site, converted_sites, sites
from torchfp8._conversion.storing import ORIGIN, stored_weight
from torchfp8._nn.stored import replace_frozen
from torchfp8._recipe import PRESETS
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.stored import store, stored_like

# Where TRL keeps a model that it compares the policy with.
_REFERENCES, _TEACHERS = ("ref_model", "teacher_model"), "teacher_models"
# DPO and KTO cache the reference's log-probabilities on disk, under a hash of its weights.
_CACHE_KEY = "_precompute_model_hash"
_CODES = torch.float8_e4m3fn

_trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()


class Float8References(TrainerCallback):
    """The callback that every Trainer gets."""

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        if (trainer := trainer_calling(self)) is not None:
            _trainers.add(trainer)
            policy = cast(nn.Module, trainer.model)
            if converted_sites(policy) or ORIGIN in vars(_unwrapped(policy)):
                _follow_policy(trainer, replaces_tensorwise=True)

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        """This is the first event after another callback could have converted the model."""
        trainer = trainer_calling(self)
        if trainer is None or not isinstance(trainer, _SeesReferences):
            return
        trainer.__class__ = type(trainer).__bases__[-1]
        key = getattr(trainer, _CACHE_KEY, None)
        if key is not None and not key.endswith(_arithmetic_of(trainer.model)):
            raise ValueError(
                "the reference's log-probabilities were computed before the model was converted. "
                "Convert it before the trainer's constructor, or pass that a Float8Callback."
            )
        _warn_if_tokens_share_scales(trainer)


class _SeesReferences:
    """TRL loads, shards and even runs its reference after the last event of its constructor."""

    model: nn.Module
    args: object

    def __setattr__(self, name: str, value: object) -> None:
        if name == _CACHE_KEY and value is not None:
            value = f"{value} {_arithmetic_of(self.model)}"
        elif name == _TEACHERS and isinstance(value, dict):
            value = _Teachers(self.model, value)
        is_fixed = name == "ref_model" and not getattr(self.args, "sync_ref_model", False)
        super().__setattr__(name, _alike_if_reference(self.model, name, value, is_fixed))


class _Teachers(dict[object, object]):
    def __init__(self, policy: nn.Module, teachers: dict[object, object]) -> None:
        self.policy = policy
        for key, teacher in teachers.items():
            self[key] = teacher

    def __setitem__(self, key: object, teacher: object) -> None:
        super().__setitem__(key, _alike_if_reference(self.policy, "teacher_model", teacher))


def notice_conversion(model: nn.Module, takes_default: bool) -> None:
    """Of either direction. With `takes_default`, nobody has chosen the recipe that it got."""
    for trainer in _trainers:
        policy = trainer.model
        if policy is not None and not set(policy.modules()).isdisjoint(model.modules()):
            _follow_policy(trainer, replaces_tensorwise=takes_default)


def trainer_calling(callback: TrainerCallback) -> Trainer | None:
    """The trainer whose method has raised the event that `callback` is handling."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
        frame = frame.f_back
    return None


@cache
def watch_trainers() -> None:
    DEFAULT_CALLBACKS.append(Float8References)  # type: ignore[arg-type]
    # Those that exist already, as in `convert_to_float8(trainer.model)`.
    for each in gc.get_referrers(*_with_subclasses(Trainer)):
        if issubclass(type(each), Trainer) and hasattr(each, "callback_handler"):
            each.add_callback(Float8References)
            _trainers.add(each)


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    yield from itertools.chain.from_iterable(map(_with_subclasses, type.__subclasses__(cls)))


def _follow_policy(trainer: Trainer, replaces_tensorwise: bool) -> None:
    policy = cast(nn.Module, trainer.model)
    spare_logits_in_evaluation(trainer)
    if not compares_batches(trainer):
        return
    _round_as_with_adapters(policy)
    if replaces_tensorwise:
        replace_tensorwise(policy)
    if not isinstance(trainer, _SeesReferences):
        cls = type(trainer)
        trainer.__class__ = type(
            cls.__name__, (_SeesReferences, cls), {"__module__": cls.__module__}
        )
    for name in (*_REFERENCES, _TEACHERS):
        if name in vars(trainer):
            setattr(trainer, name, vars(trainer)[name])


def compares_batches(trainer: Trainer) -> bool:
    """Whether its loss may subtract what the model gave in different batches."""
    of_trl = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    return hasattr(trainer, "ref_model") or (bool(of_trl) and "SFTTrainer" not in of_trl)


def _alike_if_reference(
    policy: nn.Module, attribute: str, model: object, is_fixed: bool = False
) -> object:
    """A teacher is one only if it is the policy's own model, as in self-distillation.

    Only a reference that `is_fixed` can be stored: TRL moves the others toward the policy.
    """
    if attribute not in _REFERENCES or not isinstance(model, nn.Module):
        return model
    has_its_source = _source_of(model) == _source_of(policy) != ""
    if policy in model.modules() or not (attribute == "ref_model" or has_its_source):
        return model
    origin = vars(_unwrapped(policy)).get(ORIGIN) if has_its_source else None
    if origin and isinstance(model, PreTrainedModel) and any(map(_holds_codes, model.parameters())):
        load = pkgutil.resolve_name("torchfp8.hf:load")  # That package imports this module.
        options = {"config": model.config, "dtype": _unwrapped(policy).dtype, "frozen": False}
        model = load(origin[0], trust_remote_code=origin[1], **options).to(model.device)
    _convert_like(_unwrapped(model), policy, is_fixed)
    return model


def _holds_codes(weight: Tensor) -> bool:
    """TRL opens an FP8 checkpoint with `from_pretrained`, which keeps codes, or drops scales."""
    if type(weight) is not nn.Parameter or weight.is_meta or weight.dim() < 2 or not weight.numel():
        return False
    if weight.dtype == _CODES:
        return True
    fills_range = weight.max() >= torch.finfo(_CODES).max / 4
    return bool(fills_range) and weight.equal(weight.to(_CODES).to(weight.dtype))


def _warn_if_tokens_share_scales(trainer: _SeesReferences) -> None:
    for recipe in dict.fromkeys(state.recipe for _, state in converted_sites(trainer.model)):
        if recipe.output is not None and recipe.output.a.tile[0] != 1:
            warnings.warn(
                f"Under the recipe {recipe.name!r} a token's result depends on its batch, and "
                f"{type(trainer).__name__} learns from the difference between batches. Use "
                "'rowwise'.",
                stacklevel=2,
            )


def _arithmetic_of(model: nn.Module) -> str:
    def of_site(site: Site) -> object:
        stored = stored_weight(site)
        scaling = None if stored is None else stored.form.scaling
        return site.state and (
            site.state.recipe,
            site.state.fuse,
            site.state.is_stochastic,
            scaling,
        )

    return str({name: of_site(site) for name, site in _by_name(model).items()})


def _round_as_with_adapters(model: nn.Module) -> None:
    """Only one of the two may have adapters or hooks, and later casts amplify any difference."""
    for _, state in converted_sites(model):
        state.adds_residual = False


def _convert_like(reference: nn.Module, policy: nn.Module, stores: bool) -> None:
    """Gives each layer its namesake's recipe. A model with other names gets the usual one."""
    theirs, own = _by_name(policy), _by_name(reference)
    recipes = {name: x.state.recipe if x.state else None for name, x in theirs.items()}
    states = [site.state for site in sites(policy) if site.state is not None]
    if not states:
        if converted_sites(reference):
            convert_back(reference)
        return
    gathers = any(state.parallel.fp8_gather for state in states)
    # The rest is never returned to high precision, which would widen a stored weight.
    skip = [
        x.name for key, x in own.items() if x.state or x.role is Role.EXPERT if not recipes.get(key)
    ]
    for site in own.values():
        site.declined = None
    if recipes.keys().isdisjoint(own):
        convert(reference, usual_recipe(sites(policy)), fsdp_all_gather=gathers)
    for recipe in dict.fromkeys(filter(None, map(recipes.get, own))):
        chosen = [site for name, site in own.items() if recipes.get(name) == recipe]
        modules = {site.module for site in chosen}
        has_experts = any(site.role is Role.EXPERT for site in chosen)
        convert(
            reference,
            recipe,
            filter_fn=lambda module, _: module in modules,  # noqa: B023 (it is called at once)
            skip=skip,
            experts=has_experts or None,
            fsdp_all_gather=gathers,
        )
    convert(reference, fuse=states[0].fuse)
    for name in own.keys() & theirs.keys():
        _round_like(own[name], theirs[name], stores)
    if not stores and any(map(_is_stored_by_other_tiles, theirs.values())):
        warnings.warn(
            "The policy has weights that are stored under another recipe than it runs, which a "
            "reference that TRL moves cannot repeat. Store them under 'rowwise'.",
            stacklevel=2,
        )
    _round_as_with_adapters(reference)


def _is_stored_by_other_tiles(site: Site) -> bool:
    stored, gemm = stored_weight(site), site.state.recipe.output if site.state else None
    return stored is not None and gemm is not None and stored.form.scaling.tile != gemm.b.tile


def _round_like(site: Site, namesake: Site, stores: bool) -> None:
    """A stored weight keeps its scaling under any recipe, so no recipe would repeat its bytes."""
    stored, weight = stored_weight(namesake), site.module._parameters.get(site.parameter)
    if site.state is None or namesake.state is None:
        return
    if stored is None:
        site.state.is_stochastic = namesake.state.is_stochastic
        return
    if type(weight) is not nn.Parameter or weight.shape != stored.form.shown_shape:
        return
    if not stores:
        if site.state.is_stochastic:  # Each step's cast would draw other codes than storing did.
            weight.detach().copy_(store(weight, stored.form))
        return
    if type(stored) is Float8Tensor and stored.dtype == weight.dtype:  # Not a shard.
        values = copy.deepcopy(stored_like(stored, weight.detach()).detach()).to(weight.device)
    else:
        values = store(weight, stored.form)
    replace_frozen(site.module, site.parameter, values)


def replace_tensorwise(model: nn.Module) -> None:
    """It is the default elsewhere, so a layer that has it may never have been given it."""
    default = PRESETS["tensorwise"]
    if modules := {x.module for x in sites(model) if x.state and x.state.recipe == default}:
        convert(model, PRESETS["rowwise"], filter_fn=lambda module, _: module in modules)


def _by_name(model: nn.Module) -> dict[str, Site]:
    inner = _unwrapped(model)
    modules = dict(inner.named_modules(remove_duplicate=False))
    return {without_wrappers(site.name, modules): site for site in sites(inner)}


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of PEFT, DeepSpeed and the like, which add to its layers' names."""
    return next((x for x in model.modules() if isinstance(x, PreTrainedModel)), model)


def _source_of(model: nn.Module) -> str:
    return getattr(getattr(model, "config", None), "name_or_path", "")
