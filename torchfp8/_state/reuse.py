"""A weight's casts, kept from one microbatch to the next."""

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._recipe import History
from torchfp8._state.snapshot import Snapshot, has_version
from torchfp8._tensor.operand import WEIGHT, CastSpec, Operand
from torchfp8._torch_compat import in_selective_checkpoint


class ReusedWeight:
    """One site's, for the length of a `reuse_weights` block."""

    def __init__(self) -> None:
        self._stepping: list[object] = []
        self._kept: tuple[Snapshot, CastSpec, History | None, Operand] | None = None

    def pause_for(self, optimizer: object) -> None:
        """While its optimizer steps, a weight may change unseen before a closure runs the model."""
        self._stepping.append(optimizer)
        self._kept = None

    def resume_after(self, optimizer: object) -> None:
        if optimizer in self._stepping:
            self._stepping.remove(optimizer)

    def operand(
        self, weight: Tensor, spec: CastSpec, history: History | None, amaxes: Tensor | None
    ) -> Operand | None:
        """`history` and `amaxes` are delayed scaling's. With None, the layer casts as usual."""
        if self._stepping or not (any(spec) and has_version(weight)) or in_selective_checkpoint():
            return None
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # A replay must cast the weight of its own day.
        if self._kept is not None:
            snapshot, held, scaled_by, operand = self._kept
            if scaled_by == history and spec.is_within(held) and snapshot.shows(weight):
                return operand
            del operand
            self._kept = None  # Its memory serves the casts that replace it.
        if amaxes is not None:
            # The history may lag this weight, and a clipped cast would serve every microbatch.
            amaxes = amaxes.maximum(ops.amax(weight))
        operand = Operand(*ops._cast_ahead.default(weight, *spec.texts, WEIGHT, amaxes, None))
        self._kept = Snapshot(weight), spec, history, operand
        return operand
