"""The placements and collectives around the layer, where its operands are DTensors.

Each rank runs the ordinary layer on its own parts. The amaxes of tiles that ranks share are reduced
first, and enter as operands.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from torchfp8._native import ops
from torchfp8._nn.projection import held_operands, linear
from torchfp8._state.site_state import Call
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import Form, matrix_shape
from torchfp8._tensor.operand import (
    GRAD_OUTPUT,
    INPUT,
    WEIGHT,
    CastSpec,
    Operand,
    casts_of_call,
    parts_of,
)
from torchfp8._tensor.wrapper import values_of
from torchfp8.distributed._casts import Cast, MatrixSharding, measure
from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._delayed import as_backward_ends
from torchfp8.distributed._parallel_state import state_of_layer
from torchfp8.distributed._tp import pipelining
from torchfp8.distributed._tp.activations import gather_casts, has_divided_tokens
from torchfp8.distributed._tp.plan import Plan, local_of, placed, plan_for, spread


class _Backward(NamedTuple):
    """What one call's backward does ahead of the layer's own."""

    cast: Cast  # Of the gradient. With an empty spec, the layer casts it.
    is_summed: bool  # For the bias.
    gathers_fp8: bool  # The layer has scattered its output, and no GEMM needs high precision.
    call: Call
    layer_id: Tensor | None  # Of the layer whose delayed amaxes it shares.


@torch.compiler.allow_in_graph
def parallel_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: Call,
    scatter_dim: int | None,
    ranks_agree: bool,
    layer_id: Tensor | None,
) -> Tensor:
    """With `ranks_agree`, a shared history gives the ranks their amaxes without a collective.

    With `layer_id`, backward shares that layer's delayed amaxes: Note [Shared histories].
    """
    if call.compiling and pipelining.is_on():
        pipelining.install()
    plan = plan_for(input, weight, call.recipe)
    x, w, b = _ToLocal.apply(placed(input, plan.input), weight, placed(bias, plan.bias), plan)
    if x.shape[-1:] != w.shape[-1:]:
        raise RuntimeError(
            f"this rank's input has shape {tuple(x.shape)} and its weight {tuple(w.shape)}. "
            f"The input's last dimension must be {w.shape[-1]}."
        )
    x, w = plan.inputs.aligned(x), plan.outputs.aligned(plan.inputs.aligned(w), dim=-2)
    b = None if b is None else plan.outputs.aligned(b)
    input_cuts, weight_cuts, grad_cuts = (
        MatrixSharding() if ranks_agree else MatrixSharding(*axes)
        for axes in (
            (plan.tokens, plan.inputs),
            (plan.outputs, plan.inputs),
            (plan.tokens, plan.outputs),
        )
    )

    casts, amaxes = casts_of_call(call.recipe, x, w), call.delayed_amaxes
    of_input, of_weight = held_operands(x, w, call)
    parts = {}
    if _lacks_casts(of_input) and input_cuts.divide_anything:
        parts[INPUT] = values_of(x.detach()), Cast(casts.input, input_cuts, amaxes, INPUT)
    if _lacks_casts(of_weight) and weight_cuts.divide_anything and any(casts.weight):
        parts[WEIGHT] = values_of(w.detach()), Cast(casts.weight, weight_cuts, amaxes, WEIGHT)
    measured = dict(zip(parts, measure(list(parts.values())), strict=True))
    of_input, of_weight = measured.get(INPUT, of_input), measured.get(WEIGHT, of_weight)

    spec = casts.grad_output if grad_cuts.divide_anything or scatter_dim is not None else CastSpec()
    output = linear(x, w, b, call, of_input, of_weight, grad_is_cast=any(spec))
    is_all_fp8 = any(spec) and (x.requires_grad, w.requires_grad) == tuple(map(bool, spec))
    cast, is_summed = Cast(spec, grad_cuts, amaxes, GRAD_OUTPUT), b is not None and b.requires_grad
    backward = _Backward(cast, is_summed, is_all_fp8 and scatter_dim is not None, call, layer_id)
    return _ToMesh.apply(output, plan, (*input.shape[:-1], weight.shape[0]), scatter_dim, backward)


def _lacks_casts(operand: Operand | None) -> bool:
    return operand is None or (operand.rowwise_data is None and operand.colwise_data is None)


class _ToLocal(torch.autograd.Function):
    """`to_local` for the three operands at once."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
    ) -> tuple[Tensor | None, ...]:
        operands = (input, weight, bias)
        ctx.plan, ctx.shapes = plan, [None if x is None else x.shape for x in operands]
        ctx.set_materialize_grads(False)
        parts = [None if x is None else local_of(x).detach() for x in operands]
        if parts[2] is not None and not plan.adds_bias():
            parts[2] = torch.zeros_like(parts[2])
        needs = zip(parts, ctx.needs_input_grad, strict=False)
        ctx.mark_non_differentiable(*(x for x, needed in needs if x is not None and not needed))
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan: Plan = ctx.plan
        placements = (plan.grad_input, plan.grad_weight, plan.grad_bias)
        on_mesh = (
            None if grad is None else spread(grad.contiguous(), plan.mesh, placed_as, shape)
            for grad, placed_as, shape in zip(grads, placements, ctx.shapes, strict=True)
        )
        return *on_mesh, None


class _ToMesh(torch.autograd.Function):
    """`from_local` for the output, whose gradient may need collectives to be cast."""

    @staticmethod
    def forward(
        ctx: Any,
        local: Tensor,
        plan: Plan,
        shape: tuple[int, ...],
        scatter_dim: int | None,
        backward: _Backward,
    ) -> Tensor:
        ctx.plan, ctx.steps = plan, backward
        output = spread(plan.outputs.trimmed(local.detach()), plan.mesh, plan.output, shape)
        return output if scatter_dim is None else placed(output, (Shard(scatter_dim),))

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "sharded FP8 layers do not support double backward (create_graph=True). Leave the "
                "layer unconverted."
            )
        plan: Plan = ctx.plan
        cast, is_summed, gathers_fp8, call, layer_id = ctx.steps
        if layer_id is not None:
            share = _traceable_share if call.compiling else _share
            share(call.pending, layer_id, " ".join(groups_of(plan.mesh)))
        if gathers_fp8 and has_divided_tokens(grad):
            parts = parts_of(gather_casts(grad, cast.spec, cast.delayed_amaxes, GRAD_OUTPUT))
            if is_summed:  # Where it is still in high precision.
                own = local_of(grad)
                sums = own.reshape(matrix_shape(own.shape)).sum(0, True, dtype=torch.float32)
                sums = spread(sums, plan.mesh, (Partial(),), sums.shape)
                parts["column_sums"] = local_of(placed(sums, plan.grad_bias))
            return _CastGradient.like(grad, parts, cast.spec), *[None] * 4
        local = plan.outputs.aligned(local_of(placed(grad, plan.grad_output)))
        if any(cast.spec):
            parts = parts_of(cast.of(local, sums=is_summed)) | {"exact": local}
            local = _CastGradient.like(local, parts, cast.spec)
        return local, *[None] * 4


class _CastGradient(Float8Tensor):
    """Answers the layer's `quantize` with the casts that it holds."""

    @classmethod
    def like(cls, grad: Tensor, parts: dict[str, Tensor], spec: CastSpec) -> Tensor:
        scaling = spec.rowwise or spec.colwise
        assert scaling is not None
        return cls.of(parts, Form(scaling, tuple(grad.shape)), grad.dtype, Kind.ACTIVATION)

    def in_high_precision(self, dtype: torch.dtype | None = None) -> Tensor:
        if (exact := vars(self).get("exact")) is None:
            return super().in_high_precision(dtype)
        return self.form.shown(exact.reshape(matrix_shape(exact.shape))).reshape(self.shape)

    def _on_parts(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is ops.quantize.default:
            return tuple(map(vars(self).get, Operand._fields[:6]))
        return super()._on_parts(func, args, kwargs)


def _share(pending: Tensor, layer_id: Tensor, groups: str) -> None:
    if (layer := state_of_layer(int(layer_id))) is not None:
        shared = as_backward_ends(tuple(groups.split()))
        shared.add([layer], layer.site.amax_states())
        shared.is_due = True


# It claims to write `pending`, so that compiled graphs keep it, and keep it in backward.
_traceable_share = torch.library.custom_op(
    "torchfp8::_share_after_backward", mutates_args=("pending",), tags=(torch.Tag.cudagraph_unsafe,)
)(_share)
