"""The activations that the MLP's kernels compute, and how to recognise one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

import torch.nn.functional as F
from torch import fx, nn

from torchfp8._conversion import families
from torchfp8._conversion.fusion import trace
from torchfp8._nn import stand_in
from torchfp8._nn.patterns import Assumption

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
    if not isinstance(node, fx.Node) or not node.op.startswith("call"):
        return None
    if (squared := _squared_relu_of(node)) is not None:
        return Activation("relu2"), squared
    if len(node.args) != 1:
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
        child = holder.__dict__.get(attribute, holder._modules.get(attribute))
        return runs_only_forward(child, cls) and all(each(child) for each in own.assumptions)

    return Activation(own.name, [is_unchanged])


def runs_only_forward(module: object, cls: type[nn.Module]) -> TypeGuard[nn.Module]:
    """Whether a call of `module` runs the forward of `cls`, and no other code."""
    if type(module) is not cls or not isinstance(module, nn.Module):
        return False
    return stand_in.runs_only_forward(module)


def _computed_by(module: nn.Module) -> Activation | None:
    forward: Callable[..., object] = type(module).forward
    if (families.home_of(forward), getattr(forward, "__qualname__", None)) == _NEW_GELU:
        return Activation("gelu_tanh", [trace.same_forward(module)])
    path = next(trace.traces_of(module), None)
    if path is None or path.conditions:
        return None
    calls = [node for node in path.graph.nodes if node.op.startswith("call")]
    found = applied_by(path.output, module)
    if found is None or found[1].op != "placeholder" or len(calls) > 1 + (found[0].name == "relu2"):
        return None
    return Activation(found[0].name, [*path.assumptions, *found[0].assumptions])


def _squared_relu_of(node: fx.Node) -> fx.Node | None:
    inner, *rest = node.args or (None,)
    is_square = (trace.operation_of(node), rest) in (("square", []), ("pow", [2]), ("mul", [inner]))
    if not (is_square and isinstance(inner, fx.Node) and trace.operation_of(inner) == "relu"):
        return None
    is_plain = (
        inner.op.startswith("call") and len(inner.args) == 1 and not any(inner.kwargs.values())
    )
    return inner.args[0] if is_plain and not node.kwargs else None  # type: ignore[return-value]


def _name_of_function(function: object) -> str | None:
    if isinstance(function, partial):
        return None if function.args else _name_of_call(function.func, function.keywords)
    return _name_of_call(function, {})


def _name_of_call(function: object, keywords: Mapping[str, object]) -> str | None:
    if function is F.silu:
        return None if keywords.get("inplace") else "silu"
    approximate = keywords.get("approximate", "none")
    return _GELUS.get(approximate) if function is F.gelu and isinstance(approximate, str) else None
