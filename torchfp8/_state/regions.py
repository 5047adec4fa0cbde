"""Which `torchfp8.autocast` a layer runs under, in forward and when a checkpoint reruns it.

A recomputation opens the regions inside the checkpointed function again, so it needs one fact: the
setting under which its checkpoint began. Nothing tells us when one begins. But no setting changes
between then and the first layer or region inside it, so each of those records what it finds:

- for torch's non-reentrant checkpoints, against the checkpoint itself;
- for any other, against the sequence numbers of the autograd nodes made since the last record. A
  reentrant checkpoint is such a node, and it is the running one when it recomputes.
"""

import threading
import weakref
from collections import deque
from dataclasses import dataclass

from torchfp8._native import _C
from torchfp8._recipe import Recipe
from torchfp8._state.checkpoints import Checkpoints, running_checkpoints
from torchfp8._torch_compat import in_function_forward, never_compiled

REMEMBERED_SPANS = 16384

# An autograd node's thread and sequence number.
Position = tuple[int, int]
# Tells recomputations apart: the running node, and the hook of a non-reentrant one.
Pass = tuple[Position | None, object]


@dataclass(frozen=True)
class Setting:
    enabled: bool
    recipe: Recipe | None


@dataclass
class _Region:
    setting: Setting
    opened_in: Pass
    foreign_hook: object
    has_foreign_checkpoint: bool = False


@dataclass
class _Span:
    """Consecutive nodes of one thread, whose checkpoints began under one setting."""

    setting: Setting
    thread: int
    start: int
    end: int


class _Spans:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.spans: deque[_Span] = deque()
        self.forgotten_below: dict[int, int] = {}  # By thread.

    def add(self, span: _Span) -> None:
        with self.lock:
            self.spans.append(span)
            if len(self.spans) > REMEMBERED_SPANS:
                oldest = self.spans.popleft()
                self.forgotten_below[oldest.thread] = oldest.end

    def setting_of(self, node: Position) -> Setting | None:
        thread, number = node
        with self.lock:
            if number < self.forgotten_below.get(thread, 0):
                raise RuntimeError(
                    f"torchfp8.autocast has switched more than {REMEMBERED_SPANS} times since this "
                    "checkpoint's forward, so its setting is forgotten. Call backward sooner, or "
                    "use torch's checkpoint with use_reentrant=False."
                )
            for span in reversed(self.spans):
                if span.thread == thread and span.start <= number:
                    return span.setting if number < span.end else None
        return None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.regions: list[_Region] = []
        self.recorded_below = 0  # A sequence number.
        self.span: _Span | None = None  # The latest, while it may grow.


_thread = _Thread()
_spans = _Spans()
# For torch's non-reentrant checkpoints: the setting under which each began, and for each of their
# recomputations, the node that asked for it.
_began_under: weakref.WeakKeyDictionary[object, Setting | None] = weakref.WeakKeyDictionary()
_asked_by: weakref.WeakKeyDictionary[object, Position | None] = weakref.WeakKeyDictionary()
ever_used = False


# After a graph break in a `with` block, Dynamo would try to compile these two.
@never_compiled
def open_region(setting: Setting) -> None:
    global ever_used
    ever_used = True
    setting_now()
    checkpoints = running_checkpoints()
    _thread.regions.append(_Region(setting, _pass_of(checkpoints), checkpoints.foreign_hook))


@never_compiled
def close_region() -> None:
    try:
        setting_now()
    finally:
        _thread.regions.pop()


def setting_now() -> Setting | None:
    """The setting in effect, which this also records for the checkpoints that have just begun."""
    checkpoints = running_checkpoints()
    node, recomputation = this_pass = _pass_of(checkpoints)
    # A region around the call of backward has no say in a recomputation.
    regions = [region for region in _thread.regions if region.opened_in == this_pass]
    if recomputation is not None:
        inherited = _began_under.get(checkpoints.recomputed)
    else:
        inherited = None if node is None else _spans.setting_of(node)
    setting = regions[-1].setting if regions else inherited

    for checkpoint in checkpoints.entered:
        _began_under.setdefault(checkpoint, setting)
    if in_function_forward():
        _record_new_nodes(setting, setting)
    else:
        _record_new_nodes(setting, _foreign_setting(checkpoints.foreign_hook, regions, inherited))
    return setting


def _pass_of(checkpoints: Checkpoints) -> Pass:
    node, recomputation = _C.running_node_position(), checkpoints.recomputation
    # Under another node, the recomputed function has called a backward of its own.
    if recomputation is not None and _asked_by.setdefault(recomputation, node) != node:
        return node, None
    return node, recomputation


def _foreign_setting(
    hook: object, regions: list[_Region], inherited: Setting | None
) -> Setting | None:
    """The setting under which another library's non-reentrant checkpoint may have begun.

    Any node inside one may ask for its recomputation, so a region that was opened inside it must
    not count. Such a region was opened under the same hook.
    """
    if regions and hook is not None and hook is not regions[-1].foreign_hook:
        regions[-1].has_foreign_checkpoint = True
    around = (region.setting for region in reversed(regions) if region.has_foreign_checkpoint)
    return next(around, None if hook is None else inherited)


def _record_new_nodes(in_effect: Setting | None, to_recompute_with: Setting | None) -> None:
    thread, end = _C.next_node_position()
    start, span = _thread.recorded_below, _thread.span
    _thread.recorded_below = end
    if to_recompute_with is None:
        if span is not None and span.setting is not in_effect:
            _thread.span = None
    elif span is not None and span.setting is to_recompute_with:
        span.end = end
    elif start < end:
        _thread.span = _Span(to_recompute_with, thread, start, end)
        _spans.add(_thread.span)


def __getattr__(name: str) -> Setting | None:
    # Dynamo does not trace into a module's __getattr__. It guards on the result, so this runs
    # before every call of a compiled function, a checkpoint's second call included.
    if name == "guarded_setting":
        return setting_now() if ever_used else None
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
