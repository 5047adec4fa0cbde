"""An MLP: as one Function where nothing else needs to see its layers, and otherwise one by one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._nn.linear import Conv1DForward, ConvertedLinear, Float8Linear
from torchfp8._nn.norm import are_plain, report_for
from torchfp8._nn.projection import begin_call, held_weight, is_dtensor, reused_weight
from torchfp8._recipe import Recipe
from torchfp8._state.shared_casts import scope_of
from torchfp8._state.site_state import Call
from torchfp8._tensor.float8_tensor import Float8Tensor, is_written
from torchfp8._tensor.operand import Operand, casts_for
from torchfp8._torch_compat import hooks_around, opaque_to_dynamo, register_opaque

Layer = Callable[[Tensor], Tensor]

_LINEAR_FORWARD, _CONV1D_FORWARD = Float8Linear.forward, Conv1DForward.forward


class Formula(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or without `up`, `down(activation(gate(x)))`."""

    #: Gate and up; or one layer, which gives both side by side if `packed`.
    first: Sequence[Layer]
    down: Layer | None
    activation: str  # "silu", "gelu" or "gelu_tanh"
    packed: bool
    up_runs_first: bool
    saves_fp8: bool  # If the recipes allow it. Without it, the layers run one by one.


def mlp(module: nn.Module, x: Tensor, formula: Formula, recipe: Recipe | None) -> Tensor:
    """`recipe` is that of an autocast."""
    layers = [each for each in (*formula.first, formula.down) if _is_only_its_gemm(each)]
    if formula.saves_fp8 and len(layers) == len(formula.first) + 1 and are_plain(x):
        weights = [_matrix_of(layer) for layer in layers]
        if _fit_one_function(weights, formula):
            return _as_one_function(x, layers, weights, formula)
    # The order decides what each layer's dropout draws.
    order = -1 if formula.up_runs_first else 1
    outputs = [layer(x) for layer in formula.first[::order]][::order]
    hidden = _activate(module, outputs, formula, recipe)
    del outputs
    return hidden if formula.down is None else formula.down(hidden)


def _is_only_its_gemm(layer: object) -> TypeGuard[ConvertedLinear]:
    """Whether a call of `layer` would run its projection in FP8, and no other code."""
    if not isinstance(layer, ConvertedLinear) or "forward" in layer.__dict__:
        return False
    forward = type(layer).forward
    return (
        (forward is _LINEAR_FORWARD or forward is _CONV1D_FORWARD)
        and not list(hooks_around(layer))
        and "weight" in layer._parameters  # A parametrization's is computed each time it is read.
        and not is_written(layer.weight)
        and layer._float8.observer is None
        and layer._float8.recipe_in_effect() is not None
    )


def _matrix_of(layer: ConvertedLinear) -> Tensor:
    return layer.weight.t() if type(layer).forward is _CONV1D_FORWARD else layer.weight


def _fit_one_function(weights: list[Tensor], formula: Formula) -> bool:
    if not all(type(x) in (Tensor, nn.Parameter, Float8Tensor) for x in weights):
        return False
    if formula.packed:
        return weights[0].shape[0] % 2 == 0
    return weights[0].shape == weights[-2].shape


def _as_one_function(
    x: Tensor, layers: list[ConvertedLinear], weights: list[Tensor], formula: Formula
) -> Tensor:
    records = torch.is_grad_enabled()
    calls: list[Call] = []
    of_inputs, of_weights, grad_inputs, followers = [], [], [], []
    has_gradient = False
    for layer, weight in zip(layers, weights, strict=True):
        state, is_down = layer._float8, len(calls) + 1 == len(layers)
        recipe = state.recipe_in_effect()
        assert recipe is not None
        state.mark_run()
        call, shared = begin_call(layer, state, recipe, x)
        grad_input = has_gradient if is_down else records and x.requires_grad
        of_input = None
        if shared is not None and not is_down:
            casts = casts_for(call.recipe, grad_input, records and weight.requires_grad)
            of_input = shared.operand(x, casts, call.delayed_amaxes)
        trains = weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
        if grad_input or (records and trains):
            has_gradient = True
            followers += [] if shared is None else [shared]
        calls.append(call)
        of_inputs.append(of_input)
        of_weights.append(reused_weight(state, recipe, call, weight, grad_input))
        grad_inputs.append(grad_input)

    arguments = (x, weights, [layer.bias for layer in layers], calls, of_inputs, of_weights)
    if any(isinstance(weight, Float8Tensor) for weight in weights):
        if torch.compiler.is_dynamo_compiling():
            register_opaque()
        output = _with_quantized_weights(
            *arguments, grad_inputs, formula.activation, formula.packed
        )
    else:
        output = _function(*arguments, formula.activation, formula.packed)
    for shared in followers:
        shared.follow_backward(output)
    return output


@opaque_to_dynamo
def _with_quantized_weights(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    calls: list[Call],
    of_inputs: list[Operand | None],
    of_weights: list[Operand | None],
    grad_inputs: list[bool],
    activation: str,
    packed: bool,
) -> Tensor:
    held = map(held_weight, weights, calls, grad_inputs)
    of_weights = [own or reused for own, reused in zip(held, of_weights, strict=True)]
    return _function(x, weights, biases, calls, of_inputs, of_weights, activation, packed)


def _function(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    calls: list[Call],
    of_inputs: list[Operand | None],
    of_weights: list[Operand | None],
    activation: str,
    packed: bool,
) -> Tensor:
    """The C++ Function: csrc/ops/autograd/mlp.cpp."""
    return ops._mlp.default(
        x,
        weights,
        biases,
        [call.recipe for call in calls],
        [call.delayed_amaxes for call in calls],
        [call.pending for call in calls],
        _end_to_end(of_inputs),
        _end_to_end(of_weights),
        ["none" if each is None else each.scaling or "" for each in of_weights],
        activation,
        packed,
        calls[0].compiling,
    )


def _end_to_end(operands: list[Operand | None]) -> list[object]:
    return [part for each in operands for part in (Operand() if each is None else each)[:-1]]


def _activate(
    module: nn.Module, outputs: list[Tensor], formula: Formula, recipe: Recipe | None
) -> Tensor:
    gate, up = outputs[0], outputs[1] if len(outputs) > 1 else None
    if up is not None and _are_sharded_alike(gate, up):
        shards: list[Any] = outputs  # DTensors, whose class takes seconds to import.
        local = _activate(module, [each.to_local() for each in shards], formula, recipe)
        layout = (shards[0].device_mesh, shards[0].placements)
        return type(shards[0]).from_local(local, *layout, shape=gate.shape, stride=gate.stride())
    fits = are_plain(gate, up) and gate.dim() > 0 and (up is None or up.shape == gate.shape)
    if not fits or (formula.packed and gate.shape[-1] % 2 != 0):
        return _in_torch(gate, up, formula)
    scope = None if torch.compiler.is_compiling() else scope_of(module)
    report = report_for(scope, gate.shape[-1] // (1 + formula.packed), recipe)
    hidden, amaxes = ops._activation.default(
        gate,
        up,
        formula.activation,
        formula.packed,
        formula.saves_fp8 and _saves_fp8(module),
        report,
    )
    if scope is not None:
        scope.give(hidden, report, amaxes)
    return hidden


def _saves_fp8(module: nn.Module) -> bool:
    """Unless a layer computes its weight's gradient in high precision."""
    states = [each._float8 for each in module.modules() if isinstance(each, ConvertedLinear)]
    recipes = [state.recipe_in_effect() for state in states]
    return bool(recipes) and all(x is not None and x.grad_weight is not None for x in recipes)


def _are_sharded_alike(gate: Tensor, up: Tensor) -> bool:
    """Whether they are DTensors, of which each rank has the same elements, whole."""
    if not (is_dtensor(gate) and is_dtensor(up) and gate.is_contiguous()):
        return False
    first, second = ((x.device_mesh, x.placements, x.shape) for x in (gate, up))  # type: ignore[attr-defined]
    return first == second and not any(each.is_partial() for each in first[1])


def _in_torch(gate: Tensor, up: Tensor | None, formula: Formula) -> Tensor:
    if formula.packed:
        gate, up = gate.chunk(2, dim=-1)
    if formula.activation == "silu":
        activated = F.silu(gate)
    else:
        activated = F.gelu(gate, approximate="none" if formula.activation == "gelu" else "tanh")
    return activated if up is None else activated * up
