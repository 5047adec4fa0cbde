"""One FP8 projection: what every converted module calls in place of `F.linear`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torchfp8 import _parallel
from torchfp8._history import AmaxState
from torchfp8._native import ops
from torchfp8._recipe import Recipe

ATTRIBUTE = "_float8"

# Called with the recipe, the delayed step if any, the input, the weight and the output.
Observer = Callable[[Recipe, Tensor | None, Tensor, Tensor, Tensor], None]


class Projection:
    """Holds all that torchfp8 adds to a module, under an attribute that starts with `_float8`."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        self.observer: Observer | None = None
        self.amax_state: AmaxState | None = None
        if recipe.history is not None:
            self.amax_state = AmaxState(recipe.history.amax_history_len, device)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        recipe, state = self.recipe, self.amax_state
        step = pending = None
        if recipe.history is not None and state is not None and not input.is_meta:
            state.move_to(input.device)
            step, pending = state.begin_step(recipe.history), state.pending
        if _parallel.is_involved(self, input, weight):
            output = _parallel.linear(self, input, weight, bias, recipe, step, pending)
        else:
            output = ops._linear.default(
                input, weight, bias, recipe.text, step, pending, torch.compiler.is_compiling()
            )
        if self.observer is not None:
            self.observer(recipe, step, input, weight, output)
        return output

    def move_to(self, device: torch.device) -> None:
        if self.amax_state is not None:
            self.amax_state.move_to(device)


def projections(model: nn.Module) -> Iterator[tuple[str, nn.Module, Projection]]:
    """Each projection of `model` once, with its name and its module."""
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Projection):
                suffix = attribute.removeprefix(ATTRIBUTE).lstrip("_")
                yield ".".join(filter(None, (name, suffix))), module, value
