"""Swaps a module's class for a subclass of it, and back. The object stays the same."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import nn

from torchfp8._nn.linear import Float8Linear

ORIGINAL = "_float8_original"


def subclass(
    original: type,
    name: str,
    bases: tuple[type, ...],
    blank: Callable[[type], object],
    **members: Any,
) -> Any:
    """A class to swap for `original`. `blank(original)` makes an empty instance for a pickle."""

    def reduce(module: nn.Module, protocol: SupportsIndex) -> Any:
        reduced: Any = original.__reduce_ex__(module, protocol)  # type: ignore[call-arg, arg-type]
        if type(module) is made and reduced[1][:1] == (made,):  # It cannot be imported.
            return (blank, (original,), *reduced[2:])
        return reduced

    members |= {ORIGINAL: original, "__reduce_ex__": reduce, "__module__": __name__}
    made = type(name, bases, members)
    return made


def with_forward(
    original: Any, mixin: type, forward: Any, blank: Callable[[type], object], prefix: str = ""
) -> type:
    """A subclass with `forward`, which shows the original's signature, as the Trainer needs."""
    # Dynamo limits the compilations of each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    # It is there as the class is made, which is when transformers wraps it in checkpointing.
    shown = functools.wraps(original.forward)(forward)
    made = subclass(original, prefix + original.__name__, (mixin, original), blank, forward=shown)
    made.__module__ = made.__module__ if prefix else original.__module__
    return made


def is_swapped(module: nn.Module) -> bool:
    return isinstance(module, Float8Linear) or hasattr(type(module), ORIGINAL)


def original_class(module: nn.Module) -> Any:
    """The class that the module had before conversion, parametrization and sharding."""
    cls: type = type(module)
    return _original_of(cls)


def unswapped(cls: type) -> type:
    return nn.Linear if cls is Float8Linear else vars(cls).get(ORIGINAL, cls)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a forward that a change of class would not reach."""
    attributes = vars(module)
    if "forward" not in attributes or _forward_cell(module) is not None:
        return False
    # accelerate's hooks look up `_old_forward` on every call.
    forward = attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")
    return not _is_class_forward(module, forward)


def wraps_class_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is the class's, perhaps under `functools.wraps` decorators."""
    return inspect.unwrap(module.forward) in (
        inspect.unwrap(type(module).forward),
        types.MethodType(type(module).forward, module),
    )


def swap(module: nn.Module, counterpart: Callable[[type], type]) -> None:
    bound = [name for name, value in vars(module).items() if _is_class_forward(module, value)]
    cell = _forward_cell(module)
    module.__class__ = rebased(type(module), counterpart)
    method = types.MethodType(type(module).forward, module)
    if cell is not None:
        is_bound = isinstance(cell.cell_contents, types.MethodType)
        cell.cell_contents = method if is_bound else _call_class_forward
    for name in bound:
        setattr(module, name, method)


def _call_class_forward(module: nn.Module, *args: object, **kwargs: object) -> object:
    """A wrapper that takes the module as an argument also serves its copies, of any class."""
    return type(module).forward(module, *args, **kwargs)


def _forward_cell(module: nn.Module) -> types.CellType | None:
    """Where a library's wrapper on the instance holds the class's forward.

    Both may come before anyone could convert the model: the Trainer has Accelerate add autocast
    before its first event, and `from_pretrained` adds expert parallelism.
    """
    if "_original_forward" in vars(module):
        library = "torch.amp.autocast_mode"
    elif hasattr(module, "has_gate"):
        library = "transformers.distributed.tensor_parallel"
    else:
        return None
    wrapper = vars(module).get("forward")
    while wrapper is not None:
        if getattr(wrapper, "__globals__", {}).get("__name__") == library:
            for cell in wrapper.__closure__ or ():
                held = cell.cell_contents
                is_unbound = held is type(module).forward or held is _call_class_forward
                if is_unbound or _is_class_forward(module, held):
                    return cell
        wrapper = getattr(wrapper, "__wrapped__", None)
    return None


def rebased(cls: type, counterpart: Callable[[type], type]) -> type:
    """The class that `swap` gives an instance of `cls`."""
    if not _is_torch_wrapper(cls):
        return counterpart(cls)
    # torch finds the wrapped class by its position, so the wrapper must stay outermost. It is
    # rebuilt, not edited, because copies of the module share it.
    *mixins, wrapped = cls.__bases__
    inner = rebased(wrapped, counterpart)
    if inner is wrapped:
        return cls
    # Any forward of its own is the wrapped class's, which `__init_subclass__` decorates anew.
    left_out = ("__dict__", "__weakref__", "forward")
    members = {k: v for k, v in vars(cls).items() if k not in left_out}
    name = cls.__name__.removesuffix(wrapped.__name__) + inner.__name__
    return type(name, (*mixins, inner), members)


def _is_torch_wrapper(cls: type) -> bool:
    """Whether torch made `cls` at run time, as parametrizations and `fully_shard` do."""
    # A class that `type()` makes for an abstract base is credited to abc.
    made_by_torch = cls.__module__.startswith("torch.") or cls.__module__ == "abc"
    return (
        made_by_torch
        and cls.__name__.endswith(cls.__bases__[-1].__name__)
        and not hasattr(sys.modules[cls.__module__], cls.__name__)
    )


@functools.lru_cache(maxsize=1024)
def _original_of(cls: type) -> type:
    if issubclass(cls, torch.jit.ScriptModule):  # Its class has no forward that can be read.
        return nn.Module
    inner = cls.__bases__[-1] if _is_torch_wrapper(cls) else unswapped(cls)
    return cls if inner is cls else _original_of(inner)


def _is_class_forward(module: nn.Module, value: Any) -> bool:
    return (
        isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )
