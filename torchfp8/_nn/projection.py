"""One FP8 projection: what every converted module calls in place of `F.linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._recipe import Recipe
from torchfp8._state.shared_casts import SharedInput, scope_of
from torchfp8._state.site_state import Call, SiteState
from torchfp8._tensor.float8_tensor import Float8Tensor, is_written
from torchfp8._tensor.operand import CastSpec, Operand, casts_for, casts_of_call
from torchfp8._torch_compat import opaque_to_dynamo, register_opaque

HIGH_PRECISION = Recipe(None, None, None)


def project(
    module: nn.Module,
    state: SiteState,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """[..., K] @ [N, K].mT + bias, for the site of `module` that has `state`."""
    recipe = None if is_written(weight) else state.recipe_in_effect()
    if recipe is None:
        if not state.parallel.gathers_fp8():
            return F.linear(input, weight, bias)
        recipe = HIGH_PRECISION  # F.linear would keep a gathered weight's values until backward.
    else:
        state.mark_run()
    call, shared = begin_call(module, state, recipe, input)
    history, amaxes = recipe.history, call.delayed_amaxes

    if is_dtensor(input) or is_dtensor(weight):
        output = state.parallel.linear(input, weight, bias, history, call, shared)
    else:
        of_input = None
        if shared is not None:
            of_input = shared.operand(input, casts_of_call(call.recipe, input, weight), amaxes)
        grad_input = torch.is_grad_enabled() and input.requires_grad
        of_weight = reused_weight(state, recipe, call, weight, grad_input)
        if isinstance(input, Float8Tensor) or isinstance(weight, Float8Tensor):
            if torch.compiler.is_dynamo_compiling():
                register_opaque()
            output = quantized_linear(input, weight, bias, call, of_input, of_weight)
        else:
            output = linear(input, weight, bias, call, of_input, of_weight)

    if shared is not None:
        shared.follow_backward(output)
    if state.observer is not None and recipe is not HIGH_PRECISION:
        state.observer(recipe, amaxes, input, weight, output)
    return output


def begin_call(
    module: nn.Module, state: SiteState, recipe: Recipe, input: Tensor
) -> tuple[Call, SharedInput | None]:
    """Moves the site's history on, if `recipe` has one. Only the device of `input` is read."""
    history, compiling = recipe.history, torch.compiler.is_compiling()
    amax_state = amaxes = pending = None
    if history is not None and not input.is_meta:
        amax_state = state.state_for(history, input.device)
        amaxes, pending = amax_state.begin_step(history), amax_state.pending
    own_history = recipe is state.recipe or history == state.recipe.history
    call = Call(recipe.text, amaxes, pending, compiling, own_history)
    scope = None if compiling else scope_of(module)
    return call, None if scope is None else SharedInput(scope, amax_state, history)


def reused_weight(
    state: SiteState, recipe: Recipe, call: Call, weight: Tensor, grad_input: bool
) -> Operand | None:
    """The weight's casts inside `reuse_weights`. `grad_input` is whether that will be needed."""
    if call.compiling or state.reuse is None:
        return None
    spec = casts_for(call.recipe, grad_input).weight
    return state.reuse.operand(weight, spec, recipe.history, call.delayed_amaxes)


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"  # Importing it takes seconds.


def operand_of(x: Tensor, needed: CastSpec) -> Operand | None:
    return x.operand(needed) if isinstance(x, Float8Tensor) else None


def held_operands(input: Tensor, weight: Tensor, call: Call) -> list[Operand | None]:
    """What the input and the weight hold for this call. None for one that is not quantized."""
    casts = casts_of_call(call.recipe, input, weight)
    return [operand_of(input, casts.input), operand_of(weight, casts.weight)]


def held_weight(weight: Tensor, call: Call, grad_input: bool) -> Operand | None:
    return operand_of(weight, casts_for(call.recipe, grad_input).weight)


@opaque_to_dynamo
def quantized_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: Call,
    of_input: Operand | None,
    of_weight: Operand | None,
) -> Tensor:
    in_input, in_weight = held_operands(input, weight, call)
    return linear(input, weight, bias, call, in_input or of_input, in_weight or of_weight)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: Call,
    of_input: Operand | None,
    of_weight: Operand | None,
    grad_is_cast: bool = False,
) -> Tensor:
    """The C++ layer: csrc/ops/autograd/linear.h."""
    arguments = (
        input,
        weight,
        bias,
        call.recipe,
        call.delayed_amaxes,
        call.pending,
        call.compiling,
    )
    if of_input is None and of_weight is None and not grad_is_cast:
        return ops._linear.default(*arguments)
    return ops._linear.default(
        *arguments, *_as_arguments(of_input), *_as_arguments(of_weight), grad_is_cast
    )


def _as_arguments(operand: Operand | None) -> tuple[object, str | None]:
    return (None, None) if operand is None else (operand[:-1], operand.scaling)
