"""torchao's layer."""

from __future__ import annotations

import abc
from typing import TypeVar

import torch
from torch import nn

from torchfp8._conversion.sites import sites
from torchfp8._nn import linear
from torchfp8.compat.torchao.config import Float8LinearConfig, checked, recipe_of
from torchfp8.distributed import _parallel

Layer = TypeVar("Layer", bound="Float8Linear")


class Float8Linear(linear.Float8Linear, abc.ABC):
    """`torchfp8.Float8Linear`, made from a config. `isinstance` takes any converted `nn.Linear`.

    Example:
        config = Float8LinearConfig.from_recipe_name("rowwise")
        new = Float8Linear(4096, 4096, bias=False, config=config)
        model.up = Float8Linear.from_float(model.up, config)
    """

    _float8_original = nn.Linear  # What `convert_from_float8` makes of it.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: Float8LinearConfig | None = None,
    ) -> None:
        config = checked(config)
        super().__init__(in_features, out_features, bias, device, dtype, recipe=recipe_of(config))
        self.config = config
        _parallel.prepare(self, dict.fromkeys(sites(self), config.enable_fsdp_float8_all_gather))

    @classmethod
    def from_float(
        cls: type[Layer], mod: nn.Linear, config: Float8LinearConfig | None = None
    ) -> Layer:
        """A new layer with the parameters of `mod`."""
        if not isinstance(mod, nn.Linear):
            raise TypeError(f"mod is a {type(mod).__name__}. Pass an nn.Linear.")
        with torch.device("meta"):
            layer = cls(mod.in_features, mod.out_features, bias=False, config=checked(config))
        layer.weight, layer.bias = mod.weight, mod.bias
        return layer.train(mod.training)

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        # Code that was written for torchao finds converted layers by this class.
        if cls is Float8Linear and issubclass(other, linear.Float8Linear):
            return True
        return NotImplemented
