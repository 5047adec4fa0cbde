"""Has Dynamo record some functions whole, without importing it before it runs.

Under dynamic=True, Dynamo would treat a tile's sides as symbolic sizes. It also cannot pass a
Scaling to the constructor of a tensor subclass.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])

_functions: list[Callable[..., object]] = []


def opaque(function: Function) -> Function:
    """Marks `function`. Code that Dynamo traces must call `announce_opaque` before naming it."""
    _functions.append(function)
    return function


def announce_opaque() -> bool:
    torch.compiler.allow_in_graph(_functions)
    return True


# torch.compiler.assume_constant_result, without its import of Dynamo: run it, do not trace it.
announce_opaque._dynamo_marked_constant = True  # type: ignore[attr-defined]
