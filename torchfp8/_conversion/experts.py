"""Recognises the modules that hold experts as 3-D parameters, and says which of them convert."""

import inspect
import sys

from torch import nn
from torch.nn.utils import parametrize

from torchfp8._conversion.families import home_of
from torchfp8._nn.experts import (
    Llama4ExpertsForward,
    RedirectedExpertsForward,
    RegisteredExpertsForward,
)
from torchfp8._nn.linear import Converted

_REGISTRY = "transformers.integrations.moe"
_LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts.forward")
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
    weights = dict(module._parameters)
    if parametrize.is_parametrized(module):
        originals = module.get_submodule("parametrizations").named_children()
        weights |= {name: next(each.parameters(recurse=False), None) for name, each in originals}
    if not (stacks := [name for name, x in weights.items() if _is_stack(x)]):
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


def has_default_gate(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether it computes `act_fn(gate) * up` from the two halves of one projection."""
    if forward_for(cls) is RegisteredExpertsForward:
        default = sys.modules[_REGISTRY]._default_apply_gate
        return bool(module.has_gate) and getattr(cls, "_apply_gate", None) is default
    return forward_for(cls) is Llama4ExpertsForward


def _is_stack(weight: nn.Parameter | None) -> bool:
    if weight is None or nn.parameter.is_lazy(weight):
        return False
    return weight.dim() == 3 and min(weight.shape[1:]) > 1


def _inherits_registered_forward(cls: type) -> bool:
    return any(home_of(vars(base).get("forward")) == _REGISTRY for base in cls.__mro__)
