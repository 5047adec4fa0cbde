"""Has FSDP2's modules share delayed scaling's amaxes, whichever of their layers a rank runs."""

import torch
from torch import nn

from torchfp8._state.site_state import states_of
from torchfp8._torch_compat import hooks_around, remove_forward_hook
from torchfp8.distributed import _delayed
from torchfp8.distributed._fsdp.records import Record
from torchfp8.distributed._parallel_state import ParallelState

# On a module that `fully_shard` was called on: its layers, each with the module that has it.
_LAYERS = "_float8_sharded_layers"


def share_histories_of(module: nn.Module, layer: ParallelState, record: Record) -> None:
    for unit in record.units:
        vars(unit).setdefault(_LAYERS, {})[layer] = module
        if _after_forward not in hooks_around(unit):
            unit.register_forward_hook(_after_forward)


@torch.compiler.disable
def _after_forward(unit: nn.Module, args: object, output: object) -> None:
    own = [x for x, module in vars(unit)[_LAYERS].items() if x.site in states_of(module)]
    if not own:  # They were converted back.
        del vars(unit)[_LAYERS]
        remove_forward_hook(unit, _after_forward)
    found = {x: states for x in own if (states := _delayed.histories([x], x.record.param.device))}
    if not found:
        return

    def in_backward() -> None:
        for layer, states in found.items():
            shared = _delayed.as_backward_ends(layer.mesh_groups)
            if layer not in shared.layers:
                # All of them, so that neither the size nor the order depends on the rank.
                peers = [
                    x for x in layer.converted_together() if x.mesh_groups == layer.mesh_groups
                ]
                peers = [x for x in peers if x.record is not None]
                shared.add(peers, _delayed.histories(peers, layer.record.param.device, own=True))
            shared.add([], states)
            shared.is_due |= layer.record.reduces_gradients()

    _delayed.after_forward([x for states in found.values() for x in states], output, in_backward)
