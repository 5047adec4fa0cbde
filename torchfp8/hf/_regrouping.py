"""Tensors whose rows transformers splits, joins or reorders as it loads them.

Its converters would dequantize a stored weight. So they run on row numbers, and the codes and
scales then move as those did.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading

Shapes = Mapping[str, tuple[int, ...]]

_MOVE_ROWS = (loading.Chunk, loading.Concatenate, loading.Interleave, loading.PermuteForRope)


class Regrouping(NamedTuple):
    """On each side, the tensors count as one below the other, and leading dimensions as rows."""

    sources: Shapes
    targets: Shapes
    #: For each row of the targets, its place among those of the sources.
    order: Tensor

    def reversed(self) -> "Regrouping":
        return Regrouping(self.targets, self.sources, self.order.argsort())


def heights_of(shapes: Shapes) -> list[int]:
    return [math.prod(shape[:-1]) for shape in shapes.values()]


def regrouping_by(
    converter: loading.WeightConverter, skeleton: PreTrainedModel, sources: Shapes, targets: Shapes
) -> Regrouping | None:
    """Both sides are in the order of its patterns. None if it does more than move whole rows."""
    shapes = [*sources.values(), *targets.values()]
    patterns = converter.source_patterns, converter.target_patterns
    if (
        [len(sources), len(targets)] != list(map(len, patterns))
        or len({(len(shape), shape[-1:]) for shape in shapes}) > 1
        or sum(heights := heights_of(sources)) != sum(heights_of(targets))
        or not _moves_only_rows(converter.operations, len(shapes[0]))
    ):
        return None
    numbers = torch.arange(sum(heights), device="cpu").split(heights)
    moved = {
        pattern: own.view(*shape[:-1], 1)
        for pattern, own, shape in zip(patterns[0], numbers, sources.values(), strict=True)
    }
    for step in converter.operations:
        moved = step.convert(moved, *patterns, config=skeleton.config)
    if [moved[x].shape[:-1] for x in patterns[1]] != [shape[:-1] for shape in targets.values()]:
        return None
    return Regrouping(sources, targets, torch.cat([moved[x].flatten() for x in patterns[1]]))


def _moves_only_rows(steps: Sequence[loading.ConversionOps], dims: int) -> bool:
    return all(isinstance(x, _MOVE_ROWS) and 0 <= getattr(x, "dim", 0) < dims - 1 for x in steps)
