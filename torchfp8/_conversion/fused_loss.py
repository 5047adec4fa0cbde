"""`fuse_loss=True`: finds transformers' language models, and swaps the class of those it knows."""

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from torchfp8._conversion import classes, families
from torchfp8._nn.causal_lm import ModelStandIn, head_obstacle, without_logits
from torchfp8._nn.linear import Float8Linear
from torchfp8._torch_compat import constant_to_dynamo, set_while_tracing

_LOSSES = "transformers.loss.loss_utils"
# The functions that the fused loss stands for.
_LOSS_CODE = (
    (_LOSSES, "ForCausalLMLoss"),
    (_LOSSES, "fixed_cross_entropy"),
    ("torch.nn.functional", "cross_entropy"),
)


class FusedLoss(nn.Module):
    """A language model that, in training and given labels, computes no logits."""

    lm_head: nn.Linear
    #: Whether its latest training call with labels did so, and whether one has been compiled to.
    _float8_loss_ran = _float8_loss_traced = False
    #: Whether its caller reads no logits in evaluation either.
    _float8_loss_only = False


def plan(model: nn.Module, warnings: list[str]) -> list[nn.Module]:
    """The language models whose loss `fuse_loss=True` leaves fused."""
    found, fused = list(_outermost_pretrained(model)), fused_in(model)
    if not found:
        warnings.append(
            f"fuse_loss found no transformers model in this {type(model).__name__}. Call "
            "torchfp8.linear_cross_entropy in place of its head and its loss."
        )
    for each in found:
        if each in fused:
            continue
        if reason := _forward_obstacle(each) or _call_obstacle(each):
            warnings.append(_unfused_warning(classes.original_class(each).__name__, reason))
        else:
            classes.rebased(type(each), _fused_class)  # It may refuse a subclass.
            fused.append(each)
    return fused


def apply(model: nn.Module, fused: Sequence[nn.Module]) -> None:
    """Fuses the loss of these models, and of no other."""
    for module in set(fused_in(model)).difference(fused):
        classes.swap(module, classes.unswapped)
        for name in ("_float8_loss_ran", "_float8_loss_traced"):
            vars(module).pop(name, None)
    for module in fused:
        classes.swap(module, _fused_class)
        head = module.lm_head
        if isinstance(head, Float8Linear) and head.recipe.history is not None:
            # The fused loss records no amaxes, so evaluation would scale by stale ones.
            head._float8.set_recipe(replace(head.recipe, history=None), head.weight.device)


def fused_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, FusedLoss)]


def heads(model: nn.Module) -> dict[object, bool]:
    """Each fused model's head, and whether the fused loss has run in its place."""
    return {x.lm_head: bool(x._float8_loss_ran or x._float8_loss_traced) for x in fused_in(model)}


def forget_runs(model: nn.Module) -> None:
    for module in fused_in(model):
        vars(module).pop("_float8_loss_ran", None)


def spare_logits_in_evaluation(trainer: Any) -> None:
    """No event tells a callback whether an evaluation wants logits, but `prediction_step` is told.

    A trainer with its own step or loss may read the logits whatever it is told, so it keeps them.
    """
    stock = sys.modules["transformers.trainer"].Trainer
    is_stock = all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(stock, name)
        for name in ("prediction_step", "compute_loss")
    )
    if is_stock and fused_in(trainer.model):
        trainer.prediction_step = functools.partial(_prediction_step, trainer.prediction_step)


def _prediction_step(
    step: Callable[..., object],
    model: nn.Module,
    inputs: object,
    prediction_loss_only: bool,
    *args: object,
    **kwargs: object,
) -> object:
    fused = fused_in(model) if prediction_loss_only else []
    try:
        for module in fused:
            vars(module)["_float8_loss_only"] = True
        return step(model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        for module in fused:
            vars(module).pop("_float8_loss_only", None)


def _outermost_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    """A model inside another of transformers' is given no labels."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(module, modeling.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_pretrained(child)


def _forward_obstacle(model: nn.Module) -> str | None:
    owner = next(x for x in classes.original_class(model).__mro__ if "forward" in vars(x))
    family = families.family_of(owner)
    if not (family and family.fuses_loss and families.is_language_model(owner)):
        return "torchfp8 does not know how its forward computes the loss"
    return "its forward is replaced on the instance" if classes.has_foreign_forward(model) else None


def _call_obstacle(model: nn.Module) -> str | None:
    """What can also change after conversion, so each call asks again."""
    losses = sys.modules[_LOSSES]
    if model.loss_function is not losses.ForCausalLMLoss:
        return "it has its own loss_function"
    called = losses.ForCausalLMLoss, losses.fixed_cross_entropy, losses.nn.functional.cross_entropy
    for function, (home, name) in zip(called, _LOSS_CODE, strict=True):
        if not (isinstance(function, types.FunctionType) and _is_defined_as(function, home, name)):
            return f"{home}.{name} is patched"
    return head_obstacle(cast(nn.Module, model.lm_head))


@constant_to_dynamo
def _is_defined_as(function: types.FunctionType, home: str, name: str) -> bool:
    """`functools.wraps` copies a function's name and module, but not its code's or its globals."""
    return (function.__globals__["__name__"], function.__code__.co_name) == (home, name)


def _unfused_warning(name: str, reason: str) -> str:
    return f"fuse_loss leaves {name} to compute all its logits: {reason}."


@constant_to_dynamo
def _warn_unfused(name: str, reason: str) -> bool:
    warnings.warn(_unfused_warning(name, reason), stacklevel=2)
    return True


@functools.cache
def _fused_class(cls: type[nn.Module]) -> type:
    if issubclass(cls, FusedLoss):
        return cls
    position = list(inspect.signature(cls.forward).parameters).index("labels") - 1
    known = cls.forward

    def forward(self: FusedLoss, *args: object, **kwargs: object) -> object:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        # A user's wrapper on the instance still calls this once fusion is off.
        can_fuse = labels is not None and isinstance(self, FusedLoss)
        if can_fuse and (self.training or self._float8_loss_only):
            reason = _call_obstacle(self) if cls.forward is known else "its forward is patched"
            if not torch.compiler.is_dynamo_compiling():
                vars(self)["_float8_loss_ran"] = reason is None
            elif reason is None:
                set_while_tracing(self, "_float8_loss_traced")
            if reason is None:
                return without_logits(
                    cls.forward(ModelStandIn(self, self.lm_head), *args, **kwargs)
                )
            _warn_unfused(cls.__name__, reason)
        return cls.forward(self, *args, **kwargs)

    return classes.with_forward(cls, FusedLoss, forward, blank_fused_loss)


def blank_fused_loss(original: type) -> object:
    return object.__new__(_fused_class(original))
