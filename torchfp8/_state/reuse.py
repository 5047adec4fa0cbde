"""A weight's casts, kept from one microbatch to the next."""

import functools
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._recipe import History
from torchfp8._state.snapshot import Snapshot, has_version
from torchfp8._tensor.operand import WEIGHT, CastSpec, Operand
from torchfp8._torch_compat import (
    in_selective_checkpoint,
    is_tracing_operators,
    is_watched,
    watch_for_writes,
)

# For each storage, a token that is replaced after any write. Several weights may share a storage.
_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def _contents_of(weight: Tensor) -> object | None:
    """None if writes to it cannot be seen."""
    storage = weight.untyped_storage()
    if not is_watched(weight) or storage not in _contents:
        _contents[storage] = object() if watch_for_writes(weight) else None
    return _contents[storage]


class ReusedWeight:
    """One site's, for the length of a `reuse_weights` block."""

    def __init__(self) -> None:
        self._stepping: list[object] = []
        self._kept: tuple[list[Snapshot], CastSpec, object, Operand] | None = None

    def pause_for(self, optimizer: object) -> None:
        """While its optimizer steps, a weight may change unseen before a closure runs the model."""
        self._stepping.append(optimizer)
        self._kept = None

    def resume_after(self, optimizer: object) -> None:
        if optimizer in self._stepping:
            self._stepping.remove(optimizer)

    def operand(
        self, weights: list[Tensor], spec: CastSpec, history: History | None, amaxes: list[Tensor]
    ) -> Operand | None:
        """For one weight, or a stack. `history` and `amaxes` are delayed scaling's.

        With None, the layer casts as usual.
        """

        def cast() -> Operand:
            known = None
            if amaxes:
                # The history may lag a weight, and a clipped cast would serve every microbatch.
                known = functools.reduce(torch.maximum, [*amaxes, *map(ops.amax, weights)])
            return Operand(*ops._cast_ahead.default(weights, *spec.texts, WEIGHT, known, None))

        return self._kept_or(cast, weights, spec, history)

    def stack_operand(self, stack: Tensor, source: Tensor, spec: CastSpec) -> Operand | None:
        """For experts. `stack` is a view of `source`, or of a copy of it that this call made."""
        if not has_version(stack):
            return None
        if stack.untyped_storage() is not source.untyped_storage() and stack._version > 0:
            return None  # The copy has been written to.

        def cast() -> Operand:
            return Operand(*ops._grouped_quantize.default(stack, None, len(stack), *spec.texts))

        form = stack.storage_offset(), stack.shape, stack.stride(), stack.dtype
        return self._kept_or(cast, [source], spec, form)

    def _kept_or(
        self, cast: Callable[[], Operand], weights: list[Tensor], spec: CastSpec, made_by: object
    ) -> Operand | None:
        """`made_by` is whatever else the casts depend on."""
        are_real = all(has_version(x) and not x.is_meta for x in weights)
        if self._stepping or not (any(spec) and are_real) or in_selective_checkpoint():
            return None
        if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # A replay must cast the weight of its own day.
        if is_tracing_operators():
            return None  # Its casts are not real, and a graph must not hold ours as constants.
        if None in (contents := list(map(_contents_of, weights))):
            warnings.warn(
                "torchfp8: reuse_weights casts a weight as usual, since it lies in a mapped file "
                "or in shared memory, where writes cannot be seen. Clone it, or move it to a GPU.",
                stacklevel=2,
            )
            return None
        made_by = made_by, contents
        if self._kept is not None:
            snapshots, held, held_by, operand = self._kept
            if (
                held_by == made_by
                and spec.is_within(held)
                and all(map(Snapshot.shows, snapshots, weights))
            ):
                return operand
            del operand
            self._kept = None  # Its memory serves the casts that replace it.
        operand = cast()
        self._kept = list(map(Snapshot, weights)), spec, made_by, operand
        return operand
