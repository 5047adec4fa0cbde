"""The gated MLP, whose SwiGLU reports amaxes forward and backward."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._nn.linear import Float8Linear
from torchfp8._nn.norm import are_plain, report_for
from torchfp8._nn.projection import project
from torchfp8._recipe import Recipe
from torchfp8._state.shared_casts import scope_of
from torchfp8._tensor.operand import casts_for
from torchfp8._torch_compat import hooks_around

Layer = Callable[[Tensor], Tensor]


def gated_mlp(
    module: nn.Module,
    x: Tensor,
    gate: Layer,
    up: Layer,
    down: Layer,
    *,
    up_runs_first: bool,
    recipe: Recipe | None,
) -> Tensor:
    """`down(silu(gate(x)) * up(x))`. `recipe` is that of an autocast."""
    kinds = {_grad_report(layer, recipe) for layer in (gate, up)}
    grad_report = kinds.pop() if len(kinds) == 1 and are_plain(x) else "none"
    of_gate = of_up = None
    if grad_report != "none":
        of_gate, of_up = (x.new_empty(0, dtype=torch.float32) for _ in range(2))
    if up_runs_first:  # The order decides what each layer's dropout draws.
        lifted, gated = _call(up, x, of_up), _call(gate, x, of_gate)
    else:
        gated, lifted = _call(gate, x, of_gate), _call(up, x, of_up)
    if are_plain(gated, lifted) and gated.dim() > 0 and gated.shape == lifted.shape:
        scope = scope_of(module)
        report = report_for(scope, gated.shape[-1], recipe)
        hidden, amaxes = ops._swiglu.default(gated, lifted, report, grad_report, of_gate, of_up)
        if scope is not None:
            scope.give(hidden, report, amaxes)
    else:
        hidden = F.silu(gated) * lifted
    del gated, lifted
    return down(hidden)


def _grad_report(layer: Layer, recipe: Recipe | None) -> str:
    """What `layer` needs measured of its gradient, if no other code can come between."""
    if not isinstance(layer, Float8Linear) or type(layer).forward is not Float8Linear.forward:
        return "none"
    if "forward" in vars(layer) or any(hooks_around(layer)) or not torch.is_grad_enabled():
        return "none"
    chosen = recipe or layer.recipe
    return casts_for(chosen.text).grad_output_report if chosen.history is None else "none"


def _call(layer: Layer, x: Tensor, grad_report: Tensor | None) -> Tensor:
    if grad_report is None:
        return layer(x)
    assert isinstance(layer, Float8Linear)
    return project(layer, layer._float8, x, layer.weight, layer.bias, grad_report)
