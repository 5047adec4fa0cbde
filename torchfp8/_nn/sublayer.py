"""The two ends of `h + after(f(before(h)))`, where f is attention or an MLP.

Each takes into one call of the block whatever runs no code but ours, and calls the rest as modules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfp8._nn.block import are_plain, block, is_same, recipe_of
from torchfp8._nn.norm import as_norm
from torchfp8._nn.stand_in import base_of_adapter, call_with_base, member


class Around(NamedTuple):
    """The norms that a decoder layer has before and after f. Given these, f adds the residual."""

    before: nn.Module | None
    after: nn.Module | None


def project_input(
    h: Tensor, around: Around | None, layers: Sequence[Any], stacks: bool = False
) -> tuple[list[Tensor], Tensor | None]:
    """The layers' outputs, or one of them all if they were stacked; and the residual, if any."""
    bases, joins, joined, recipe = list(map(base_of_adapter, layers)), [], [], None
    for base in bases if are_plain(h) else ():
        own = recipe_of(base)
        recipe = recipe or own
        joins.append(is_same(own, recipe))
        if joins[-1]:
            joined.append(base)
    if recipe is None:
        x, residual = normalize(h, around)
        return [layer(x) for layer in layers], residual

    before = None if around is None else around.before
    norm = as_norm(before, h)
    x = h if before is None or norm is not None else before(h)
    is_read = joined != list(layers)  # An adapter, or a layer that runs apart, reads the input.
    outputs = block(
        x,
        norm,
        joined,
        recipe,
        stacks=stacks and all(joins),
        returns_input=around is not None and x is h,
        returns_normalized=is_read and norm is not None,
    )
    normalized = outputs.pop() if is_read and norm is not None else x
    residual = None if around is None else outputs.pop() if x is h else h
    if not is_read:
        return outputs, residual
    answers = apart(outputs, joined)
    widened: dict[torch.dtype, Tensor] = {}
    for i, layer in enumerate(layers):
        if joins[i]:
            answers[i] = call_with_base(layer, normalized, lambda _, y=answers[i]: y, widened)  # type: ignore[misc]
        else:
            answers.insert(i, layer(normalized))
    return answers, residual


def apart(outputs: list[Tensor], layers: Sequence[Any]) -> list[Tensor]:
    """One output for each layer, where a stack has given one for all."""
    if len(outputs) == len(layers):
        return outputs
    return list(outputs[0].split([member(layer, "weight").shape[0] for layer in layers], dim=-1))


def normalize(h: Tensor, around: Around | None) -> tuple[Tensor, Tensor | None]:
    """`before(h)`, and the residual."""
    if around is None or around.before is None:
        return h, None if around is None else h
    if (norm := as_norm(around.before, h)) is None:
        return around.before(h), h
    x, residual = block(h, norm, returns_input=True)
    return x, residual


def project_output(x: Tensor, layer: Any, around: Around | None, residual: Tensor | None) -> Tensor:
    if around is not None and around.after is None and are_plain(x) and are_plain(residual):
        recipe = recipe_of(layer)
        adds = recipe is not None and layer._float8.adds_residual
        if adds and residual.shape == (*x.shape[:-1], member(layer, "weight").shape[0]):
            return block(x, None, [layer], recipe, residual=residual)[0]
    return add_residual(layer(x), around, residual)


def add_residual(x: Tensor, around: Around | None, residual: Tensor | None) -> Tensor:
    """`residual + after(x)`"""
    if around is None or residual is None:
        return x
    if around.after is None:
        return residual + x
    fits = are_plain(x, residual) and x.shape == residual.shape
    if (norm := as_norm(around.after, x) if fits else None) is None:
        return residual + around.after(x)
    return block(x, norm, residual=residual)[0]
