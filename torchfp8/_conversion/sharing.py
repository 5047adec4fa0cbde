"""Gives the forwards that are known a scope to share casts in: Note [Shared casts]."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from torchfp8._conversion import classes, known_code
from torchfp8._nn.linear import Converted
from torchfp8._state.shared_casts import Result, Scope, scope_of
from torchfp8._torch_compat import hooks_around, in_selective_checkpoint, remove_forward_hook

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class SharesCasts(nn.Module):
    """A module whose forward opens a scope."""


class HoldsFormula(nn.Module):
    """A fused module. It is known code while it computes the formula that was recognised."""

    def _float8_holds_formula(self) -> bool:
        raise NotImplementedError


def in_scope(module: nn.Module, forward: Callable[[], Result]) -> Result:
    """Runs `forward` in the caller's scope, or in a new one, or in none if code is not known."""
    # TorchScript's tracer takes no operand. A policy replays operators by their order, which a
    # hook that comes or goes before backward would change.
    if torch.jit.is_tracing() or in_selective_checkpoint():
        return forward()
    scope = scope_of(module)
    if scope is None and (members := _members(module)) is not None:
        scope = Scope(members)
    return forward() if scope is None else scope.run(forward)


def check(model: nn.Module) -> None:
    """Raises if a class that was vouched for refuses a subclass."""
    for cls in {classes.original_class(module) for module in model.modules()}:
        if known_code.is_vouched(cls):
            _sharing_class(cls)


def install(model: nn.Module) -> None:
    contents: dict[int, _Contents] = {}
    unswapped = [x for x in model.modules() if not isinstance(x, (HoldsFormula, Converted))]
    swapped = set()
    for module in unswapped:
        cls = classes.original_class(module)
        if known_code.is_vouched(cls) or known_code.shares_by_table(cls):
            own = _contents(module, contents)
            if _has_siblings(module, contents) or (own.has_producer and own.layers):
                swapped.add(cls)
    # All of a class or none: wrapping policies take the first block's class to find the others.
    for module in unswapped:
        if classes.original_class(module) in swapped:
            classes.swap(module, _sharing_class)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        remove_forward_hook(module, released_scope_hook)
        if isinstance(module, SharesCasts):
            classes.swap(module, classes.unswapped)


def sharing_parents(model: nn.Module) -> dict[int, str]:
    """By a layer's id, the innermost class in whose forward it would now share casts."""
    parents: dict[int, str] = {}
    contents: dict[int, _Contents] = {}
    for module in model.modules():
        if isinstance(module, (SharesCasts, HoldsFormula)) and _has_siblings(module, contents):
            callees = _callees(module)
            single = {
                id(x) for c in callees if _contents(c, contents).layers == 1 for x in c.modules()
            }
            name = classes.original_class(module).__name__
            parents |= {id(each): name for each in _members(module) or () if id(each) in single}
    return parents


def released_scope_hook(module: nn.Module, *_: object) -> None:
    """In pickles of the first release, this opened and closed scopes. It hands over to a class."""
    if not torch.compiler.is_compiling():
        remove(module)
        install(module)


def _members(module: nn.Module) -> list[nn.Module] | None:
    """The modules that a call reaches through known code. None if other code could come between."""
    members: list[nn.Module] = []
    return members if _runs_known_code(module) and _add_members(module, members, False) else None


def _add_members(module: nn.Module, members: list[nn.Module], is_vouched_for: bool) -> bool:
    members.append(module)
    is_vouched_for = is_vouched_for or known_code.is_vouched(classes.original_class(module))
    for child in _callees(module):
        if not all(map(known_code.is_known_hook, hooks_around(child))):
            return False
        if _runs_known_code(child):
            if not _add_members(child, members, is_vouched_for):
                return False
        elif not is_vouched_for or "forward" in vars(child):
            return False
    return True


def _runs_known_code(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward, cls = type(module).forward, classes.original_class(module)
    if "forward" in vars(module) or not (
        forward is cls.forward or known_code.is_known_forward(forward)
    ):
        return False
    return (
        known_code.is_known_forward(cls.forward)
        or known_code.is_vouched(cls)
        or (isinstance(module, HoldsFormula) and module._float8_holds_formula())
    )


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    """The children, with those of lists and dictionaries, which are never called themselves."""
    for name, child in module._modules.items():
        if name == "parametrizations":  # They are given a weight, and never an input.
            continue
        if type(child) in _CONTAINERS:
            yield from _callees(child)  # type: ignore[arg-type]
        elif child is not None:
            yield child


class _Contents(NamedTuple):
    """What a module and all below it hold."""

    layers: int
    has_producer: bool


def _contents(module: nn.Module, known: dict[int, _Contents]) -> _Contents:
    if id(module) not in known:
        children = [_contents(child, known) for child in _callees(module)]
        known[id(module)] = _Contents(
            isinstance(module, Converted) + sum(child.layers for child in children),
            isinstance(module, HoldsFormula) or any(child.has_producer for child in children),
        )
    return known[id(module)]


def _has_siblings(module: nn.Module, known: dict[int, _Contents]) -> bool:
    # A child with one layer is that layer or a wrapper of it, such as LoRA's.
    count = sum(_contents(child, known).layers == 1 for child in _callees(module))
    return count > 1 and classes.original_class(module).forward is not nn.Sequential.forward


@cache
def _sharing_class(cls: Any) -> type:
    # The name stays, since transformers and FSDP's wrapping policies choose modules by it.
    made = classes.subclass(cls, cls.__name__, (SharesCasts, cls), blank_sharing)
    made.__module__ = cls.__module__
    classes.wrap_forward(made, lambda module, forward, _: in_scope(module, forward))
    return made


def blank_sharing(original: type) -> object:
    return object.__new__(_sharing_class(original))
