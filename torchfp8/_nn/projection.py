"""One FP8 projection: what every converted module calls in place of `F.linear`."""

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._recipe import History, Recipe
from torchfp8._state.autocast import current_setting
from torchfp8._state.history import AmaxState
from torchfp8.distributed import _parallel
from torchfp8.distributed._parallel_state import Sharing

ATTRIBUTE = "_float8"
# With a history's length, names the state that a layer keeps for a recipe of autocast's.
_AUTOCAST_STATE = "_autocast_state_"

# Called with the recipe, the delayed step if any, the input, the weight and the output.
Observer = Callable[[Recipe, Tensor | None, Tensor, Tensor, Tensor], None]


class Projection:
    """Holds all that torchfp8 adds to a module, under an attribute that starts with `_float8`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Projection":
        projection = super().__new__(cls)
        _alive.add(projection)  # Here, since copies and unpickled ones skip __init__.
        return projection

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe = recipe
        self.observer: Observer | None = None
        self.sharing = Sharing(self)
        self.amax_state: AmaxState | None = None
        if recipe.history is not None:
            self.amax_state = AmaxState(recipe.history.amax_history_len, device)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        recipe = self.recipe_in_effect()
        if recipe is None:
            return _parallel.high_precision_linear(self.sharing, input, weight, bias)
        step = pending = None
        if recipe.history is not None and not input.is_meta:
            state = self.state_for(recipe.history, input.device)
            step, pending = state.begin_step(recipe.history), state.pending
        if _parallel.is_involved(self.sharing, input, weight, step):
            output = _parallel.linear(self.sharing, input, weight, bias, recipe, step, pending)
        else:
            output = ops._linear.default(
                input, weight, bias, recipe.text, step, pending, torch.compiler.is_compiling()
            )
        if self.observer is not None:
            self.observer(recipe, step, input, weight, output)
        return output

    def recipe_in_effect(self) -> Recipe | None:
        """The recipe for a call made now. None where `torchfp8.autocast` has FP8 off."""
        setting = current_setting(self)
        if setting is None:
            return self.recipe
        if not setting.enabled:
            return None
        return self.recipe if setting.recipe is None else setting.recipe

    def state_for(self, settings: History, device: torch.device) -> AmaxState:
        """The layer's own state if its length suits `settings`, else one kept for autocast."""
        own, state = self.recipe.history, self.amax_state
        if state is None or own is None or own.amax_history_len != settings.amax_history_len:
            length = operator.index(settings.amax_history_len)
            if torch.compiler.is_dynamo_compiling():
                _add_states_while_tracing(length, device)
            state = self.autocast_state(length, device)
        state.move_to(device)
        return state

    def autocast_state(self, length: int, device: torch.device) -> AmaxState:
        name = f"{_AUTOCAST_STATE}{length}"
        if not hasattr(self, name):
            setattr(self, name, AmaxState(length, device))
        return getattr(self, name)

    def amax_states(self) -> list[AmaxState]:
        """The layer's own state, and those that it keeps for autocast."""
        return [value for value in vars(self).values() if isinstance(value, AmaxState)]

    def move_to(self, device: torch.device) -> None:
        for state in self.amax_states():
            state.move_to(device)


_alive: weakref.WeakSet[Projection] = weakref.WeakSet()


def _add_states_while_tracing(length: int, device: torch.device) -> bool:
    """State must be an input of the graph, and layers that share a graph must all have it."""
    for projection in list(_alive):
        projection.autocast_state(length, device)
    return True


# torch.compiler.assume_constant_result, without its import of Dynamo: run it, do not trace it.
_add_states_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def projections(model: nn.Module) -> Iterator[tuple[str, nn.Module, Projection]]:
    """Each projection of `model` once, with its name and its module."""
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Projection):
                suffix = attribute.removeprefix(ATTRIBUTE).lstrip("_")
                yield ".".join(filter(None, (name, suffix))), module, value
