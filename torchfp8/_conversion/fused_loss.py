"""`fuse_loss=True`: finds transformers' language models, and swaps the class of those it knows."""

import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from torchfp8._conversion import classes, known_code
from torchfp8._nn.causal_lm import ModelStandIn, head_obstacle, without_logits
from torchfp8._nn.linear import Float8Linear

# Forwards that have been read. Each passes its head's output to `self.loss_function`, perhaps
# scaled or soft-capped, and otherwise only returns it. A test reads the installed ones.
_CAUSAL = """
    Apertus Arcee Bloom CodeGen Cohere Cohere2 Dbrx DeepseekV2 DeepseekV3 Ernie4_5 Ernie4_5_Moe
    Exaone4 Falcon FalconH1 Gemma Gemma2 Gemma3 Gemma3n Gemma4 Glm Glm4 Glm4Moe GPTBigCode GPTJ
    GPTNeo GPTNeoX GptOss Granite GraniteMoe GraniteMoeHybrid Helium HunYuanDenseV1 HunYuanMoEV1
    Jamba Lfm2 Lfm2Moe Llama Llama4 MiniMax MiniMaxM2 Ministral Ministral3 Mistral Mixtral Mpt
    NanoChat Nemotron Olmo Olmo2 Olmo3 Olmoe OPT Phi Phi3 Phimoe Qwen2 Qwen2Moe Qwen3 Qwen3_5
    Qwen3_5Moe Qwen3Moe Qwen3Next SeedOss SmolLM3 StableLm Starcoder2
"""
_MULTIMODAL = "Gemma3 Llava Mistral3 Qwen2_5_VL Qwen3_5 Qwen3VL"
KNOWN_MODELS = frozenset(
    ["GPT2LMHeadModel"]
    + [f"{name}ForCausalLM" for name in _CAUSAL.split()]
    + [f"{name}ForConditionalGeneration" for name in _MULTIMODAL.split()]
)
_LOSSES = "transformers.loss.loss_utils"


class FusedLoss(nn.Module):
    """A language model that, in training and given labels, computes no logits."""

    lm_head: nn.Linear


def install(model: nn.Module) -> None:
    found = list(_outermost_pretrained(model))
    if not found:
        warnings.warn(
            f"fuse_loss found no transformers model in this {type(model).__name__}. Call "
            "torchfp8.linear_cross_entropy in place of its head and its loss.",
            stacklevel=3,
        )
    for each in found:
        if reason := _forward_obstacle(each) or _call_obstacle(each):
            _warn_unfused(classes.original_class(each).__name__, reason)
            continue
        classes.swap(each, _fused_class)
        head = each.lm_head
        if isinstance(head, Float8Linear) and head.recipe.history is not None:
            # The fused loss records no amaxes, so evaluation would scale by stale ones.
            head._float8.set_recipe(replace(head.recipe, history=None), head.weight.device)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedLoss):
            classes.swap(module, classes.unswapped)


def heads(model: nn.Module) -> set[nn.Module]:
    return {module.lm_head for module in model.modules() if isinstance(module, FusedLoss)}


def _outermost_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    """A model inside another of transformers' is given no labels."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(module, modeling.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_pretrained(child)


def _forward_obstacle(model: nn.Module) -> str | None:
    forward = classes.original_class(model).forward
    is_transformers = (known_code.home_of(forward) or "").startswith("transformers.models.")
    if not is_transformers or forward.__qualname__.removesuffix(".forward") not in KNOWN_MODELS:
        return "torchfp8 does not know how its forward computes the loss"
    return "its forward is replaced on the instance" if classes.has_foreign_forward(model) else None


def _call_obstacle(model: nn.Module) -> str | None:
    """What can also change after conversion, so each call asks again."""
    if model.loss_function is not sys.modules[_LOSSES].ForCausalLMLoss:
        return "it has its own loss_function"
    return head_obstacle(cast(nn.Module, model.lm_head))


def _warn_unfused(name: str, reason: str) -> bool:
    warnings.warn(f"fuse_loss leaves {name} to compute all its logits: {reason}.", stacklevel=2)
    return True


@functools.cache
def _fused_class(cls: type[nn.Module]) -> type:
    if issubclass(cls, FusedLoss):
        return cls
    position = list(inspect.signature(cls.forward).parameters).index("labels") - 1
    warn = torch.compiler.assume_constant_result(_warn_unfused)  # So it breaks no graph.

    # The Trainer reads the signature, and `save_pretrained` the name.
    @functools.wraps(cls.forward)
    def forward(self: FusedLoss, *args: object, **kwargs: object) -> object:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if self.training and labels is not None:
            reason = _call_obstacle(self)
            if reason is None:
                return without_logits(
                    cls.forward(ModelStandIn(self, self.lm_head), *args, **kwargs)
                )
            warn(cls.__name__, reason)
        return cls.forward(self, *args, **kwargs)

    # Dynamo limits the compilations of each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    made = classes.subclass(cls, cls.__name__, (FusedLoss, cls), blank_fused_loss)
    made.__module__, made.forward = cls.__module__, forward
    return made


def blank_fused_loss(original: type) -> object:
    return object.__new__(_fused_class(original))
