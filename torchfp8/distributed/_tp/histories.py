"""Has a tensor-parallel layer's backward share its delayed amaxes: Note [Shared histories]."""

from typing import Any

import torch
from torch import Tensor

from torchfp8._state.site_state import Call
from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._delayed import as_backward_ends
from torchfp8.distributed._parallel_state import state_of_layer


@torch.compiler.allow_in_graph
def share_in_backward(output: Any, call: Call, layer_id: Tensor) -> Tensor:
    groups = " ".join(groups_of(output.device_mesh, range(output.device_mesh.ndim)))
    if call.compiling:
        return _ShareInBackward.apply(output, (call.pending, layer_id, groups))
    output.grad_fn.register_hook(lambda *_: _share(layer_id, groups))
    return output


class _ShareInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, arguments: tuple[Tensor, Tensor, str]) -> Tensor:
        ctx.arguments = arguments
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _traceable_share(*ctx.arguments)
        return grad, None


def _share(layer_id: Tensor, groups: str) -> None:
    if (layer := state_of_layer(int(layer_id))) is not None:
        shared = as_backward_ends(tuple(groups.split()))
        shared.add([layer], layer.site.amax_states())
        shared.is_due = True


# It claims to write `pending`, so that compiled graphs keep it, and keep it in backward.
@torch.library.custom_op(
    "torchfp8::_share_after_backward", mutates_args=("pending",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _traceable_share(pending: Tensor, layer_id: Tensor, groups: str) -> None:
    _share(layer_id, groups)
