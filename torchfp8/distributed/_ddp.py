"""Learns which DistributedDataParallel module, if any, a delayed layer runs in."""

import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torchfp8._conversion.sites import converted_sites
from torchfp8._torch_compat import backward_pass_id, running_ddp
from torchfp8.distributed._parallel_state import DdpPeers, ParallelState, parallel_state

_peers: weakref.WeakKeyDictionary[DistributedDataParallel, DdpPeers] = weakref.WeakKeyDictionary()
_latest_group = ""


def group_for(state: ParallelState) -> str:
    """The name of DDP's process group, or "". A checkpoint reruns a layer outside DDP's forward."""
    if backward_pass_id() is None:
        state.ddp_group = _active_group()
    return state.ddp_group


def _active_group() -> str:
    active = running_ddp()
    if active is None:
        return ""
    if (peers := _peers.get(active)) is None:
        peers = _peers[active] = _introduce_peers(active)
    if peers.have_new_amaxes and active.find_unused_parameters:
        # A layer that this rank skips must keep step with the ranks that run it.
        peers.have_new_amaxes = False
        for site in (peer.site for peer in peers):
            if site.amax_state is not None and site.recipe.history is not None:
                site.amax_state.begin_step(site.recipe.history)
    return active.process_group.group_name


def _introduce_peers(wrapper: DistributedDataParallel) -> DdpPeers:
    """A layer whose weight DDP is told to ignore, such as a rank's own expert, has no peers."""
    peers = DdpPeers()
    for site, site_state in converted_sites(wrapper.module):
        name, state = f"{site.module_names[0]}.{site.parameter}", parallel_state(site_state)
        is_ignored = name.lstrip(".") in wrapper.parameters_to_ignore
        state.ddp_peers = DdpPeers() if is_ignored else peers
        if not is_ignored:
            peers.append(state)
    return peers


def __getattr__(name: str) -> Any:
    # Dynamo guards on the result without tracing this, so it runs before each compiled call.
    global _latest_group
    if name != "guarded_group":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if backward_pass_id() is None:
        _latest_group = _active_group()
    return _latest_group
