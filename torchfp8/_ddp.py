"""Learns which DistributedDataParallel module, if any, a delayed layer runs in."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfp8._sharing import Sharing, sharings

_introduced: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_latest_group = ""


def group_for(sharing: Sharing) -> str:
    """The name of DDP's process group, or "". A checkpoint reruns a layer outside DDP's forward."""
    if torch._C._current_graph_task_id() == -1:
        sharing.ddp_group = _active_group()
    return sharing.ddp_group


def _active_group() -> str:
    active = DistributedDataParallel._active_ddp_module
    if active is None:
        return ""
    if active not in _introduced:
        _introduced.add(active)
        _introduce_peers(active)
    return active.process_group.group_name


def _introduce_peers(wrapper: DistributedDataParallel) -> None:
    """A layer whose weight DDP is told to ignore, such as a rank's own expert, has no peers."""
    names = {module: name for name, module in wrapper.module.named_modules()}
    peers: list[Sharing] = []
    for module, sharing in sharings(wrapper.module):
        is_ignored = f"{names[module]}.weight".lstrip(".") in wrapper.parameters_to_ignore
        sharing.ddp_peers = [] if is_ignored else peers
        if not is_ignored:
            peers.append(sharing)


def __getattr__(name: str) -> Any:
    # Dynamo guards on the result without tracing this, so it runs before each compiled call.
    global _latest_group
    if name != "guarded_group":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if torch._C._current_graph_task_id() == -1:
        _latest_group = _active_group()
    return _latest_group
