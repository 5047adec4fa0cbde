"""Learns which DistributedDataParallel module, if any, a delayed layer runs in."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchfp8.distributed._parallel_state import DdpPeers, Sharing, sharings

_peers: weakref.WeakKeyDictionary[DistributedDataParallel, DdpPeers] = weakref.WeakKeyDictionary()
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
    if (peers := _peers.get(active)) is None:
        peers = _peers[active] = _introduce_peers(active)
    if peers.have_new_amaxes and active.find_unused_parameters:
        # A layer that this rank skips must keep step with the ranks that run it.
        peers.have_new_amaxes = False
        for projection in (peer.projection for peer in peers):
            if projection.amax_state is not None and projection.recipe.history is not None:
                projection.amax_state.begin_step(projection.recipe.history)
    return active.process_group.group_name


def _introduce_peers(wrapper: DistributedDataParallel) -> DdpPeers:
    """A layer whose weight DDP is told to ignore, such as a rank's own expert, has no peers."""
    names = {module: name for name, module in wrapper.module.named_modules()}
    peers = DdpPeers()
    for module, sharing in sharings(wrapper.module):
        is_ignored = f"{names[module]}.weight".lstrip(".") in wrapper.parameters_to_ignore
        sharing.ddp_peers = DdpPeers() if is_ignored else peers
        if not is_ignored:
            peers.append(sharing)
    return peers


def __getattr__(name: str) -> Any:
    # Dynamo guards on the result without tracing this, so it runs before each compiled call.
    global _latest_group
    if name != "guarded_group":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if torch._C._current_graph_task_id() == -1:
        _latest_group = _active_group()
    return _latest_group
