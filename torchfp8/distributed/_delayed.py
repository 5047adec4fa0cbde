"""Shares delayed scaling's amaxes among the ranks that share a layer, as backward ends."""

import weakref
from typing import Any

import torch
from torch import Tensor

from torchfp8._state.site_state import Call
from torchfp8._torch_compat import backward_pass_id, call_as_backward_ends, opaque_to_dynamo
from torchfp8.distributed._collectives import Groups, groups_of, reduce_amax
from torchfp8.distributed._parallel_state import ParallelState, state_of_layer


class _Waiting(dict[Groups, dict[ParallelState, None]]):
    """The layers whose amaxes each set of groups is to reduce."""

    def share(self) -> None:
        for groups, layers in self.items():
            _share(list(layers), groups)


# By backward pass. A pass owns its entry, so it goes when the pass ends or fails.
_waiting: weakref.WeakValueDictionary[int | None, _Waiting] = weakref.WeakValueDictionary()


@opaque_to_dynamo
def share_in_backward(
    output: Tensor, call: Call, layer_id: Tensor, ddp_group: str, mesh_groups: str
) -> Tensor:
    """`output`, whose backward has the layer's amaxes shared."""
    if not mesh_groups and (mesh := getattr(output, "device_mesh", None)) is not None:
        mesh_groups = " ".join(groups_of(mesh, range(mesh.ndim)))
    if call.compiling:
        return _ShareInBackward.apply(output, (call.pending, layer_id, ddp_group, mesh_groups))
    layer = state_of_layer(int(layer_id))
    assert layer is not None and output.grad_fn is not None  # noqa: PT018
    output.grad_fn.register_hook(lambda *_: share_after_backward(layer, ddp_group, mesh_groups))
    return output


class _ShareInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, arguments: tuple[Tensor, Tensor, str, str]) -> Tensor:
        ctx.arguments = arguments
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        traceable_share(*ctx.arguments)
        return grad, None


def share_after_backward(layer: ParallelState, ddp_group: str, mesh_groups: str) -> None:
    """Called in backward. A layer's peers take part too, as ranks may have run different ones."""
    if layer.ddp_peers == []:
        ddp_group = ""
    groups = (*ddp_group.split(), *mesh_groups.split())
    if not groups:
        return
    task = backward_pass_id()
    if (waiting := _waiting.get(task)) is None:
        waiting = _waiting[task] = _Waiting()
        call_as_backward_ends(waiting.share)
    layers = waiting.setdefault(groups, {})
    if layer in layers:
        return
    peers: list[ParallelState]
    if ddp_group and layer.ddp_peers:
        peers, layer.ddp_peers.have_new_amaxes = layer.ddp_peers, True
    elif ddp_group:  # The composable `replicate` gives DDP only parameters.
        peers = layer.cohort()
    else:
        peers = [peer for peer in layer.cohort() if peer.mesh_groups == mesh_groups]
    for peer in peers:
        history = peer.site.recipe.history
        if history is None or history.reduce_amax:
            layers[peer] = None
    layers[layer] = None


# It claims to write `pending`, so that compiled graphs keep it, and keep it in backward.
@torch.library.custom_op(
    "torchfp8::_share_after_backward", mutates_args=("pending",), tags=(torch.Tag.cudagraph_unsafe,)
)
def traceable_share(pending: Tensor, layer_id: Tensor, ddp_group: str, mesh_groups: str) -> None:
    if (layer := state_of_layer(int(layer_id))) is not None:
        share_after_backward(layer, ddp_group, mesh_groups)


def _share(layers: list[ParallelState], groups: Groups) -> None:
    states = [state for layer in layers for state in layer.site.amax_states()]
    # A layer that has never run may have left its state on the CPU.
    device = max((state.pending.device for state in states), key=lambda at: at.type != "cpu")
    for state in states:
        state.move_to(device)
    pending = torch.stack([state.pending for state in states])
    seen = torch.stack([state.seen for state in states])
    # Through `.data`: histories that were equal stay equal, so InputLineage need not look again.
    torch._foreach_copy_([state.pending.data for state in states], _merged(pending, seen, groups))
    for layer in layers:
        layer.has_shared_history = True


def _merged(pending: Tensor, seen: Tensor, groups: Groups) -> tuple[Tensor, ...]:
    """A row of `pending` is three amaxes and a count, and is new if the count is not `seen`."""
    amaxes, count = pending.split([3, 1], dim=1)
    is_new = count != seen
    shared = reduce_amax(torch.cat([amaxes * is_new, is_new.float()], dim=1), groups)
    amaxes, any_is_new = shared.split([3, 1], dim=1)
    merged = torch.cat([amaxes, torch.where(is_new, count, seen + 1)], dim=1)
    return torch.where(any_is_new > 0, merged, pending).unbind()
