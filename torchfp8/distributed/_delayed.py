"""Shares delayed scaling's amaxes among the ranks that share a layer, as backward ends.

Note [Shared histories]
Under DDP and FSDP2, ranks may run different layers, or none, and different numbers of microbatches.
So the wrapper asks for the all-reduce, never a layer: for all of its layers, in the backward pass
that reduces its gradients. Any other pass withholds its amaxes until that one. So the histories
stay equal on all ranks, which an FP8 gather relies on. Tensor-parallel ranks do run the same
layers, and there each layer asks for itself.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchfp8._native import ops
from torchfp8._state.history import AmaxState
from torchfp8._torch_compat import backward_pass_id, call_as_backward_ends
from torchfp8.distributed._collectives import Groups, reduce_amax
from torchfp8.distributed._parallel_state import ParallelState


class Shared:
    """The histories that one all-reduce serves, in an order that all ranks know."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.is_due = groups, False
        self.states: dict[AmaxState, None] = {}
        #: Those whose ranks along every dimension of their mesh are in `groups`.
        self.layers: set[ParallelState] = set()

    def add(self, layers: Iterable[ParallelState], states: Iterable[AmaxState]) -> None:
        self.layers.update(layers)
        self.states.update(dict.fromkeys(states))

    def finish(self) -> None:
        """A row of `pending` is three amaxes and a count, and is new if the count is not `seen`."""
        if not (states := list(self.states)) or not self.groups:
            return
        pending = torch.stack([state.pending for state in states])
        seen = torch.stack([state.seen for state in states])
        amaxes, count = pending.split([3, 1], dim=1)
        is_new = count != seen
        news = torch.cat([amaxes * is_new, is_new.float()], dim=1)
        if any(state.withheld is not None for state in states):
            pairs = zip(states, news, strict=True)
            earlier = [row if x.withheld is None else x.withheld for x, row in pairs]
            news = torch.maximum(news, torch.stack(earlier))
        if self.is_due:
            amaxes, any_is_new = reduce_amax(news, self.groups).split([3, 1], dim=1)
            merged = torch.cat([amaxes, torch.where(is_new, count, seen + 1)], dim=1)
            pending = torch.where(any_is_new > 0, merged, pending)
            for layer in self.layers:
                layer.has_shared_history = True
        else:
            pending = torch.cat([amaxes, seen], dim=1)
        for state, row in zip(states, [None] * len(states) if self.is_due else news, strict=True):
            state.withheld = row
        # Through `.data`, so that a graph that has saved it sees no new version.
        torch._foreach_copy_([state.pending.data for state in states], pending.unbind())


# By backward pass and groups. A pass owns its entries, so they go when it ends or fails.
_waiting: weakref.WeakValueDictionary[object, Shared] = weakref.WeakValueDictionary()


def as_backward_ends(groups: Groups) -> Shared:
    """What the running backward pass will share over `groups`."""
    key = backward_pass_id(), groups
    if (shared := _waiting.get(key)) is None:
        shared = _waiting[key] = Shared(groups)
        call_as_backward_ends(shared.finish)
    return shared


def histories(
    layers: Iterable[ParallelState], device: torch.device, own: bool = False
) -> list[AmaxState]:
    """Those to share: each layer's own and, unless `own`, the one that `autocast` now calls for."""
    return [
        site.state_for(recipe.history, device)
        for site in (layer.site for layer in layers)
        for recipe in (site.recipe, None if own else site.recipe_in_effect())
        if recipe is not None and recipe.history is not None and recipe.history.reduce_amax
    ]


def keep_step(states: Iterable[AmaxState]) -> None:
    """Takes the shared amaxes into the histories of the layers that this rank did not run."""
    for state in dict.fromkeys(states):
        ops._advance_history.default(state.history, state.seen, state.pending, True, 0.0)


def after_forward(states: list[AmaxState], output: object, in_backward: Callable[[], None]) -> None:
    """`in_backward` is called as a gradient reaches a wrapper's `output`."""
    keep_step(states)
    for tensor in _tensors_in(output) if torch.is_grad_enabled() else ():
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: in_backward())


def _tensors_in(value: object) -> Iterator[Tensor]:
    """Wherever a wrapper looks for them: FSDP2 in pytrees, and DDP in other containers too."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, list | tuple | Mapping):
            yield from _tensors_in(list(leaf.values() if isinstance(leaf, Mapping) else leaf))
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors_in([getattr(leaf, x.name) for x in dataclasses.fields(leaf)])
