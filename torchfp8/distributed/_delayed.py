"""Shares delayed scaling's amaxes among the ranks that share a layer, as backward ends."""

import weakref

import torch
from torch import Tensor

from torchfp8.distributed._collectives import Groups, reduce_amax
from torchfp8.distributed._parallel_state import Sharing, sharing_of


class _Waiting(dict[Groups, dict[Sharing, None]]):
    """The layers whose amaxes each set of groups is to reduce."""

    def share(self) -> None:
        for groups, layers in self.items():
            _share(list(layers), groups)


# By backward pass. A pass owns its entry, so it goes when the pass ends or fails.
_waiting: weakref.WeakValueDictionary[int, _Waiting] = weakref.WeakValueDictionary()


def share_after_backward(sharing: Sharing, ddp_group: str, mesh_groups: str) -> None:
    """Called in backward. A layer's peers take part too, as ranks may have run different ones."""
    if sharing.ddp_peers == []:
        ddp_group = ""
    groups = (*ddp_group.split(), *mesh_groups.split())
    if not groups:
        return
    task = torch._C._current_graph_task_id()
    if (waiting := _waiting.get(task)) is None:
        waiting = _waiting[task] = _Waiting()
        torch.autograd.Variable._execution_engine.queue_callback(waiting.share)
    layers = waiting.setdefault(groups, {})
    if sharing in layers:
        return
    peers: list[Sharing]
    if ddp_group and sharing.ddp_peers:
        peers, sharing.ddp_peers.have_new_amaxes = sharing.ddp_peers, True
    elif ddp_group:  # The composable `replicate` gives DDP only parameters.
        peers = sharing.family
    else:
        peers = [peer for peer in sharing.family if peer.mesh_groups == mesh_groups]
    for peer in peers:
        history = peer.projection.recipe.history
        if history is None or history.reduce_amax:
            layers[peer] = None
    layers[sharing] = None


# It claims to write `pending`, so that compiled graphs keep it, and keep it in backward.
@torch.library.custom_op(
    "torchfp8::_share_after_backward", mutates_args=("pending",), tags=(torch.Tag.cudagraph_unsafe,)
)
def traceable_share(pending: Tensor, ticket: Tensor, ddp_group: str, mesh_groups: str) -> None:
    if (sharing := sharing_of(int(ticket))) is not None:
        share_after_backward(sharing, ddp_group, mesh_groups)


def _share(layers: list[Sharing], groups: Groups) -> None:
    states = [state for layer in layers for state in layer.projection.amax_states()]
    # A layer that has never run may have left its state on the CPU.
    device = max((state.pending.device for state in states), key=lambda at: at.type != "cpu")
    for state in states:
        state.move_to(device)
    pending = torch.stack([state.pending for state in states])
    seen = torch.stack([state.seen for state in states])
    torch._foreach_copy_([state.pending for state in states], _merged(pending, seen, groups))
    for layer in layers:
        layer.has_history = True


def _merged(pending: Tensor, seen: Tensor, groups: Groups) -> tuple[Tensor, ...]:
    """A row of `pending` is three amaxes and a count, and is new if the count is not `seen`."""
    amaxes, count = pending.split([3, 1], dim=1)
    is_new = count != seen
    shared = reduce_amax(torch.cat([amaxes * is_new, is_new.float()], dim=1), groups)
    amaxes, any_is_new = shared.split([3, 1], dim=1)
    merged = torch.cat([amaxes, torch.where(is_new, count, seen + 1)], dim=1)
    return torch.where(any_is_new > 0, merged, pending).unbind()
