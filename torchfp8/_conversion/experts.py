"""Recognises the modules that hold experts as 3-D parameters, and says which of them convert."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from functools import lru_cache

from torch import nn
from torch.nn.utils import parametrize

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
_GROUPED_MM_NAMES = {"_grouped_mm", "grouped_mm"}
# How many calls deep a forward is searched for one of those.
_DEEPEST_HELPER = 4


def forward_for(cls: type[nn.Module]) -> type[Converted] | None:
    """The FP8 forward for an unconverted class, if it computes experts in a way that is known."""
    if _home_of(cls.forward) == _REGISTRY:
        return RegisteredExpertsForward
    if (_home_of(cls.forward), getattr(cls.forward, "__qualname__", None)) == _LLAMA4:
        return Llama4ExpertsForward
    calls_grouped_mm = _mentions_grouped_mm(cls, cls.forward)  # type: ignore[arg-type]
    return RedirectedExpertsForward if calls_grouped_mm else None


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


def _home_of(function: object) -> str | None:
    """The module whose code it is. `functools.wraps` changes `__module__`, but not this."""
    return getattr(function, "__globals__", {}).get("__name__")


def _inherits_registered_forward(cls: type) -> bool:
    return any(_home_of(vars(base).get("forward")) == _REGISTRY for base in cls.__mro__)


@lru_cache(maxsize=1024)
def _mentions_grouped_mm(cls: type, forward: object) -> bool:
    """By the names in the code of the forward, and of the methods and functions that it names."""
    reached = [forward]
    seen: set[types.FunctionType] = set()
    for _ in range(_DEEPEST_HELPER + 1):
        functions = {x for x in reached if isinstance(x, types.FunctionType)} - seen
        seen |= functions
        reached = []
        for function in functions:
            if (_home_of(function) or "").partition(".")[0] in ("torch", "torchfp8"):
                # Of torch's code only a decorator counts, and F.grouped_mm under another name.
                if function.__name__ in _GROUPED_MM_NAMES:
                    return True
                reached.append(getattr(function, "__wrapped__", None))
                continue
            names = set(_names_in(function.__code__))
            named = list(_named_by(function, names, cls))
            aliases = {x.__name__ for x in named if isinstance(x, types.BuiltinFunctionType)}
            if not _GROUPED_MM_NAMES.isdisjoint(names | aliases):
                return True
            reached += named
    return False


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _named_by(function: types.FunctionType, names: set[str], cls: type) -> Iterator[object]:
    """What those names may mean: globals, their modules' members, and the class's methods."""
    own = [function.__globals__[name] for name in names if name in function.__globals__]
    owners = (*(x for x in own if isinstance(x, (types.ModuleType, type))), *cls.__mro__)
    members = [vars(owner)[name] for owner in owners for name in names if name in vars(owner)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            own.append(cell.cell_contents)
    for each in (*own, *members):
        yield each.__func__ if isinstance(each, (staticmethod, classmethod)) else each
