"""One FP8 projection for all experts: what their modules call in place of a grouped GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfp8._native import ops
from torchfp8._nn.projection import HIGH_PRECISION, as_arguments, is_dtensor, operand_of
from torchfp8._recipe import PRESETS, Recipe, as_recipe
from torchfp8._state.site_state import Observer, SiteState, text_for
from torchfp8._tensor.float8_tensor import Float8Tensor, is_written
from torchfp8._tensor.operand import CastSpec, Operand, casts_for
from torchfp8._torch_compat import GROUPED_MMS, checkpoint_like, opaque_to_dynamo, register_opaque

_TENSORWISE, _ROWWISE = PRESETS["tensorwise"], PRESETS["rowwise"]

# A selective checkpoint that keeps torch's grouped GEMM keeps ours.
for _product in (ops._grouped_scaled_mm.default, ops._grouped_scaled_mm.one_gemm):
    checkpoint_like(_product, GROUPED_MMS[-1], lambda a, a_scale, a_scaling, b, *rest: (a, b))


def grouped_linear(
    input: Tensor, weight: Tensor, offsets: Tensor, recipe: str | Recipe = "rowwise"
) -> Tensor:
    """Multiplies each group of rows by its own matrix in FP8, as a linear layer would.

    Args:
        input: [rows, in_features], sorted by group.
        weight: [groups, out_features, in_features]. A transposed view costs no copy.
        offsets: Each group's end, as int32 on the input's device. A group may be empty. Rows past
            the last one give zeros.
        recipe: A preset's name or a `Recipe`, without a history.

    Example:
        offsets = tokens_per_expert.cumsum(0, dtype=torch.int32)
        hidden = torchfp8.grouped_linear(sorted_tokens, experts.weight, offsets)
        hidden.sum().backward()
    """
    chosen = as_recipe(recipe)
    if chosen.history is not None:
        raise ValueError("grouped_linear keeps no amax history. Use the recipe 'rowwise'.")
    for name, tensor in (("input", input), ("weight", weight), ("offsets", offsets)):
        _check_local(name, tensor)
    return ops.grouped_linear.default(input, weight, offsets, chosen.text)


def recipe_for_experts(recipe: Recipe) -> Recipe:
    """The grouped GEMM takes neither e5m2 gradients nor one scale for a tensor."""
    return _ROWWISE if recipe.history is not None or recipe.text == _TENSORWISE.text else recipe


class Stack(NamedTuple):
    """One projection's weights, for one call."""

    #: None leaves it in high precision.
    state: SiteState | None
    #: [experts, out_features, in_features]
    weight: Tensor
    #: The view of the parameter that `weight` is, or is a copy of. Without one, no cast is reused.
    source: Tensor | None = None
    #: Pairs of stacks, each of which multiplies the input in turn. The results are added.
    adapters: Sequence[tuple[Tensor, Tensor]] = ()

    def recipe(self) -> Recipe | None:
        """None where it is multiplied in high precision."""
        given = None if self.state is None else self.state.recipe_in_effect()
        return None if given is None or is_written(self.weight) else recipe_for_experts(given)


def project_groups(stack: Stack, input: Tensor, offsets: Tensor) -> Tensor:
    """`grouped_linear` for a site, with its adapters' products beside the GEMM."""
    _check_local("the experts' weight", stack.weight)
    if (recipe := stack.recipe()) is None:
        output = _in_high_precision(input, stack.weight, offsets)
    else:
        output = run_experts(input, offsets, recipe, stack)
        if stack.state and stack.state.observer is not None and not input.is_meta:
            output = _observed(stack.state.observer, recipe, input, stack.weight, offsets, output)
    # On a CPU torch's grouped GEMM keeps a kernel for each count of rows, and ours does not.
    multiply = _expert_by_expert if input.is_cpu else _in_high_precision
    for a, b in stack.adapters:
        # torch's grouped GEMM takes only multiples of 8, and any other rank would cost a wait.
        missing, dtype = -a.shape[1] % 8, output.dtype
        a, b = F.pad(a.to(dtype), (0, 0, 0, missing)), F.pad(b.to(dtype), (0, missing))
        low_rank = multiply(input.to(dtype), a.contiguous(), offsets)
        output = output + multiply(low_rank, b.contiguous(), offsets)
    return output


def run_experts(
    input: Tensor,
    offsets: Tensor,
    recipe: Recipe,
    first: Stack | None,
    down: Stack | None = None,
    gate: tuple[str, Tensor | None, Tensor | None] = ("", None, None),
) -> Tensor:
    """Calls csrc/ops/autograd/experts.cpp. `gate` is its text, its bias and the rows' weights."""
    weights = [None if stack is None else stack.weight for stack in (first, down)]
    text = text_for(recipe, [x.state for x in (first, down) if x and x.state])
    reused = [None if x is None else _begin_call(x, text, input) for x in (first, down)]
    if not any(isinstance(weight, Float8Tensor) for weight in weights):
        return _call(input, offsets, text, weights, reused, gate)
    if torch.compiler.is_dynamo_compiling():
        register_opaque()
    return _call_quantized(input, offsets, text, weights, reused, gate)


def _begin_call(stack: Stack, recipe: str, input: Tensor) -> Operand | None:
    """Returns the weight's reused casts."""
    state, weight = stack.state, stack.weight
    assert state is not None
    state.mark_run()
    if torch.is_grad_enabled():
        state.mark_rows(input.shape[0], weight.shape[0])
    if torch.compiler.is_compiling() or state.reuse is None or stack.source is None:
        return None
    spec = casts_for(recipe, torch.is_grad_enabled()).weight
    return state.reuse.stack_operand(weight, stack.source, spec)


def _call(
    input: Tensor, offsets: Tensor, recipe: str, weights: list[Any], casts: list[Any], gate: Any
) -> Tensor:
    first, down = ((x, *as_arguments(cast)) for x, cast in zip(weights, casts, strict=True))
    return ops._experts.default(input, offsets, recipe, *first, *down, *gate)


@opaque_to_dynamo
def _call_quantized(
    input: Tensor, offsets: Tensor, recipe: str, weights: list[Any], reused: list[Any], gate: Any
) -> Tensor:
    """For weights that are stored or gathered, whose parts Dynamo must not look into."""
    casts = [_held_by(x) or other for x, other in zip(weights, reused, strict=True)]
    return _call(input, offsets, recipe, weights, casts, gate)


def _held_by(weight: Any) -> Operand | None:
    """Its codes, as the tall matrix that they are. If it shows their transposes, as colwise."""
    if not isinstance(weight, Float8Tensor) or not weight.form.transposed:
        return operand_of(weight, CastSpec())
    held = operand_of(weight.mT, CastSpec()) or Operand()
    return Operand(None, None, *held[:2], scaling=held.scaling)


def _expert_by_expert(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return ops.grouped_linear.default(input, weight, offsets, HIGH_PRECISION.text)


def _in_high_precision(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    is_aligned = weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    if not (is_aligned and input.dtype == weight.dtype == torch.bfloat16 and len(input) > 0):
        return _expert_by_expert(input, weight, offsets)
    # torch's needs no wait for the device, but leaves spare rows unwritten in both directions.
    is_spare = (torch.arange(len(input), device=input.device) >= offsets[-1]).unsqueeze(1)
    if input.requires_grad:
        input = _ClearGradient.apply(input, is_spare)
    if weight.requires_grad:
        # On Blackwell, torch leaves an empty group's weight gradient unwritten (pytorch#172439).
        is_idle = offsets.diff(prepend=offsets.new_zeros(1)) == 0
        weight = _ClearGradient.apply(weight, is_idle.view(-1, 1, 1))
    return F.grouped_mm(input.contiguous(), weight.mT, offs=offsets).masked_fill(is_spare, 0)


class _ClearGradient(torch.autograd.Function):
    """Zeros the gradient under a mask. Forward makes no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0], 0, grad), None


def _observed(
    observer: Observer,
    recipe: Recipe,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor,
    output: Tensor,
) -> Tensor:
    """Shows each expert as a call of a dense layer. The output's gradient then passes its part."""
    ends = offsets.tolist()
    inputs, outputs = input.tensor_split(ends), output.tensor_split(ends)
    for tokens, matrix, part in zip(inputs, weight.unbind(), outputs, strict=False):
        if len(tokens):
            observer(recipe, None, tokens, matrix, part)
    return torch.cat(outputs)


def _check_local(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}. Pass a tensor.")
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor, and offsets count only this rank's rows. Pass its .to_local()."
        )
