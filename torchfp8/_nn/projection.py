"""One FP8 projection: what every converted module calls in place of `F.linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfp8._native import ops
from torchfp8._recipe import Recipe
from torchfp8._state.site_state import Call, SiteState, text_for
from torchfp8._tensor.float8_tensor import Float8Tensor, is_written
from torchfp8._tensor.operand import CastSpec, Operand, casts_for, casts_of_call
from torchfp8._torch_compat import opaque_to_dynamo, register_opaque

HIGH_PRECISION = Recipe(None, None, None)


def project(
    state: SiteState,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    of_input: Operand | None = None,
) -> Tensor:
    """[..., K] @ [N, K].mT + bias, for the site that has `state`. `of_input` is a cast at hand."""
    recipe = None if is_written(weight) else state.recipe_in_effect()
    if recipe is None:
        if not state.parallel.gathers_fp8():
            return F.linear(input, weight, bias)
        recipe = HIGH_PRECISION  # F.linear would keep a gathered weight's values until backward.
    amaxes = pending = None
    if recipe is not HIGH_PRECISION:
        state.mark_run()
    if recipe.history is not None and not input.is_meta:
        amax_state = state.state_for(recipe.history, input.device)
        amaxes, pending = amax_state.begin_step(recipe.history), amax_state.pending
    own_history = recipe is state.recipe or recipe.history == state.recipe.history
    call = Call(
        text_for(recipe, [state]), amaxes, pending, torch.compiler.is_compiling(), own_history
    )

    if is_dtensor(input) or is_dtensor(weight):
        output = state.parallel.linear(input, weight, bias, recipe.history, call)
    else:
        of_weight = None
        if not call.compiling and state.reuse is not None:
            known = [] if amaxes is None else [amaxes]
            grad_input = torch.is_grad_enabled() and input.requires_grad
            of_weight = reused_weight([state], [weight], recipe, call.recipe, known, grad_input)
        if isinstance(input, Float8Tensor) or isinstance(weight, Float8Tensor):
            if torch.compiler.is_dynamo_compiling():
                register_opaque()
            output = quantized_linear(input, weight, bias, call, of_input, of_weight)
        else:
            output = linear(input, weight, bias, call, of_input, of_weight)

    if state.observer is not None and recipe is not HIGH_PRECISION:
        state.observer(recipe, amaxes, input, weight, output)
    return output


def reused_weight(
    states: list[SiteState],
    weights: list[Tensor],
    recipe: Recipe,
    text: str,
    delayed_amaxes: list[Tensor],
    grad_input: bool,
) -> Operand | None:
    """The casts of a weight or a stack, inside `reuse_weights`. `text` is the call's recipe."""
    if (reuse := states[0].reuse) is None or any(state.reuse is None for state in states):
        return None
    spec = casts_for(text, grad_input).weight
    return reuse.operand(weights, spec, recipe.history, delayed_amaxes)


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"  # Importing it takes seconds.


def operand_of(x: Tensor, needed: CastSpec) -> Operand | None:
    return x.operand(needed) if isinstance(x, Float8Tensor) else None


def held_operands(input: Tensor, weight: Tensor, call: Call) -> list[Operand | None]:
    """What the input and the weight hold for this call. None for one that is not quantized."""
    casts = casts_of_call(call.recipe, input, weight)
    return [operand_of(input, casts.input), operand_of(weight, casts.weight)]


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
        *arguments, *as_arguments(of_input), *as_arguments(of_weight), grad_is_cast
    )


def as_arguments(operand: Operand | None) -> tuple[object, str | None]:
    return (None, None) if operand is None else (operand[:-1], operand.scaling)
