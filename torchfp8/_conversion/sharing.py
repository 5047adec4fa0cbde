"""Gives the classes whose layers may share casts a forward that lets them."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from torch import nn

from torchfp8._conversion import classes, families
from torchfp8._nn.shared_casts import sharing_layers, with_shared_casts
from torchfp8._torch_compat import remove_forward_hook

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

_vouched: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()


def allow_shared_casts(cls: ModuleClass) -> ModuleClass:
    """Lets the FP8 children that `cls.forward` calls on one tensor cast it once. Also a decorator.

    You vouch that this forward, with all that it calls, changes no layer's input unseen: by an
    in-place collective, through `.data` or `.numpy()`, or in a kernel of your own. torch's in-place
    operators are seen. Call it before `convert_to_float8`. It covers subclasses that inherit the
    forward, and no other forward that later takes its place.

    Example:
        @torchfp8.allow_shared_casts
        class Attention(nn.Module): ...
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls is a {type(cls).__name__}. Pass a subclass of torch.nn.Module.")
    _vouched.add(cls.forward)
    return cls


class SharesCasts(nn.Module):
    """A module whose forward runs on a stand-in, through which its layers share their casts."""


def may_share(cls: type[nn.Module]) -> bool:
    # A container's forward reaches its layers by their positions, and not as attributes.
    is_container = issubclass(cls, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
    return not is_container and (cls.forward in _vouched or families.shares_casts(cls))


def plan(model: nn.Module) -> set[type]:
    """All of a class or none is swapped: wrapping policies find blocks by the first one's class."""
    parents = (x for x in model.modules() if sum(map(_has_matrix, x.children())) > 1)
    chosen = set(filter(may_share, map(classes.original_class, parents)))
    for cls in chosen:
        _sharing_class(cls)  # It may refuse a subclass.
    return chosen


def install(model: nn.Module, chosen: set[type]) -> None:
    for module in model.modules():
        if classes.original_class(module) in chosen and not classes.is_swapped(module):
            classes.swap(module, _sharing_class)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        remove_forward_hook(module, released_scope_hook)
        if isinstance(module, SharesCasts):
            classes.swap(module, classes.unswapped)


def layers_that_share(module: nn.Module) -> list[nn.Module]:
    shares = isinstance(module, SharesCasts) and "forward" not in vars(module)
    cls = classes.original_class(module)
    is_known = shares and may_share(cls) and (cls.forward in _vouched or _calls_known_code(module))
    return list(sharing_layers(module).values()) if is_known else []


def released_scope_hook(module: nn.Module, *_: object) -> None:
    """Pickles of the first release hold this as a hook. It has no work left."""


def _calls_known_code(module: nn.Module) -> bool:
    """diffusers' attention is only as known as its processor, which may be replaced at any time."""
    if not hasattr(type(module), "set_processor"):
        return True
    return families.is_diffusers_code(type(getattr(module, "processor", None)), "__call__")


def _has_matrix(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)


@cache
def _sharing_class(cls: Any) -> type:
    known = cls.forward if may_share(cls) else None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (cls.forward is known and _calls_known_code(self)) and cls.forward not in _vouched:
            return cls.forward(self, *args, **kwargs)
        return with_shared_casts(self, lambda module: cls.forward(module, *args, **kwargs))

    return classes.with_forward(cls, SharesCasts, forward, blank_sharing)


def blank_sharing(original: type) -> object:
    return object.__new__(_sharing_class(original))
