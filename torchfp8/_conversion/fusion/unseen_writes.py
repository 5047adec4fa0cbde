"""Spots code that could change a tensor without raising its version, which autograd misses too."""

import inspect
import types
from functools import lru_cache, partial
from typing import Any

# The ways from a tensor to its memory.
_ESCAPES = frozenset(
    ("data", "data_ptr", "numpy", "storage", "untyped_storage", "to_dlpack", "from_dlpack")
)
# These reach `.data` only to set parameters.
_TRUSTED_PACKAGES = ("torch", "torchfp8", "transformers", "peft", "accelerate", "builtins")


def may_write_unseen(call: Any) -> bool:
    """Whether `call`, or a function or method that it names, reaches for a tensor's memory."""
    if isinstance(call, partial):
        return may_write_unseen(call.func)
    is_method: bool = isinstance(call, types.MethodType)
    owner: Any = type(call.__self__ if is_method else call)
    function = call.__func__ if is_method else call
    return _reaches_memory(function if inspect.isfunction(function) else owner.__call__, owner)


@lru_cache(maxsize=1024)
def _reaches_memory(first: Any, owner: type) -> bool:
    pending, seen = [first], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or not (inspect.isfunction(value) or inspect.isclass(value)):
            continue
        seen.add(id(value))
        if inspect.isfunction(value) and hasattr(value, "__wrapped__"):
            pending.append(value.__wrapped__)
        if (value.__module__ or "").partition(".")[0] in _TRUSTED_PACKAGES:
            continue
        if inspect.isclass(value):  # Such as an autograd Function.
            pending.append(getattr(value, "forward", None))
            continue
        names = _names_in(value.__code__)
        if not _ESCAPES.isdisjoint(names):
            return True
        pending += [value.__globals__.get(name) for name in names]
        pending += [getattr(owner, name, None) for name in names]
    return False


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
