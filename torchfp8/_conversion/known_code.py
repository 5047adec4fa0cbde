"""The code that is known to change no tensor without raising its version: Note [Shared casts]."""

import types
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeVar

from torch import nn

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

# transformers' families whose modelling files have been read. A test reads the installed ones.
FAMILIES = (
    *("llama", "llama4", "mistral", "ministral", "mixtral", "smollm3", "granite", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
    *("gemma", "gemma2", "gemma3", "phi", "phi3", "olmo", "olmo2", "olmo3", "olmoe"),
    *("cohere", "cohere2", "deepseek_v3", "glm4", "glm4_moe", "starcoder2", "stablelm"),
    *("opt", "falcon", "gpt2", "gptj", "gpt_neo", "gpt_neox", "t5", "bart", "whisper"),
    *("bert", "roberta", "xlm_roberta", "distilbert", "vit", "dinov2", "clip", "siglip"),
    *("exaone4", "helium", "nemotron", "granitemoe", "glm", "ernie4_5", "seed_oss", "apertus"),
    *("arcee", "phimoe", "deepseek_v2", "mllama", "mt5", "mbart", "electra", "siglip2"),
)
MODELLING_FILES = frozenset(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES)
# Of their classes, those with these endings share casts. The others only run in between.
SHARING_KINDS = ("Attention", "Attention2", "MLP", "FFN", "GatedActDense", "Layer", "Block")

_FORWARDS = MODELLING_FILES | {
    *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear")),
    "torch.nn.modules.normalization",
    "torch.nn.modules.sparse",
    "transformers.activations",
    "transformers.pytorch_utils",
    "transformers.integrations.moe",
    "peft.tuners.lora.layer",
    "peft.tuners.lora.dora",
    "torchfp8._conversion.classes",
    "torchfp8._nn.attention",
    "torchfp8._nn.linear",
}
# Packages whose decorators and hooks only move tensors between ranks, note them, or pick a kernel.
_WRAPPERS = ("transformers.utils.", "torch.utils._contextlib", "kernels._internals.layer.")
_HOOKS = (
    "torch.distributed.tensor.",
    "torch.distributed.fsdp.",
    "torch._dynamo.",
    "transformers.utils.output_capturing",
    "torchfp8.",
)

_vouched: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def allow_shared_casts(cls: ModuleClass) -> ModuleClass:
    """Lets the FP8 layers that `cls.forward` calls on one tensor cast it once. Also a decorator.

    You vouch that this forward, with all that it calls, changes no layer's input unseen: by an
    in-place collective, through `.data` or `.numpy()`, or in a kernel of your own. torch's in-place
    operators are seen. Call it before `convert_to_float8`. It covers subclasses that inherit the
    forward, and no other forward that later takes its place.

    Example:
        @torchfp8.allow_shared_casts
        class Attention(nn.Module): ...
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls is a {type(cls).__name__}. Pass a subclass of torch.nn.Module.")
    _vouched.add(cls.forward)
    return cls


def is_vouched(cls: type[nn.Module]) -> bool:
    return cls.forward in _vouched


def shares_by_table(cls: type[nn.Module]) -> bool:
    if cls.forward is nn.Sequential.forward:
        return True
    return cls.__name__.endswith(SHARING_KINDS) and home_of(cls.forward) in MODELLING_FILES


def is_known_forward(forward: Callable[..., object]) -> bool:
    return home_of(forward) in _FORWARDS


@lru_cache(maxsize=1024)
def home_of(function: Callable[..., object]) -> str | None:
    """The module whose code this is, under known decorators. A patch cannot copy that."""
    if not isinstance(function, types.FunctionType):
        return None
    home = function.__globals__.get("__name__", "")
    if home.startswith(_WRAPPERS) and hasattr(function, "__wrapped__"):
        return home_of(function.__wrapped__)
    return home


def is_known_hook(hook: object) -> bool:
    """torch's parallel styles wrap a function that may be the user's, so closures count too."""
    while isinstance(hook, (partial, types.MethodType)):
        hook = hook.func if isinstance(hook, partial) else hook.__func__
    if not isinstance(hook, types.FunctionType):
        return False
    held = (cell.cell_contents for cell in hook.__closure__ or ())
    return hook.__globals__.get("__name__", "").startswith(_HOOKS) and all(
        is_known_hook(each) for each in held if callable(each) and not isinstance(each, nn.Module)
    )
