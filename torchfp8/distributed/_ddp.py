"""Has a DistributedDataParallel module share delayed scaling's amaxes: Note [Shared histories].

A rank may never run an FP8 layer, so each such module is noticed as it is built.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from torchfp8._conversion.sites import converted_sites
from torchfp8._nn.linear import CONVERTED_MODULES
from torchfp8._state.history import AmaxState
from torchfp8._torch_compat import after_ddp_forward, never_compiled, never_starts_a_graph
from torchfp8.distributed import _delayed
from torchfp8.distributed._parallel_state import ParallelState, parallel_state

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


class _Replicas:
    """The layers that one module keeps alike."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.layers: list[ParallelState] | None = None
        self.states: list[AmaxState] | None = None  # Those of the latest forward.
        self.is_due = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replicas, (self.wrapper(),)

    def histories(self, wrapper: Any) -> list[AmaxState]:
        if self.layers is None:
            self.layers = _layers_of(wrapper)
            for layer in self.layers:
                layer.warn_of_gather()
        return _delayed.histories(self.layers, wrapper.join_device)

    @never_compiled
    def after_forward(self, output: object) -> None:
        wrapper: Any = self.wrapper()
        self.states = states = self.histories(wrapper)
        if not states:
            return
        # DDP reduces gradients in the first backward pass after such a forward.
        self.is_due |= torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        groups = (wrapper.process_group.group_name,)

        def in_backward() -> None:
            shared = _delayed.as_backward_ends(groups)
            shared.add([], states)
            shared.is_due, self.is_due = shared.is_due or self.is_due, False

        _delayed.after_forward(states, output, in_backward)

    def join_hook(self, **options: Any) -> JoinHook:
        wrapper: Any = self.wrapper()
        return _Joined(self, type(wrapper).join_hook(wrapper, **options))


class _Joined(JoinHook):
    """On a rank that has run out of inputs, it answers the all-reduce of the others."""

    def __init__(self, replicas: _Replicas, own: JoinHook) -> None:
        self.replicas, self.own = replicas, own

    def main_hook(self) -> None:
        self.own.main_hook()
        wrapper: Any = self.replicas.wrapper()
        shared = _delayed.Shared((wrapper.process_group.group_name,))
        shared.add([], self.replicas.states or self.replicas.histories(wrapper))
        _delayed.keep_step(shared.states)
        # DDP's hook leaves there whether the others reduced their gradients.
        shared.is_due = wrapper.require_forward_param_sync
        shared.finish()

    def post_hook(self, is_last_joiner: bool) -> None:
        self.own.post_hook(is_last_joiner)
        _delayed.keep_step(self.replicas.states or ())


def _layers_of(wrapper: DistributedDataParallel) -> list[ParallelState]:
    """A layer whose weight DDP is told to ignore, such as a rank's own expert, is left out."""
    return [
        layer
        for site, state in converted_sites(_wrapped(wrapper.module))
        if (layer := parallel_state(state)).record is None
        and f"{site.module_names[0]}.{site.parameter}".lstrip(".")
        not in wrapper.parameters_to_ignore
    ]


def _wrapped(module: nn.Module) -> nn.Module:
    """The composable `replicate` gives DDP only parameters, whose modules must be looked for."""
    if not isinstance(module, nn.ParameterList):
        return module
    owners = {id(x): each for each in CONVERTED_MODULES for x in each.parameters()}
    return nn.ModuleList(owners[id(x)] for x in module if id(x) in owners)


def _attach(wrapper: DistributedDataParallel, module: nn.Module) -> None:
    if "join_hook" in vars(wrapper) or converted_sites(_wrapped(module)):
        replicas = _Replicas(wrapper)
        vars(wrapper)["join_hook"] = replicas.join_hook
        after_ddp_forward(wrapper, replicas.after_forward)


def notice_conversion(model: nn.Module) -> None:
    """A module may be converted after DDP has wrapped it."""
    _wrappers.update(x for x in model.modules() if isinstance(x, DistributedDataParallel))
    for wrapper in _wrappers:
        _attach(wrapper, wrapper.module)


@never_starts_a_graph  # Dynamo cannot read a module that is half built.
def _notice_wrapper(parent: nn.Module, name: str, child: nn.Module) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)
        _attach(parent, child)


register_module_module_registration_hook(_notice_wrapper)
