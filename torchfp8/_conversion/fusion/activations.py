"""The activations that the MLP's kernels compute, and how to recognise one."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import nn

from torchfp8._conversion import families
from torchfp8._conversion.fusion import trace
from torchfp8._conversion.fusion.trace import Formula
from torchfp8._nn.patterns import Assumption
from torchfp8._nn.stand_in import runs_only_forward

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
# Written out in operators, so that a trace does not name it.
_NEW_GELU = ("transformers.activations", "NewGELUActivation.forward")


class Activation(NamedTuple):
    name: str  # As the operators take it.
    #: Of the module that holds it.
    assumptions: Sequence[Assumption] = ()


def applied_by(formula: Formula, module: nn.Module) -> tuple[Activation, Formula] | None:
    """The activation that `formula`, in a trace of `module`, applies last, and what to."""
    match formula:
        case ("call", child, x, _) if held := held_by(module, child):
            return held, x
        case ("silu", x):
            return Activation("silu"), x
        case ("gelu", x):
            return Activation("gelu"), x
        case ("gelu", x, ("approximate", "tanh")):
            return Activation("gelu_tanh"), x
        case ("square", ("relu", x)) | ("pow", ("relu", x), 2):
            return Activation("relu2"), x
        case ("mul", ("relu", x), ("relu", again)) if x == again:
            return Activation("relu2"), x
    return None


def held_by(module: nn.Module, attribute: str) -> Activation | None:
    """What calling this attribute applies, if that is an activation and nothing else."""
    held = getattr(module, attribute, None)
    if not isinstance(held, nn.Module):
        if (name := _name_of_function(held)) is None:
            return None
        return Activation(name, [lambda x: _name_of_function(getattr(x, attribute, None)) == name])
    if (own := _computed_by(held)) is None:
        return None
    cls = type(held)

    def is_unchanged(holder: nn.Module) -> bool:
        child = holder.__dict__.get(attribute, holder._modules.get(attribute))
        is_same = type(child) is cls and runs_only_forward(child)
        return is_same and all(each(child) for each in own.assumptions)

    return Activation(own.name, [is_unchanged])


def _computed_by(module: nn.Module) -> Activation | None:
    forward = type(module).forward
    if (families.home_of(forward), getattr(forward, "__qualname__", None)) == _NEW_GELU:
        return Activation("gelu_tanh", [trace.same_forward(module)])
    path = next(trace.traces_of(module), None)
    if path is None or path.conditions:
        return None
    match applied_by(path.formula, module):
        case Activation(name, assumptions), ("input",):
            return Activation(name, [*path.assumptions, *assumptions])
    return None


def _name_of_function(function: object) -> str | None:
    keywords = {}
    if isinstance(function, partial) and not function.args:
        keywords, function = function.keywords, function.func
    if function is F.silu:
        return None if keywords.get("inplace") else "silu"
    return _GELUS.get(keywords.get("approximate", "none")) if function is F.gelu else None
