"""Calls the one autograd Function of dense layers: csrc/ops/autograd/block.h."""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from torchfp8._native import _C, ops
from torchfp8._nn.linear import Conv1DForward, ConvertedLinear, Float8Linear, is_linear_patched
from torchfp8._nn.projection import reused_weight
from torchfp8._nn.stand_in import member, runs_only_forward
from torchfp8._recipe import Recipe
from torchfp8._state.history import AmaxState
from torchfp8._state.site_state import text_for
from torchfp8._tensor.float8_tensor import DTYPES, Float8Tensor, is_written
from torchfp8._tensor.operand import LINE, WHOLE, CastSpec, Operand
from torchfp8._torch_compat import PLAIN_TENSORS, opaque_to_dynamo, register_opaque

_LINEAR_FORWARD, _CONV1D_FORWARD = Float8Linear.forward, Conv1DForward.forward


class Norm(NamedTuple):
    """A norm's arguments, over the last dimension."""

    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    centered: bool
    normalized_dtype: torch.dtype


def are_plain(first: object, *others: object) -> TypeGuard[Tensor]:
    """Whether these are ordinary tensors of one dtype. Any but the first may be None."""
    if not (isinstance(first, Tensor) and type(first) in PLAIN_TENSORS and first.dtype in DTYPES):
        return False
    for x in others:
        if x is not None and not (type(x) in PLAIN_TENSORS and x.dtype == first.dtype):  # type: ignore[attr-defined]
            return False
    is_dense = first.layout == torch.strided and not first.is_nested
    return is_dense and (first.is_cuda or first.is_cpu or first.is_meta)


def recipe_of(layer: object) -> Recipe | None:
    """Its recipe, if a call of `layer` would run its projection in FP8, and no other code."""
    if not isinstance(layer, ConvertedLinear) or not runs_only_forward(layer):
        return None
    cls, state, weight = type(layer), layer._float8, layer._parameters.get("weight")
    forward = cls.forward
    if (forward is not _LINEAR_FORWARD and forward is not _CONV1D_FORWARD) or is_linear_patched():
        return None
    if cls is not Float8Linear and (hasattr(cls, "weight") or hasattr(cls, "bias")):
        return None  # It is computed each time, as by a parametrization.
    is_local = type(weight) in PLAIN_TENSORS or (
        type(weight) is Float8Tensor and not is_written(weight)
    )
    return state.recipe_in_effect() if is_local and not state.is_observed() else None


def is_same(recipe: Recipe | None, other: Recipe | None) -> bool:
    if recipe is None or other is None:
        return False
    return recipe is other or (recipe.text == other.text and recipe.history == other.history)


def matrix_of(layer: ConvertedLinear) -> Tensor:
    """[out_features, in_features]"""
    weight = member(layer, "weight")
    return weight.t() if type(layer).forward is _CONV1D_FORWARD else weight


def can_stack(
    weights: Sequence[Tensor], biases: Sequence[object], multiple: int = _C.PADDING
) -> bool:
    """Whether they can be one GEMM: Note [Stacks]."""
    dtype, has_bias = weights[0].dtype, biases[0] is not None
    return all(
        weight.shape[0] % multiple == 0 and weight.dtype == dtype and (bias is not None) == has_bias
        for weight, bias in zip(weights, biases, strict=True)
    )


def block(
    x: Tensor,
    norm: Norm | None,
    layers: Sequence[ConvertedLinear] = (),
    recipe: Recipe | None = None,
    *,
    stacks: bool = False,
    activation: str | None = None,
    packed: bool = False,
    residual: Tensor | None = None,
    returns_input: bool = False,
    returns_normalized: bool = False,
) -> list[Tensor]:
    """`recipe` is what `recipe_of` gives for each layer. A stack gives one result."""
    weights, biases, states, is_quantized = [], [], [], False
    for layer in layers:
        weights.append(matrix_of(layer))
        biases.append(member(layer, "bias"))
        states.append(layer._float8)
        layer._float8.mark_run()
        is_quantized = is_quantized or type(weights[-1]) is Float8Tensor
    compiling = torch.compiler.is_compiling()
    text = "tensorwise" if recipe is None else text_for(recipe, states)
    steps, pendings, operands = None, [], []
    if recipe is not None:
        stacks = stacks and can_stack(weights, biases, _row_multiple(recipe))
        if (history := recipe.history) is not None and not x.is_meta:
            histories = [state.state_for(history, x.device) for state in states]
            pendings = [each.pending for each in histories]
            steps = AmaxState.begin_steps(histories, history, len(layers) - bool(activation))
        if not compiling and states[0].reuse is not None:
            trains = norm is not None or activation is not None or x.requires_grad
            grad_input, size = torch.is_grad_enabled() and trains, len(layers) if stacks else 1
            amaxes = [] if steps is None else list(steps)
            for i in range(0, len(layers), size):
                own = slice(i, i + size)
                operands += [
                    reused_weight(states[own], weights[own], recipe, text, amaxes[own], grad_input)
                ]
                operands += [None] * (size - 1)
    before = (x, *_as_arguments(norm), weights, biases, steps, pendings)
    after = (activation, packed, residual, returns_input, returns_normalized)
    if not is_quantized:
        settings = (text, compiling, stacks)
        casts = _end_to_end(operands) if operands else ([], [])
        return list(ops._block.default(*before, *casts, *settings, *after))
    if torch.compiler.is_dynamo_compiling():
        register_opaque()
    has_one_scale = all(state.parallel.shares_stack_scale for state in states)
    reused = [] if stacks else operands
    return list(
        _quantized(before, weights, reused, (text, compiling), stacks, has_one_scale, after)
    )


@opaque_to_dynamo
def _quantized(
    before: tuple[object, ...],
    weights: list[Tensor],
    reused: list[Operand | None],
    settings: tuple[str, bool],
    stacks: bool,
    has_one_scale: bool,
    after: tuple[object, ...],
) -> list[Tensor]:
    """For weights that are stored or gathered, whose parts Dynamo must not look into."""
    held = [x.operand(CastSpec()) if isinstance(x, Float8Tensor) else None for x in weights]
    scalings = {x.scaling if isinstance(x, Float8Tensor) else None for x in weights}
    if stacks := stacks and len(scalings) == 1 and all(x and x[0] is not None for x in held):
        tile = scalings.pop().tile  # type: ignore[union-attr]
        in_blocks = tile != (1, _C.BLOCK) and all(len(x) % _C.BLOCK == 0 for x in weights)
        stacks = has_one_scale if tile == WHOLE else tile == LINE or in_blocks
    operands = [own or other for own, other in zip(held, reused or held, strict=True)]
    return ops._block.default(*before, *_end_to_end(operands), *settings, stacks, *after)


def _row_multiple(recipe: Recipe) -> int:
    """No small tile of a stack may hold parts of two weights."""
    gemm = recipe.output
    return _C.PADDING if gemm is None or gemm.b.tile[1] == 0 else _C.BLOCK


def _as_arguments(norm: Norm | None) -> tuple[object, ...]:
    return ([], 0.0, False, torch.float32) if norm is None else ([*norm[:2]], *norm[2:])


def _end_to_end(operands: Sequence[Operand | None]) -> tuple[list[object], list[str | None]]:
    filled = [Operand() if each is None else each for each in operands]
    return [part for each in filled for part in each[:-1]], [each.scaling for each in filled]
