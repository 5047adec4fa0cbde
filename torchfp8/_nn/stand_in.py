"""Runs a module's own code, with some of its attributes replaced for that one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._state.checkpoints import as_in_forward
from torchfp8._torch_compat import has_hooks, is_compiled

_LORA = ("peft.tuners.lora.layer", "Linear")
_TORCH_CALL = nn.Module.__call__
_READERS = (nn.Identity, nn.Dropout, nn.Linear)


class StandIn:
    """The module, but for `replaced`. The module is not changed, so no other call can tell."""

    _float8_module: Any = None

    def __init__(self, module: nn.Module, replaced: dict[str, Any]) -> None:
        object.__setattr__(self, "_float8_module", module)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._float8_module, name)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop(name, None)
        setattr(self._float8_module, name, value)

    def __eq__(self, other: object) -> bool:
        return self._float8_module is getattr(other, "_float8_module", other)

    def __hash__(self) -> int:
        return hash(self._float8_module)

    @property
    def forward(self) -> Any:
        """transformers' checkpointing looks for this on the class."""
        return self._float8_module.forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `super()`."""
        return type(self if self._float8_module is None else self._float8_module)


def member(module: nn.Module, name: str) -> Any:
    """`getattr`, for a name that its class lacks. That makes an error before it finds a child."""
    for found in (module.__dict__, module._modules, module._parameters):
        if name in found:
            return found[name]
    return getattr(module, name)


def is_call_replaced(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or type(module).__call__ is not _TORCH_CALL


def runs_only_forward(module: nn.Module) -> bool:
    """Whether a call of `module` runs its class's forward and no other code, so can be bypassed."""
    runs_more = is_call_replaced(module) or has_hooks(module) or is_compiled(module)
    return as_in_forward(module, not runs_more)  # Hooks are often removed before backward.


def base_of_adapter(layer: Any) -> Any:
    """The layer that `layer` is sure to call on its input, if it is PEFT's LoRA. Else `layer`."""
    cls = type(layer)
    if (cls.__module__, cls.__name__) != _LORA or not runs_only_forward(layer):
        return layer
    return layer if layer.merged else member(layer, "base_layer")  # It may unmerge on the way.


def call_with_base(
    layer: Any,
    x: Tensor,
    base: Callable[[Tensor], Tensor],
    widened: dict[torch.dtype, Tensor] | None = None,
) -> Tensor:
    """`layer(x)`, with `base` in the place of `base_of_adapter(layer)`.

    Each adapter would save its own copy of `x` in its dtype. Those given one `widened` share it.
    """
    if (inner := base_of_adapter(layer)) is layer:
        return base(x)

    def cast_input(y: Tensor, dtype: torch.dtype) -> Tensor:
        if widened is None or y is not x or not _may_share_input(layer):
            return layer._cast_input_dtype(y, dtype)
        if dtype not in widened:
            widened[dtype] = x.to(dtype)
        return widened[dtype]

    answering = Answering(inner, {"_float8_answer": lambda y: base(y) if y is x else inner(y)})
    replaced = {"base_layer": answering, "_cast_input_dtype": cast_input}
    return type(layer).forward(StandIn(layer, replaced), x)


def _may_share_input(adapter: Any) -> bool:
    """Whether it would cast its input, and only read the result. A hook may write to it."""
    readers = (*adapter.lora_dropout.values(), *adapter.lora_A.values())
    only_reads = all(
        isinstance(x, _READERS) and runs_only_forward(x) and not getattr(x, "inplace", False)
        for x in readers
    )
    return only_reads and getattr(adapter, "cast_input_dtype_enabled", True)


class Answering(StandIn):
    """Stands in for a layer. `_float8_answer` takes its calls of one argument."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs
        return (self._float8_answer if is_usual else self._float8_module)(*args, **kwargs)
