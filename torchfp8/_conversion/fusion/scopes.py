"""Marks the calls within which layers share casts and amaxes. csrc/ops/autograd/memo.h keeps them.

A scope ends with its module's forward, so nothing is held from one call to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchfp8._conversion.fusion.forwards import Fused
from torchfp8._conversion.fusion.unseen_writes import may_write_unseen
from torchfp8._native import _C
from torchfp8._nn.linear import Converted


@dataclass(frozen=True)
class _Contents:
    """What a module and all below it hold."""

    layers: int
    has_producer: bool
    writes_unseen: bool


def install(model: nn.Module) -> None:
    remove(model)
    _install_below(model, {})


def remove(model: nn.Module) -> None:
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_open, _close)]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)


def _install_below(module: nn.Module, known: dict[int, _Contents]) -> _Contents:
    if id(module) in known:
        return known[id(module)]
    children = [_install_below(child, known) for child in _callees(module)]
    contents = known[id(module)] = _Contents(
        layers=isinstance(module, Converted) + sum(child.layers for child in children),
        has_producer=isinstance(module, Fused) or any(child.has_producer for child in children),
        writes_unseen=may_write_unseen(module.forward) or any(c.writes_unseen for c in children),
    )
    # A child with one layer is that layer or a wrapper of it, such as LoRA's.
    has_siblings = sum(child.layers == 1 for child in children) > 1
    may_share = has_siblings and type(module).forward is not nn.Sequential.forward
    if (may_share or (contents.has_producer and contents.layers)) and not contents.writes_unseen:
        module.register_forward_pre_hook(_open)
        module.register_forward_hook(_close, prepend=True, always_call=True)
    return contents


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    """The children, with those of lists and dictionaries, which are never called themselves."""
    for child in module._modules.values():
        if child is not None and type(child) in (nn.ModuleList, nn.ModuleDict):
            yield from _callees(child)
        elif child is not None:
            yield child


def _open(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _C.open_scope(id(module), not any(map(_hooks_write_unseen, _callees(module))))


def _close(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _C.close_scope(id(module))


def _hooks_write_unseen(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(hook not in (_open, _close) and may_write_unseen(hook) for hook in hooks)
