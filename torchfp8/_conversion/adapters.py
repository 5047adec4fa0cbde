"""The classes that convert: each one's matrix parameters, and the forward that runs them in FP8."""

from functools import cache
from typing import Any, NamedTuple

from torch import nn

from torchfp8._conversion import classes, expert_lora, experts
from torchfp8._nn.attention import PACKED, SEPARATE, MultiheadAttentionForward
from torchfp8._nn.linear import (
    Conv1DForward,
    Converted,
    FalconForward,
    Float8Linear,
    RedirectedForward,
    TitanForward,
)


class Adapter(NamedTuple):
    forward: type[Converted]
    #: A site for each of these that the module has.
    parameters: tuple[str, ...] = ("weight",)
    #: Whether they are stored as [in_features, out_features].
    transposed: bool = False
    #: Linear children that the FP8 forward multiplies by, though the class never calls them.
    children: tuple[str, ...] = ()
    #: Whether a subclass's own forward has its `F.linear` redirected.
    redirects: bool = True


# By name, so that transformers need not be imported.
ADAPTERS = {
    "torch.nn.modules.linear.Linear": Adapter(Float8Linear),
    "torch.nn.modules.activation.MultiheadAttention": Adapter(
        MultiheadAttentionForward, (PACKED, *SEPARATE), children=("out_proj",), redirects=False
    ),
    "transformers.pytorch_utils.Conv1D": Adapter(Conv1DForward, transposed=True),
    "transformers.models.falcon.modeling_falcon.FalconLinear": Adapter(FalconForward),
    "torchtitan.models.common.linear.linear.Linear": Adapter(TitanForward, redirects=False),
}


def adapter_for(cls: type) -> Adapter | None:
    base = _known_base(cls)
    return None if base is None else ADAPTERS[_full_name(base)]


def has_own_forward(cls: Any) -> bool:
    """Whether it is a subclass of a known layer, with another forward."""
    base: Any = _known_base(cls)
    return base is not None and cls.forward is not base.forward


def may_stack_weight(cls: type) -> bool:
    """Whether its weight may be [stack, out_features, in_features], which its code flattens."""
    adapter = adapter_for(cls)
    return adapter is not None and (adapter.forward is TitanForward or has_own_forward(cls))


def converted_class(cls: Any) -> type:
    if issubclass(cls, Converted):
        return cls
    if cls is nn.Linear:
        return Float8Linear
    if (base := _known_base(cls)) is None:
        expert_lora.notice_later_adapters()
        return _with_bases(cls, (experts.forward_for(cls), cls))  # type: ignore[arg-type]
    adapter = ADAPTERS[_full_name(base)]
    if cls is base:
        return _with_bases(cls, (adapter.forward, cls))
    # The subclass comes first, so it keeps its forward and its `super()` leads to FP8.
    bases = (cls, converted_class(base))
    # It is asked each time, as the forward may be patched. `summary` says whether FP8 was reached.
    redirects = adapter.redirects and has_own_forward(cls)
    return _with_bases(cls, (RedirectedForward, *bases) if redirects else bases)


@cache
def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    return classes.subclass(cls, f"Float8{cls.__name__}", bases, blank_converted)


def blank_converted(original: type) -> object:
    return object.__new__(converted_class(original))


def _known_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if _full_name(base) in ADAPTERS), None)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
