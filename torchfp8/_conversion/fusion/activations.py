"""The activations that the MLP's kernels compute, and how to recognise one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

import torch.nn.functional as F
from torch import fx, nn

from torchfp8._conversion import known_code
from torchfp8._conversion.fusion import trace
from torchfp8._conversion.fusion.trace import Assumption
from torchfp8._torch_compat import hooks_around

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
# Written out in operators, so that a trace does not name it.
_NEW_GELU = ("transformers.activations", "NewGELUActivation.forward")


class Activation(NamedTuple):
    name: str  # As the operators take it.
    #: Of the module that holds it.
    assumptions: Sequence[Assumption] = ()


def applied_by(node: object, module: nn.Module) -> tuple[Activation, fx.Node] | None:
    """The activation that `node`, in a trace of `module`, applies, and what to."""
    attribute, argument = trace.called(node)
    if attribute is not None:
        held = held_by(module, attribute)
        return (held, argument) if held and isinstance(argument, fx.Node) else None
    if not isinstance(node, fx.Node) or len(node.args) != 1:
        return None
    name, argument = _name_of_call(node.target, node.kwargs), node.args[0]
    return (Activation(name), argument) if name and isinstance(argument, fx.Node) else None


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
        child = getattr(holder, attribute, None)
        return runs_only_forward(child, cls) and all(each(child) for each in own.assumptions)

    return Activation(own.name, [is_unchanged])


def runs_only_forward(module: object, cls: type[nn.Module]) -> TypeGuard[nn.Module]:
    """Whether a call of `module` runs the forward of `cls`, and no other code."""
    if type(module) is not cls or not isinstance(module, nn.Module):
        return False
    return "forward" not in module.__dict__ and not list(hooks_around(module))


def _computed_by(module: nn.Module) -> Activation | None:
    forward: Callable[..., object] = type(module).forward
    if (known_code.home_of(forward), getattr(forward, "__qualname__", None)) == _NEW_GELU:
        return Activation("gelu_tanh", [trace.same_forward(module)])
    path = next(trace.traces_of(module), None)
    if path is None or path.conditions:
        return None
    calls = [node for node in path.graph.nodes if node.op.startswith("call")]
    found = applied_by(path.output, module) if len(calls) == 1 else None
    if found is None or found[1].op != "placeholder":
        return None
    return Activation(found[0].name, [*path.assumptions, *found[0].assumptions])


def _name_of_function(function: object) -> str | None:
    if isinstance(function, partial):
        return None if function.args else _name_of_call(function.func, function.keywords)
    return _name_of_call(function, {})


def _name_of_call(function: object, keywords: Mapping[str, object]) -> str | None:
    if function is F.silu:
        return None if keywords.get("inplace") else "silu"
    approximate = keywords.get("approximate", "none")
    return _GELUS.get(approximate) if function is F.gelu and isinstance(approximate, str) else None
