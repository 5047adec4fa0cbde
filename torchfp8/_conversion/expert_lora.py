"""Has PEFT's LoRA on experts pass its factors, in place of adding their product to the weights.

That sum would dequantize a stored stack, and its cast would round most of the adapter away.
"""

from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from torchfp8._conversion import classes
from torchfp8._nn.experts import Adapters, GatedExperts
from torchfp8._torch_compat import never_starts_a_graph

_WRAPPER = ("peft.tuners.lora.layer", "ParamWrapper")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class PassesFactors(nn.Module):
    """PEFT's wrapper of one parameter of converted experts. Wrappers may be nested."""


def refresh(model: nn.Module) -> None:
    """Swaps the wrappers of converted experts, and no others."""
    for module in model.modules():
        if isinstance(module, PassesFactors):
            classes.swap(module, classes.unswapped)
        if "base_layer" in module._modules:
            _notice(module, "base_layer", module._modules["base_layer"])


@cache
def notice_later_adapters() -> None:
    """Experts cannot see that they are being wrapped, so this asks torch to tell."""
    register_module_module_registration_hook(never_starts_a_graph(_notice))


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer":
        cls = classes.original_class(parent)
        while child is not None and "base_layer" in child._modules:
            child = child._modules["base_layer"]
        is_lora = (cls.__module__, cls.__name__) == _WRAPPER and hasattr(cls, "get_delta_factors")
        if is_lora and isinstance(child, GatedExperts):
            classes.swap(parent, _passing_class)


@cache
def _passing_class(cls: Any) -> type:
    if issubclass(cls, PassesFactors):
        return cls

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        experts, name = self.get_base_layer(), self.parameter_name
        is_usual = not (self.disable_adapters or self.merged or "adapter_names" in kwargs)
        is_on = isinstance(experts, GatedExperts) and experts._float8_is_on()
        if not (is_usual and is_on and name in _STACKS and self.num_experts > 1):
            return cls.forward(self, *args, **kwargs)
        adapters: Adapters = kwargs.pop("float8_adapters", ())
        for adapter in self.active_adapters:
            if adapter in self.lora_A:
                left, right, scaling = self.get_delta_factors(adapter)
                adapters = [*adapters, (name, left * scaling, right)]
        return self.base_layer(*args, float8_adapters=adapters, **kwargs)

    return classes.with_forward(cls, PassesFactors, forward, blank_passing)


def blank_passing(original: type) -> object:
    return object.__new__(_passing_class(original))
