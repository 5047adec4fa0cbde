"""Swaps a layer's class for its FP8 counterpart, and back. The object stays the same."""

import inspect
import sys
import types
from collections.abc import Callable
from functools import cache
from typing import Any, SupportsIndex

from torch import nn

from torchfp8._conversion.source import reached_from_forward
from torchfp8._nn.linear import (
    Conv1DForward,
    Converted,
    FalconForward,
    Float8Linear,
    RedirectedForward,
)

# The classes whose arithmetic is known, by name so that transformers need not be imported.
FP8_FORWARDS: dict[str, type[Converted]] = {
    "torch.nn.modules.linear.Linear": Float8Linear,
    "transformers.pytorch_utils.Conv1D": Conv1DForward,
    "transformers.models.falcon.modeling_falcon.FalconLinear": FalconForward,
}
ORIGINAL = "_float8_original"


def known_base(cls: type) -> type | None:
    """The nearest base of `cls` that has an FP8 forward."""
    return next((base for base in cls.__mro__ if _full_name(base) in FP8_FORWARDS), None)


def is_transposed(module: nn.Module) -> bool:
    return not isinstance(module, nn.Linear)


def original_class(module: nn.Module) -> type:
    """The class that the module had before conversion, parametrization and sharding."""
    cls: type = type(module)
    while _is_torch_wrapper(cls):
        cls = cls.__bases__[-1]
    return _unconverted(cls)


def inherits_gemm(cls: Any) -> bool:
    """Whether the forward of `cls` is, or calls, that of its known base."""
    base: Any = known_base(cls)
    return cls.forward is base.forward or base.forward in reached_from_forward(cls)


def calls_functional_linear(cls: type) -> bool:
    """Whether a forward of the subclass's own applies `F.linear` to `self.weight`."""
    return any(
        usage is not None and usage.applies_linear_to_weight and method is not nn.Linear.forward
        for method, usage in reached_from_forward(cls).items()
    )


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a forward that a change of class would not reach."""
    attributes = vars(module)
    if "forward" not in attributes:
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


def to_float8(module: nn.Module) -> None:
    swap(module, _converted)


def from_float8(module: nn.Module) -> None:
    swap(module, _unconverted)


def swap(module: nn.Module, counterpart: Callable[[type], type]) -> None:
    bound = [name for name, value in vars(module).items() if _is_class_forward(module, value)]
    module.__class__ = _rebased(type(module), counterpart)
    for name in bound:
        setattr(module, name, types.MethodType(type(module).forward, module))


def _rebased(cls: type, counterpart: Callable[[type], type]) -> type:
    if not _is_torch_wrapper(cls):
        return counterpart(cls)
    # torch finds the wrapped class by its position, so the wrapper must stay outermost. It is
    # rebuilt, not edited, because copies of the module share it.
    *mixins, wrapped = cls.__bases__
    inner = _rebased(wrapped, counterpart)
    if inner is wrapped:
        return cls
    members = {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")}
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


@cache
def _converted(cls: type) -> type:
    if issubclass(cls, Converted):
        return cls
    if cls is nn.Linear:
        return Float8Linear
    base = known_base(cls)
    assert base is not None
    bases: tuple[type, ...]
    if cls is base:
        bases = (FP8_FORWARDS[_full_name(cls)], cls)
    else:
        # The subclass comes first, so it keeps its forward and its `super()` leads to FP8.
        bases = (cls, _converted(base))
        if calls_functional_linear(cls):
            bases = (RedirectedForward, *bases)
    members = {ORIGINAL: cls, "__reduce_ex__": _reduce, "__module__": __name__}
    return type(f"Float8{cls.__name__}", bases, members)


def _unconverted(cls: type) -> type:
    return nn.Linear if cls is Float8Linear else vars(cls).get(ORIGINAL, cls)


def _reduce(module: nn.Module, protocol: SupportsIndex) -> Any:
    """Pickles by the original class, because the converted one cannot be imported."""
    original = getattr(module, ORIGINAL)
    reduced = original.__reduce_ex__(module, protocol)
    if ORIGINAL in vars(type(module)) and reduced[1][:1] == (type(module),):
        return (_blank_converted, (original,), *reduced[2:])
    return reduced


def _blank_converted(original: type) -> Any:
    return object.__new__(_converted(original))


def _is_class_forward(module: nn.Module, value: Any) -> bool:
    return (
        isinstance(value, types.MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
