"""An MLP: as one call of the block where nothing else needs to see its layers, else one by one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._nn.block import are_plain, block, is_same, matrix_of, recipe_of
from torchfp8._nn.linear import ConvertedLinear
from torchfp8._nn.norm import as_norm
from torchfp8._nn.patterns import Mlp
from torchfp8._nn.projection import is_dtensor, project
from torchfp8._nn.stand_in import base_of_adapter, call_with_base, member
from torchfp8._nn.sublayer import Around, add_residual, project_input
from torchfp8._tensor.operand import INPUT, Operand, casts_for, casts_of_call


def mlp(module: nn.Module, pattern: Mlp, h: Tensor, around: Around | None = None) -> Tensor:
    first = [member(module, name) for name in pattern.first]
    down = None if pattern.down is None else member(module, pattern.down)
    recipe = recipe_of(down)
    if are_plain(h) and all(is_same(recipe_of(x), recipe) for x in first) and _fit(first, pattern):
        before = None if around is None else around.before
        norm = as_norm(before, h)
        x = h if before is None or norm is not None else before(h)
        adds = around is not None and around.after is None and not pattern.after
        adds = adds and down._float8.adds_residual  # type: ignore[union-attr]
        splits = around is not None and not adds and x is h
        output, *rest = block(
            x,
            norm,
            [*first, down],  # type: ignore[list-item]
            recipe,
            activation=pattern.activation,
            packed=pattern.packed,
            residual=h if adds else None,
            returns_input=splits,
        )
        residual = None if adds else rest[0] if splits else h
    else:
        order = -1 if pattern.up_runs_first else 1  # It decides what each layer's dropout draws.
        outputs, residual = project_input(h, around, first[::order])
        output = _down(module, pattern, outputs[::order], down)
    for name in pattern.after:
        output = getattr(module, name)(output)
    return add_residual(output, around, residual)


def _fit(first: Sequence[ConvertedLinear], pattern: Mlp) -> bool:
    """Other shapes are an error or broadcast, either of which is left to torch."""
    shape = matrix_of(first[0]).shape
    return shape[0] % 2 == 0 if pattern.packed else shape == matrix_of(first[-1]).shape


def _down(module: nn.Module, pattern: Mlp, outputs: list[Tensor], down: Any) -> Tensor:
    """The activation measures its result for the layer that follows, where that is ours."""
    base = base_of_adapter(down)
    recipe = recipe_of(base)
    report = "none"
    if recipe is not None and recipe.history is None and not torch.compiler.is_compiling():
        report = casts_for(recipe.text).input_report
    hidden, amaxes = _activate(outputs, pattern, _saves_fp8(module), report)
    if recipe is None or amaxes is None:
        return hidden if down is None else down(hidden)
    texts = casts_of_call(recipe.text, hidden, base.weight).input.texts
    cast = Operand(*ops._cast_ahead.default([hidden], *texts, INPUT, None, amaxes))
    return call_with_base(
        down, hidden, lambda x: project(base._float8, x, matrix_of(base), base.bias, cast)
    )


def _activate(
    outputs: list[Tensor], pattern: Mlp, saves_fp8: bool, report: str
) -> tuple[Tensor, Tensor | None]:
    gate, up = outputs[0], outputs[1] if len(outputs) > 1 else None
    if up is not None and _are_sharded_alike(gate, up):
        shards: list[Any] = outputs  # DTensors, whose class takes seconds to import.
        local, _ = _activate([each.to_local() for each in shards], pattern, saves_fp8, "none")
        layout = (shards[0].device_mesh, shards[0].placements)
        whole = type(shards[0]).from_local(local, *layout, shape=gate.shape, stride=gate.stride())
        return whole, None
    fits = are_plain(gate, up) and gate.dim() > 0 and (up is None or up.shape == gate.shape)
    if not fits or (pattern.packed and gate.shape[-1] % 2 != 0):
        return _in_torch(gate, up, pattern), None
    return ops._activation.default(gate, up, pattern.activation, pattern.packed, saves_fp8, report)


def _saves_fp8(module: nn.Module) -> bool:
    """Unless a layer computes its weight's gradient in high precision."""
    states = [each._float8 for each in module.modules() if isinstance(each, ConvertedLinear)]
    recipes = [state.recipe_in_effect() for state in states]
    return len(recipes) > 0 and all(x is not None and x.grad_weight is not None for x in recipes)


def _are_sharded_alike(gate: Tensor, up: Tensor) -> bool:
    """Whether they are DTensors, of which each rank has the same elements, whole."""
    if not (is_dtensor(gate) and is_dtensor(up) and gate.is_contiguous()):
        return False
    first, second = ((x.device_mesh, x.placements, x.shape) for x in (gate, up))  # type: ignore[attr-defined]
    return first == second and not any(each.is_partial() for each in first[1])


def _in_torch(gate: Tensor, up: Tensor | None, pattern: Mlp) -> Tensor:
    if pattern.packed:
        gate, up = gate.chunk(2, dim=-1)
    if pattern.activation == "silu":
        activated = F.silu(gate)
    elif pattern.activation == "relu2":
        activated = F.relu(gate).square()
    else:
        activated = F.gelu(gate, approximate="none" if pattern.activation == "gelu" else "tanh")
    return activated if up is None else activated * up
