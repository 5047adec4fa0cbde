"""The linear layer when an operand is a DTensor or was gathered as FP8.

It runs the casts and GEMMs of csrc/ops/autograd/linear.cpp, with collectives between them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Shard

from torchfp8._native import ops
from torchfp8._recipe import Gemm, Recipe
from torchfp8._scaling import Scaling
from torchfp8._tensor.float8_tensor import matrix_shape
from torchfp8.distributed._casts import (
    GRAD_OUTPUT,
    INPUT,
    WEIGHT,
    Amaxes,
    Casts,
    Cut,
    Cuts,
    Fp8,
    Wanted,
    cast,
    cast_alone,
    measure,
)
from torchfp8.distributed._delayed import traceable_share
from torchfp8.distributed._fsdp.weights import GatheredWeight
from torchfp8.distributed._gathered import values_of
from torchfp8.distributed._tp.activations import (
    GatheredActivation,
    gather_casts,
    has_divided_tokens,
)
from torchfp8.distributed._tp.plan import Plan, local_of, placed


class Delayed(NamedTuple):
    """Delayed scaling's part of a call. Under other recipes, `step` is None."""

    step: Tensor | None
    pending: Tensor | None
    ticket: Tensor | None  # None if the history is not shared.
    ddp_group: str
    mesh_groups: str
    has_history: bool


class Call(NamedTuple):
    recipe: Recipe
    plan: Plan
    dtype: torch.dtype
    wants_grad_input: bool
    wants_grad_weight: bool
    scatter_dim: int | None
    compiling: bool
    has_own_history: bool  # A gathered weight was scaled by the layer's own, if any.
    delayed: Delayed

    def cuts(self, rows: Cut, columns: Cut) -> Cuts:
        """A shared history makes the ranks agree without a collective."""
        return Cuts() if self.delayed.has_history else Cuts(rows, columns)


class ParallelLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, call: Call) -> Tensor:
        recipe, plan = call.recipe, call.plan
        x, w = local_of(input), local_of(weight)
        if x.shape[-1:] != w.shape[-1:]:
            raise RuntimeError(
                f"this rank's input has shape {tuple(x.shape)} and its weight {tuple(w.shape)}. "
                f"The input's last dimension must be {w.shape[-1]}."
            )
        ctx.call = call
        ctx.input = (input.shape, x.shape, x.dtype)
        ctx.weight = (weight.shape, w.shape, w.dtype)

        gemm, for_weight = recipe.output, recipe.grad_weight if call.wants_grad_weight else None
        of_input = Wanted(_a_of(gemm), _b_of(for_weight))
        if isinstance(x, GatheredActivation) and of_input.is_within(x.layout_of_parts):
            inputs = x.casts()
        else:
            inputs = _cast_activation(values_of(x), of_input, plan.inputs, call, INPUT)
        weights = _cast_weight(ctx, w, call)
        ctx.measured = (inputs.measured, weights.measured)

        kept: tuple[Tensor | None, ...]
        kept = inputs.columns[:2] if for_weight and inputs.columns else (None, None)
        if call.wants_grad_weight and for_weight is None:
            kept = (values_of(x).to(call.dtype), None)
        # A gathered weight goes around saved-tensor hooks: FSDP2 refills it for backward.
        ctx.gathered = w if isinstance(w, GatheredWeight) else None
        ctx.save_for_backward(*kept, w if call.wants_grad_input and ctx.gathered is None else None)

        b = local_of(bias)
        ctx.bias_dtype = None if b is None else b.dtype
        if b is not None and not plan.adds_bias():
            b = torch.zeros_like(b)
        if gemm is None:
            operands = [values_of(t).to(call.dtype) for t in (x, w, b) if t is not None]
            output = torch.nn.functional.linear(*operands).detach()
        else:
            size = (*x.shape[:-1], plan.outputs.lead + w.shape[0])
            b = None if b is None else plan.outputs.aligned(b)
            output = _product(inputs.rows, weights.rows, size, call.dtype, gemm.fast_accum, b)
            output = plan.outputs.trimmed(output)
        output = plan.spread(output, plan.output, (*input.shape[:-1], weight.shape[0]))
        if call.scatter_dim is not None:
            output = placed(output, (Shard(call.scatter_dim),))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "sharded FP8 layers do not support double backward (create_graph=True). Leave the "
                "layer unconverted."
            )
        call: Call = ctx.call
        plan, delayed, saved = call.plan, call.delayed, ctx.saved_tensors
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        g, grads = _cast_gradient(grad, call, wants_input, wants_weight, wants_bias)
        if delayed.step is not None:
            ops._record_amax(delayed.pending, delayed.step, *ctx.measured, grads.measured)
            if delayed.ticket is not None:
                groups = (delayed.ddp_group, delayed.mesh_groups)
                traceable_share(delayed.pending, delayed.ticket, *groups)

        grad_input = grad_weight = grad_bias = None
        if wants_input:
            weight = saved[2] if ctx.gathered is None else ctx.gathered
            local = _grad_input(ctx, g, grads.rows, weight)
            grad_input = plan.spread(local, plan.grad_input, ctx.input[0])
        if wants_weight:
            local = _grad_weight(ctx, g, grads.columns, *saved[:2])
            grad_weight = plan.spread(local, plan.grad_weight, ctx.weight[0])
        if wants_bias:
            if grads.column_sums is not None:
                terms = plan.outputs.trimmed(grads.column_sums)
            else:
                terms = _matrix(local_of(grad) if g is None else g)
            # A gradient that travelled as FP8 is summed where it is still in high precision.
            placements = (Partial(),) if g is None else plan.grad_bias
            sums = plan.spread(terms.sum(0, dtype=torch.float32), placements, ctx.weight[0][:1])
            grad_bias = placed(sums, plan.grad_bias).to(ctx.bias_dtype)
        return grad_input, grad_weight, grad_bias, None


def _a_of(gemm: Gemm | None) -> Scaling | None:
    return gemm.a if gemm else None


def _b_of(gemm: Gemm | None) -> Scaling | None:
    return gemm.b if gemm else None


def _cast_activation(
    x: Tensor, wanted: Wanted, features: Cut, call: Call, operand: int, sums: bool = False
) -> Casts:
    cuts, step = call.cuts(call.plan.tokens, features), call.delayed.step
    if not (cuts.rows.groups or cuts.columns.groups):
        return cast_alone(x, wanted, step, operand, sums=sums, compiling=call.compiling)
    x = features.aligned(x)
    amaxes = measure(x, wanted, cuts, step, operand)
    return cast(x, wanted, amaxes, records=step is not None, sums=sums)


def _cast_weight(ctx: Any, weight: Tensor, call: Call) -> Casts:
    """The rows. Leaves in `ctx` what backward needs for the columns."""
    plan, gemm, step = call.plan, call.recipe.output, call.delayed.step
    for_input = call.recipe.grad_input if call.wants_grad_input else None
    wanted = Wanted(_b_of(gemm), _b_of(for_input))
    ctx.is_fp8, ctx.weight_amax = False, None
    if not any(wanted):
        return Casts()
    if (
        isinstance(weight, GatheredWeight)
        and wanted.is_within(weight.layout_of_parts.wanted)
        and call.has_own_history
        and not (plan.inputs.splits_tiles or plan.outputs.splits_tiles)
    ):
        ctx.is_fp8 = True
        measured = None if step is None else weight.amaxes[1:2].clone()
        return Casts(weight.operand(False), measured=measured)
    values = _aligned_weight(weight, plan)
    amaxes = measure(values, wanted, call.cuts(plan.outputs, plan.inputs), step, WEIGHT)
    ctx.weight_amax = amaxes.columns
    return cast(values, Wanted(wanted.rows), amaxes, records=step is not None)


def _cast_gradient(
    grad: Any, call: Call, wants_input: bool, wants_weight: bool, wants_bias: bool
) -> tuple[Tensor | None, Casts]:
    """This rank's gradient in high precision, unless it was gathered as FP8, and its casts."""
    plan = call.plan
    for_input = call.recipe.grad_input if wants_input else None
    for_weight = call.recipe.grad_weight if wants_weight else None
    wanted = Wanted(_a_of(for_input), _a_of(for_weight))
    all_in_fp8 = any(wanted) and (wants_input, wants_weight) == tuple(map(bool, wanted))
    if call.scatter_dim is not None and all_in_fp8 and has_divided_tokens(grad):
        return None, gather_casts(grad, wanted, call.delayed.step, GRAD_OUTPUT)
    g = local_of(placed(grad, plan.grad_output))
    return g, _cast_activation(g, wanted, plan.outputs, call, GRAD_OUTPUT, wants_bias)


def _grad_input(ctx: Any, g: Any, rows: Any, weight: Any) -> Tensor:
    call, (_, shape, dtype) = ctx.call, ctx.input
    gemm, features = call.recipe.grad_input, call.plan.inputs
    if gemm is None:
        return g.to(call.dtype) @ values_of(weight).to(call.dtype)
    if ctx.is_fp8:
        columns = weight.operand(True, after=rows.data)
    else:
        values = _aligned_weight(weight, call.plan)
        columns = cast(values, Wanted(None, gemm.b), Amaxes(None, ctx.weight_amax)).columns
    size = (*shape[:-1], features.lead + shape[-1])
    return features.trimmed(_product(rows, columns, size, dtype, gemm.fast_accum))


def _grad_weight(ctx: Any, g: Any, columns: Any, input: Tensor, scale: Tensor) -> Tensor:
    call, (_, shape, dtype) = ctx.call, ctx.weight
    gemm, outputs, inputs = call.recipe.grad_weight, call.plan.outputs, call.plan.inputs
    if gemm is None:
        return _matrix(g).to(call.dtype).t() @ _matrix(input)
    size = (outputs.lead + shape[0], inputs.lead + shape[1])
    product = _product(columns, Fp8(input, scale, gemm.b.text), size, dtype, gemm.fast_accum)
    return outputs.trimmed(inputs.trimmed(product), dim=0)


def _aligned_weight(weight: Tensor, plan: Plan) -> Tensor:
    return plan.outputs.aligned(plan.inputs.aligned(values_of(weight)), dim=-2)


def _product(
    a: Any, b: Any, size: Any, dtype: torch.dtype, fast_accum: bool, bias: Tensor | None = None
) -> Tensor:
    return ops.scaled_mm.default(*a, *b, size, bias, dtype, fast_accum)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(matrix_shape(x.shape))
