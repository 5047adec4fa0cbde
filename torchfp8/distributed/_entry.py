"""Reads a parallel layer's settings, in code that Dynamo traces, and passes on constants."""

from functools import cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchfp8._native import ops
from torchfp8._recipe import Recipe, _parse_recipe
from torchfp8.distributed import _parallel
from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._delayed import share_after_backward
from torchfp8.distributed._parallel_state import Sharing
from torchfp8.distributed._tp.linear import Call, Delayed, ParallelLinear
from torchfp8.distributed._tp.plan import placed, plan_for

_recipe_of = cache(_parse_recipe)


def parallel_linear(
    sharing: Sharing,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    step: Tensor | None,
    pending: Tensor | None,
) -> Tensor:
    ticket, ddp_group, mesh_groups, has_history = None, "", "", False
    has_own_history = recipe.history == sharing.projection.recipe.history
    if step is not None and recipe.history is not None and recipe.history.reduce_amax:
        ticket, mesh_groups = sharing.ticket, sharing.mesh_groups
        ddp_group = _parallel.ddp_group(sharing)
        has_history = isinstance(weight, DTensor) and has_own_history and sharing.has_history
    compiling = torch.compiler.is_compiling()
    if not compiling and not _parallel.is_spread(input, weight):
        output = ops._linear.default(input, weight, bias, recipe.text, step, pending, False)
        if output.grad_fn is not None:
            output.grad_fn.register_hook(
                lambda *_: share_after_backward(sharing, ddp_group, mesh_groups)
            )
        return output
    return _linear(
        input, weight, bias, recipe.text, sharing.scatter_dim, compiling, has_own_history,
        step, pending, ticket, ddp_group, mesh_groups, has_history,
    )  # fmt: skip


@torch.compiler.allow_in_graph
def _linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    text: str,
    scatter_dim: int | None,
    compiling: bool,
    has_own_history: bool,
    step: Tensor | None,
    pending: Tensor | None,
    ticket: Tensor | None,
    ddp_group: str,
    mesh_groups: str,
    has_history: bool,
) -> Tensor:
    recipe, records = _recipe_of(text), torch.is_grad_enabled()
    plan = plan_for(input, weight, recipe)
    if ticket is not None and not mesh_groups and plan.mesh is not None:
        mesh_groups = " ".join(groups_of(plan.mesh, range(plan.mesh.ndim)))
    call = Call(
        recipe=recipe,
        plan=plan,
        dtype=_output_dtype(input, weight, bias),
        wants_grad_input=records and input.requires_grad,
        wants_grad_weight=records and weight.requires_grad,
        scatter_dim=scatter_dim,
        compiling=compiling,
        has_own_history=has_own_history,
        delayed=Delayed(step, pending, ticket, ddp_group, mesh_groups, has_history),
    )
    return ParallelLinear.apply(placed(input, plan.input), weight, placed(bias, plan.bias), call)


def _output_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    if not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    for parameter in (weight, bias):
        if parameter is not None and input.dtype != parameter.dtype:
            raise RuntimeError(
                f"the input is {input.dtype} and the layer is {parameter.dtype}. Give them the "
                "same dtype, or use torch.autocast."
            )
    return input.dtype
