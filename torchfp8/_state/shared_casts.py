"""Hands casts and amaxes from one module to the next, within one call of code that is known.

Note [Shared casts]
An in-place collective, or a write through `.data`, changes a tensor and leaves no trace. So a cast
serves twice only where the code in between is known to make no such write. The forward of a known
class opens a `Scope`, whose members are the modules that it reaches through known, unhooked code.
Only members give to it and take from it, and it ends with that call, however the call ends.
torchfp8/_conversion/sharing.py decides what is known.
"""

import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._recipe import History
from torchfp8._state.history import AmaxState, InputLineage
from torchfp8._state.snapshot import Snapshot, has_version
from torchfp8._tensor.operand import INPUT, LayerCasts, Operand
from torchfp8._torch_compat import saved_tensor_hooks

Result = TypeVar("Result")

_input_ids = itertools.count()


class _Report(NamedTuple):
    of: Snapshot
    kind: str
    amaxes: Tensor


class _Cast(NamedTuple):
    of: Snapshot
    input_id: int
    casts: LayerCasts
    history: tuple[History, int] | None  # What scaled it, under delayed scaling.
    operand: Operand


class Scope:
    """It holds the latest report and the latest cast."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.members = set(map(id, modules))
        self.checkpoint = saved_tensor_hooks()
        self.report: _Report | None = None
        self.cast: _Cast | None = None

    def run(self, forward: Callable[[], Result]) -> Result:
        outer, _thread.scope = _thread.scope, self
        try:
            return forward()
        finally:
            _thread.scope, self.cast = outer, None

    def give(self, x: Tensor, kind: str, amaxes: Tensor | None) -> None:
        """`amaxes` is what the producer of `x` measured, when asked for a report of `kind`."""
        if amaxes is not None and has_version(x):
            self.report = _Report(Snapshot(x), kind, amaxes)


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


def scope_of(module: nn.Module) -> Scope | None:
    scope = _thread.scope
    if scope is None or id(module) not in scope.members:
        return None
    # A checkpoint that began inside the scope is recomputed outside it, and must do the same work.
    return scope if scope.checkpoint == saved_tensor_hooks() else None


class SharedInput:
    """One call of a layer in a scope. `state` and `settings` are delayed scaling's."""

    def __init__(self, scope: Scope, state: AmaxState | None, settings: History | None) -> None:
        self._scope, self._state, self._settings = scope, state, settings
        self._input_id: int | None = None

    def operand(
        self, x: Tensor, casts: LayerCasts, delayed_amaxes: Tensor | None
    ) -> Operand | None:
        """The cast of `x`: an earlier layer's if that is what this one would make."""
        if not (any(casts.input) and has_version(x)):
            return None
        scope, history = self._scope, self._history()
        if (earlier := scope.cast) is not None and earlier.of.shows(x):
            self._input_id = earlier.input_id
            if earlier.history == history and casts.input.is_within(earlier.casts.input):
                return earlier.operand
        else:
            self._input_id = next(_input_ids)
        earlier = scope.cast = None  # Its memory serves the cast that replaces it.
        report, reported = scope.report, None
        if history is None and report and report.kind == casts.input_report and report.of.shows(x):
            reported = report.amaxes
        parts = ops._cast_ahead.default(x, *casts.input.texts, INPUT, delayed_amaxes, reported)
        scope.cast = _Cast(Snapshot(x), self._input_id, casts, history, Operand(*parts))
        return scope.cast.operand

    def follow_backward(self, output: Tensor) -> None:
        lineage, input_id = self._state.lineage if self._state else None, self._input_id
        if lineage is not None and input_id is not None and output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: lineage.follow_record(input_id))

    def _history(self) -> tuple[History, int] | None:
        if self._state is None or self._settings is None:
            return None
        if self._state.lineage is None:
            self._state.lineage = InputLineage()
        return self._settings, self._state.lineage.fingerprint(self._state)
