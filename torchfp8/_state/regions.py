"""Which `torchfp8.autocast` a layer runs under, in forward and when a checkpoint reruns it.

torch's checkpoint restores only torch's own contexts. But autograd numbers the nodes that each
thread makes, so a region is a range of those numbers, and the node whose backward asks for the
recomputation shows which regions were open in forward. A region that was opened inside the
checkpointed function must not count, since the recomputation opens it again. So a region is
remembered only for the layers whose checkpoint began inside it.
"""

import itertools
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from torchfp8._native import _C
from torchfp8._recipe import Recipe

REMEMBERED_REGIONS = 4096
# A compiled function asks once, for all of its layers.
EVERY_LAYER = 0

# An autograd node's thread and sequence number.
Position = tuple[int, int]


@dataclass(frozen=True)
class Setting:
    enabled: bool
    recipe: Recipe | None


@dataclass(eq=False)
class _Region:
    setting: Setting
    serial: int
    thread: int
    start: int
    opened_under: Position | None  # The node whose backward was running.
    saving_hook: object
    end: int = sys.maxsize
    checkpointed_layers: set[int] = field(default_factory=set)

    def covers(self, layer: int) -> bool:
        layers = self.checkpointed_layers
        return layer == EVERY_LAYER or layer in layers or EVERY_LAYER in layers


@dataclass
class _Recomputation:
    """The latest one of a backward pass on a thread."""

    node: Position | None = None
    regions: list[_Region] = field(default_factory=list)  # Innermost first.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.regions: list[_Region] = []


class _Log:
    """The regions that had a checkpoint inside, of every thread."""

    def __init__(self) -> None:
        self.open: set[_Region] = set()
        self.closed: deque[_Region] = deque()
        self.last_forgotten: _Region | None = None

    def add(self, region: _Region) -> None:
        with _lock:
            self.open.add(region)

    def close(self, region: _Region) -> None:
        with _lock:
            self.open.remove(region)
            self.closed.append(region)
            if len(self.closed) > REMEMBERED_REGIONS:
                self.last_forgotten = self.closed.popleft()

    def around(self, node: Position) -> list[_Region]:
        """The regions in which `node` was made, innermost first."""
        thread, number = node
        with _lock:
            lost = self.last_forgotten
            if lost is not None and lost.thread == thread and number < lost.end:
                raise RuntimeError(
                    f"more than {REMEMBERED_REGIONS} torchfp8.autocast regions with checkpoints "
                    "have run since this checkpoint's forward, so its setting is forgotten. Call "
                    "backward sooner, or use fewer and larger regions."
                )
            closed = (region for region in reversed(self.closed) if region.thread == thread)
            recent = itertools.takewhile(lambda region: region.end > number, closed)
            regions = [
                region
                for region in itertools.chain(self.open, recent)
                if region.thread == thread and region.start <= number
            ]
        return sorted(regions, key=lambda region: region.serial, reverse=True)


_thread = _Thread()
_lock = threading.Lock()
_log = _Log()
# By backward pass and thread. A pass owns its entries, so they go when it ends or fails.
_recomputations: weakref.WeakValueDictionary[tuple[int, int], _Recomputation]
_recomputations = weakref.WeakValueDictionary()
_serials = itertools.count()
ever_used = False


# After a graph break in a `with` block, Dynamo would try to compile these two.
@torch._disable_dynamo
def open_region(setting: Setting) -> None:
    global ever_used
    ever_used = True
    running = _C.running_node_position()
    if running is not None:
        _recomputation_for(running)  # A nested backward will look for it.
    thread, start = _C.next_node_position()
    _thread.regions.append(_Region(setting, next(_serials), thread, start, running, _saving_hook()))


@torch._disable_dynamo
def close_region() -> None:
    region = _thread.regions.pop()
    region.end, region.saving_hook = _C.next_node_position()[1], None
    if region.checkpointed_layers:
        _log.close(region)


def setting_for(layer: int) -> Setting | None:
    """The setting for the layer with this id, which is about to run."""
    running = _C.running_node_position()
    regions = _thread.regions
    # A region around the call of backward has no say in a recomputation.
    if regions and (region := regions[-1]).opened_under == running:
        # A reentrant checkpoint runs inside a Function's forward; the other kind installs a hook.
        if not torch._C._is_fwd_grad_enabled() or _saving_hook() is not region.saving_hook:
            if not region.checkpointed_layers:
                _log.add(region)
            region.checkpointed_layers.add(layer)
        return region.setting
    if running is None:
        return None
    remembered = _recomputation_for(running).regions
    return next((region.setting for region in remembered if region.covers(layer)), None)


def _saving_hook() -> object:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def _keep_until_backward_ends(value: object) -> None:
    def release() -> None:
        nonlocal value
        value = None

    torch.autograd.Variable._execution_engine.queue_callback(release)


def _recomputation_for(node: Position) -> _Recomputation:
    task, thread = torch._C._current_graph_task_id(), _C.next_node_position()[0]
    with _lock:
        current = _recomputations.get((task, thread))
        if current is None:
            current = _recomputations[task, thread] = _Recomputation()
            _keep_until_backward_ends(current)
        if current.node == node:
            return current
        # A reentrant checkpoint runs a backward of its own, over nodes that it has just made.
        makers = [key for key in _recomputations if key[0] < task and key[1] == node[0]]
        outer = _recomputations.get(max(makers)) if makers else None
    regions = _log.around(node)
    if outer is not None:
        regions = [region for region in regions if region.opened_under == outer.node]
        regions += outer.regions
    current.node, current.regions = node, regions
    return current


def __getattr__(name: str) -> Any:
    # Dynamo does not trace into a module's __getattr__. It guards on the result, so this runs
    # before every call of a compiled function, a checkpoint's second call included.
    if name == "guarded_setting":
        return setting_for(EVERY_LAYER) if ever_used else None
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
