"""The owner of delayed scaling's state. csrc/core/history.h has the rules by which it moves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._recipe import History

OPERANDS = ("input", "weight", "grad_output")
# `seen` from the load of a history until the next forward, which takes it for a record of nothing.
_JUST_LOADED = -1


class AmaxState:
    """One layer's amaxes.

    These are no buffers, on purpose: `model.to(dtype)` would round them, `to_empty` would fill
    them with garbage, and DDP would overwrite them with rank 0's.
    """

    #: Amaxes that wait for the backward pass in which ranks share them.
    withheld: Tensor | None = None

    def __init__(self, length: int, device: torch.device) -> None:
        if device.type == "meta":
            device = torch.device("cpu")
        with torch.inference_mode(False):
            self.history = torch.zeros(length, len(OPERANDS), dtype=torch.float32, device=device)
            self.seen = self.history.new_zeros(1)
            self.pending = self.history.new_zeros(len(OPERANDS) + 1)
        self._place(device)

    def move_to(self, device: torch.device) -> None:
        if device != self.history.device and device.type != "meta":
            self._place(device)

    def _place(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.history = self.history.to(device)
            self.seen = self.seen.to(device)
            self.pending = self.pending.to(device)
            self.withheld = None if self.withheld is None else self.withheld.to(device)
            self.anchor = self.history.new_zeros(1).requires_grad_()
        for tensor in (self.history, self.seen, self.pending, self.anchor):
            # Inductor gives up CUDA graphs where a graph writes to an input that may move.
            torch._dynamo.mark_static_address(tensor, guard=False)

    def settled_history(self) -> Tensor:
        """A copy of the history as the next forward will leave it."""
        history = self.history.clone()
        ops._advance_history(history, self.seen.clone(), self.pending, True, 0.0)
        return history

    def load(self, history: Tensor | None) -> None:
        """Replaces the history, or empties it: in place, since CUDA graphs hold its address."""
        with torch.no_grad():
            if history is None:
                self.history.zero_()
            else:
                self.history.copy_(history)
        self.seen.fill_(_JUST_LOADED)
        self.pending.zero_()
        self.withheld = None

    def notice_loaded_weights(self) -> None:
        """Empties a history that has run with other weights. One that is just loaded stays."""
        self.load(self.history.where(self.seen == _JUST_LOADED, 0))

    def begin_step(self, settings: History) -> Tensor:
        """Takes in what backward has recorded, and returns the amaxes to scale by."""
        self._allow_changes()
        step = ops._advance_history(self.history, self.seen, self.pending, *_reduction(settings))
        return self._by_function(step, settings) if callable(settings.amax_compute_algo) else step

    @staticmethod
    def begin_steps(states: list[AmaxState], settings: History, sharing: int) -> Tensor:
        """A row from each one's `begin_step`, then the maxima of the first `sharing` rows."""
        if callable(settings.amax_compute_algo):
            steps = torch.stack([state.begin_step(settings) for state in states])
            return torch.cat([steps, steps[:sharing].amax(0, keepdim=True)])
        for state in states:
            state._allow_changes()
        histories, seen = [x.history for x in states], [x.seen for x in states]
        pendings = [x.pending for x in states]
        return ops._advance_histories(histories, seen, pendings, *_reduction(settings), sharing)

    def _allow_changes(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            _AllowChanges.apply(self.anchor, self.history, self.seen, self.pending)

    def _by_function(self, step: Tensor, settings: History) -> Tensor:
        algo: Any = settings.amax_compute_algo
        chosen = algo(self.history.clone())
        if not isinstance(chosen, Tensor) or chosen.shape != (len(OPERANDS),):
            got = tuple(chosen.shape) if isinstance(chosen, Tensor) else type(chosen).__name__
            raise ValueError(
                f"amax_compute_algo returned {got}. It must reduce the history, which is "
                f"{tuple(self.history.shape)}, over dimension 0 to a tensor of shape (3,)."
            )
        chosen = chosen.float() * 2.0**settings.margin
        # A zero has the operand measured instead.
        usable = (self.history[0] > 0) & chosen.isfinite()
        return torch.cat([torch.where(usable, chosen, 0.0), step[len(OPERANDS) :]])


def _reduction(settings: History) -> tuple[bool, float]:
    return settings.amax_compute_algo == "most_recent", settings.margin


class _AllowChanges(torch.autograd.Function):
    """Lets the state change between a compiled graph's forward and its backward.

    A second call of the layer changes it. The compiler checks the version of every tensor that it
    saves, unless some Function keeps that tensor directly on its context and reads it in backward.
    The result is dropped, so none of this is left in the compiled graph.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, history: Tensor, seen: Tensor, pending: Tensor) -> Tensor:
        ctx.state = history, seen, pending
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad + sum(tensor.sum() for tensor in ctx.state), None, None, None
