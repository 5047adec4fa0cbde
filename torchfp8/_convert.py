"""Converts a model's linear layers in place."""

import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Literal, TypeVar

from torch import nn

from torchfp8._apply import convert, convert_back
from torchfp8._conversion.selection import Filter, as_patterns
from torchfp8._conversion.sites import converted_sites
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state.site_state import SiteState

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
    that raises changes nothing. In TRL's trainers, the reference model follows the policy.

    Args:
        recipe: A preset's name or a `Recipe`. The default is "tensorwise".
        filter_fn: Called with each layer that can convert and its name. It replaces the default
            choice, which leaves out vocabulary heads, routers, PEFT adapter matrices, what the
            model keeps in fp32, a diffusion model's embedders, modulation and final projection,
            and layers with a dimension under 16. Layers that it rejects stay as they are.
        skip: More layers to keep in high precision, or to return to it. Each pattern is a dotted
            part of a name or a glob, such as "k_proj" or "layers.0.*", and must match something.
            False forgets the patterns of earlier calls.
        fsdp_all_gather: Whether FSDP2 gathers the weights as FP8.
        fuse: The decoder blocks of transformers' main families run fused unless this is False.
            True also fuses any norm or MLP whose arithmetic a trace recognises.
        fuse_loss: Whether a transformers language model, in training and given labels, computes
            its loss with `linear_cross_entropy`. It then returns no logits.
        experts: A mixture's stacked experts convert unless this is False. Under "tensorwise" and
            "delayed" they take "rowwise". `filter_fn` is not asked about them. True also takes
            your own modules with stacked weights whose names do not say "expert" or "moe".
        store_frozen: Whether converted weights that need no gradient are kept as FP8 alone, in half
            the memory. `state_dict()` then has their dequantized values.

    Example:
        model = torchfp8.convert_to_float8(model, "rowwise")
        model(batch).loss.backward()
    """
    chosen = None if recipe is None else as_recipe(recipe)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn is {filter_fn!r}. Pass a function of (module, name), or None.")
    trl = watch_trainers()
    takes_default = trl is not None and chosen is None and not converted_sites(model)
    convert(
        model,
        chosen,
        filter_fn,
        None if skip is False else as_patterns(skip),
        fsdp_all_gather=fsdp_all_gather,
        fuse=fuse,
        fuse_loss=fuse_loss,
        experts=experts,
        store_frozen=store_frozen,
    )
    if trl is not None:
        trl.notice_conversion(model, takes_default)
    return model


def convert_from_float8(model: Model) -> Model:
    """Undoes `convert_to_float8` in place, and returns `model`.

    Example:
        train(torchfp8.convert_to_float8(model))
        torchfp8.convert_from_float8(model)
        torch.save(model, "plain.pt")  # It loads without torchfp8.
    """
    trl = watch_trainers()
    convert_back(model)
    if trl is not None:
        trl.notice_conversion(model, takes_default=False)
    return model


def watch_trainers() -> ModuleType | None:
    """The Trainer takes seconds to import, so only a process that could run TRL waits for it."""
    could_run_trl = "transformers.modeling_utils" in sys.modules and importlib.util.find_spec("trl")
    if not (could_run_trl or "transformers.trainer" in sys.modules):
        return None
    from torchfp8 import _trl

    _trl.watch_trainers()
    return _trl


SiteState.on_unpickled = watch_trainers
