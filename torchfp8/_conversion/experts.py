"""Recognises the modules that hold stacks of experts' weights, and says which of them convert."""

import inspect
import re
import sys
from collections.abc import Mapping

from torch import nn
from torch.nn.utils import parametrize

from torchfp8._conversion.families import home_of
from torchfp8._conversion.fusion import activations
from torchfp8._nn.experts import Llama4ExpertsForward, RegisteredExpertsForward
from torchfp8._nn.linear import Converted
from torchfp8._nn.own_experts import RedirectedExpertsForward

#: Their weights have two dimensions or more, but enter no linear layer's GEMM.
NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)

_REGISTRY = "transformers.integrations.moe"
_LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward")
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_KNOWN_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"}
# These differ only in how they multiply. Another might also send tokens between ranks.
_KNOWN_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")


def forward_for(cls: type[nn.Module]) -> type[Converted] | None:
    """The FP8 forward for an unconverted class that has 3-D parameters, if those may be experts.

    A user's own class has its grouped GEMMs redirected, and `summary` says whether it made any.
    """
    if home_of(cls.forward) == _REGISTRY:
        return RegisteredExpertsForward
    if (home_of(cls.forward), getattr(cls.forward, "__qualname__", None)) == _LLAMA4:
        return Llama4ExpertsForward
    is_library = (home_of(cls.forward) or "").startswith(("torch.nn.", "transformers."))
    return None if is_library or _inherits_registered_forward(cls) else RedirectedExpertsForward


def stacks_of(module: nn.Module, cls: type[nn.Module]) -> tuple[list[str], bool]:
    """The names of its experts' weights, and whether they are [experts, in_features, out_features].

    `cls` is its original class. A user's module shows no layout until it runs.
    """
    weights = {} if isinstance(module, NOT_MATRICES) else dict(module._parameters)
    if parametrize.is_parametrized(module):
        originals = module.get_submodule("parametrizations").named_children()
        weights |= {name: next(each.parameters(recurse=False), None) for name, each in originals}
    if not (stacks := [name for name, x in weights.items() if _is_stack(x) and name != "bias"]):
        return [], False
    forward = forward_for(cls)
    if forward is RedirectedExpertsForward:
        return stacks, False
    if forward is None and not _inherits_registered_forward(cls):
        return [], False
    return stacks, bool(getattr(module, "is_transposed", True))


def obstacle(module: nn.Module, cls: type[nn.Module], parameter: str) -> str | None:
    """Why this is no variant that the FP8 forward repeats."""
    forward = forward_for(cls)
    if forward is None:
        return "its own forward replaces that of transformers' experts"
    if forward is RedirectedExpertsForward and parametrize.is_parametrized(module, parameter):
        return "its own forward calls the grouped GEMM on a parametrized weight"
    if forward is not RegisteredExpertsForward:
        return None
    options = inspect.signature(sys.modules[_REGISTRY].use_experts_implementation).parameters
    for name, option in options.items():
        is_flag = option.kind is option.KEYWORD_ONLY and name not in _KNOWN_FLAGS
        if is_flag and getattr(module, name, option.default) != option.default:
            return f"its experts set {name}, which torchfp8 does not know"
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if implementation not in _KNOWN_IMPLEMENTATIONS:
        return f"its experts run as {implementation!r}, which torchfp8 does not know"
    if not hasattr(module, "has_gate"):
        return "it lacks the flags of transformers' experts"
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    if parameter not in names or not all(hasattr(module, name) for name in names):
        return f"transformers' experts multiply by {names[0]} and down_proj"
    return None


def gate_of(module: nn.Module, cls: type[nn.Module]) -> tuple[str, Mapping[str, object]] | None:
    """What `FUSED_GATE` is to hold, if the operators compute its gate."""
    forward, own = forward_for(cls), getattr(cls, "_apply_gate", None)
    if forward is RegisteredExpertsForward and home_of(own) == _GPT_OSS:
        read = {"alpha": module.alpha, "limit": module.limit}
        return "silu alpha={alpha} limit={limit} up_offset=1 interleaved".format(**read), read
    if forward is RegisteredExpertsForward:
        if not module.has_gate or own is not sys.modules[_REGISTRY]._default_apply_gate:
            return None
    elif forward is not Llama4ExpertsForward:
        return None
    activation = activations.held_by(module, "act_fn")
    is_known = activation is not None and activation.name in ("silu", "gelu_tanh")
    return (activation.name, {"act_fn": module.act_fn}) if activation and is_known else None


def says_so(cls: type[nn.Module], names: list[str]) -> bool:
    """Whether the module is sure to be experts. Any other stack may be a table that is added."""
    is_named = re.search("expert|moe", " ".join([cls.__name__, *names]), re.IGNORECASE)
    return forward_for(cls) is not RedirectedExpertsForward or is_named is not None


def _is_stack(weight: nn.Parameter | None) -> bool:
    if weight is None or nn.parameter.is_lazy(weight):
        return False
    return weight.dim() >= 3 and min(weight.shape[-2:]) > 1


def _inherits_registered_forward(cls: type) -> bool:
    return any(home_of(vars(base).get("forward")) == _REGISTRY for base in cls.__mro__)
