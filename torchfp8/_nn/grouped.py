"""One FP8 projection for all experts: what their modules call in place of a grouped GEMM."""

from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._nn.projection import HIGH_PRECISION, is_dtensor
from torchfp8._recipe import PRESETS, Recipe, as_recipe
from torchfp8._scaling import is_mx
from torchfp8._state.site_state import Observer, SiteState
from torchfp8._tensor.float8_tensor import Float8Tensor, is_stored, is_written
from torchfp8._tensor.operand import LINE, CastSpec, Operand, casts_of_call
from torchfp8._torch_compat import GROUPED_MMS, checkpoint_like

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


def runs_in_fp8(state: SiteState | None) -> bool:
    return state is not None and state.recipe_in_effect() is not None


def project_groups(
    state: SiteState | None, input: Tensor, weight: Tensor, offsets: Tensor, source: Tensor | None
) -> Tensor:
    """`grouped_linear` for a site, which is in high precision without a `state`.

    `source` is the view of the parameter that `weight` is, or is a copy of in another dtype or
    layout. Without one, no cast is reused.
    """
    _check_local("the experts' weight", weight)
    given = None if state is None else state.recipe_in_effect()
    if state is None or given is None or is_written(weight):
        return _in_high_precision(input, weight, offsets)
    recipe, operand = recipe_for_experts(given), None
    state.mark_run()
    if not torch.compiler.is_compiling():
        if is_stored(weight):
            operand = _stored_operand(weight, recipe)
        elif state.reuse is not None and source is not None:
            spec = casts_of_call(recipe.text, input, weight).weight
            operand = state.reuse.stack_operand(weight, source, spec)
    parts = None if operand is None else operand[:-1]
    output = ops._grouped_linear.default(input, weight, offsets, recipe.text, parts)
    if state.observer is not None and not input.is_meta:
        output = _observed(state.observer, recipe, input, weight, offsets, output)
    return output


def _stored_operand(weight: Float8Tensor, recipe: Recipe) -> Operand | None:
    """Its bytes, where they are the stack of casts that forward needs. Else its values are cast."""
    held, scaling, (groups, rows, _) = weight.operand(CastSpec()), weight.scaling, weight.shape
    if held.rowwise_data is None or held.rowwise_scale is None or recipe.output is None:
        return None
    # It is stored as one tall matrix, whose scales only these tiles keep together by expert.
    multiple = 16 if scaling.tile == LINE else 128
    is_by_expert = scaling.tile in (LINE, (128, 128)) or is_mx(scaling)
    if scaling != recipe.output.b or not is_by_expert or rows % multiple:
        return None
    return Operand(
        held.rowwise_data.unflatten(0, (groups, rows)), held.rowwise_scale.view(groups, -1)
    )


def _in_high_precision(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    is_aligned = weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    if not (is_aligned and input.dtype == weight.dtype == torch.bfloat16 and len(input) > 0):
        return ops.grouped_linear.default(input, weight, offsets, HIGH_PRECISION.text)
    # torch's needs no wait for the device, but leaves spare rows unwritten in both directions.
    is_spare = (torch.arange(len(input), device=input.device) >= offsets[-1]).unsqueeze(1)
    if weight.requires_grad:
        weight = _ClearIdleGradients.apply(weight, offsets)
    output = torch.nn.functional.grouped_mm(input.masked_fill(is_spare, 0), weight.mT, offs=offsets)
    return output.masked_fill(is_spare, 0)


class _ClearIdleGradients(torch.autograd.Function):
    """On Blackwell, torch leaves an empty group's weight gradient unwritten (pytorch#172439)."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(offsets)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (offsets,) = ctx.saved_tensors
        is_idle = offsets.diff(prepend=offsets.new_zeros(1)) == 0
        return torch.where(is_idle.view(-1, 1, 1), 0, grad), None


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
