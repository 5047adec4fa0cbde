"""Lets the layers that one forward calls on one tensor cast it once.

An in-place collective, or a write through `.data`, changes a tensor and leaves no trace. So this
serves only forwards that are known, or vouched, to make no such write.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._nn.block import matrix_of, recipe_of
from torchfp8._nn.linear import ConvertedLinear
from torchfp8._nn.projection import project
from torchfp8._nn.stand_in import (
    Answering,
    StandIn,
    base_of_adapter,
    call_with_base,
    runs_only_forward,
)
from torchfp8._state.snapshot import Snapshot, has_version
from torchfp8._tensor.operand import INPUT, CastSpec, Operand, casts_of_call
from torchfp8._torch_compat import in_selective_checkpoint

# These have a `__call__` of their own, which only raises. The last is PEFT's.
_NEVER_CALLED = ("ParameterDict", "ParameterList", "BufferDict")


def sharing_layers(module: nn.Module) -> dict[str, Any]:
    """Its children that are FP8 layers, or LoRA around one. None share while other code may run."""
    inner = list(module.modules())[1:]
    if not all(runs_only_forward(x) for x in inner if type(x).__name__ not in _NEVER_CALLED):
        return {}
    children = module._modules.items()
    layers = {name: x for name, x in children if isinstance(base_of_adapter(x), ConvertedLinear)}
    return layers if len(layers) > 1 else {}


def with_shared_casts(module: nn.Module, forward: Callable[[Any], Any]) -> Any:
    """`forward(module)`. The latest cast is a local of this call."""
    latest: list[tuple[Snapshot, CastSpec, Operand]] | None = []

    def shared(layer: ConvertedLinear, x: Tensor) -> Tensor:
        recipe = recipe_of(layer)
        # A policy replays operators by their order, and a recomputation comes after this call.
        if latest is None or recipe is None or in_selective_checkpoint():
            return layer(x)
        spec = casts_of_call(recipe.text, x, layer.weight).input
        if recipe.history is not None or not (any(spec) and has_version(x)):
            return layer(x)
        if not (latest and latest[0][0].shows(x) and spec.is_within(latest[0][1])):
            latest.clear()  # Its memory serves the cast that replaces it.
            parts = ops._cast_ahead.default([x], *spec.texts, INPUT, None, None)
            latest.append((Snapshot(x), spec, Operand(*parts)))
        return project(layer._float8, x, matrix_of(layer), layer.bias, latest[0][2])

    def answering(layer: nn.Module) -> Answering:
        answer = partial(call_with_base, layer, base=partial(shared, base_of_adapter(layer)))
        return Answering(layer, {"_float8_answer": answer})

    # TorchScript's tracer takes no operand, and a compiler merges equal casts itself.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return forward(module)
    layers = {name: answering(layer) for name, layer in sharing_layers(module).items()}
    try:
        return forward(StandIn(module, layers) if layers else module)
    finally:
        latest = None
