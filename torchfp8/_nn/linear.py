"""The FP8 linear layer, and the forwards of the other layers that convert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchfp8._nn.nested import project_nested
from torchfp8._nn.projection import Projection
from torchfp8._recipe import Recipe, as_recipe
from torchfp8.distributed import _parallel


class Converted(nn.Module):
    """What all converted layers share."""

    _float8: Projection
    weight: Tensor
    bias: Any

    @property
    def recipe(self) -> Recipe:
        return self._float8.recipe

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _parallel.on_new_weight(self, value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if (parameter := next(self.parameters(), None)) is not None:
            self._float8.move_to(parameter.device)
        return self

    def _float8_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.is_nested:
            return project_nested(self._float8, input, weight, bias)
        return self._float8(input, weight, bias)


class Float8Linear(Converted, nn.Linear):
    """An `nn.Linear` whose GEMMs run in FP8. Its parameters stay in high precision."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._float8 = Projection(as_recipe(recipe), self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        return self._float8_linear(input, self.weight, self.bias)


class FalconForward(Float8Linear):
    """Falcon adds its bias after the product, so under autocast an fp32 bias widens the output."""

    def forward(self, input: Tensor) -> Tensor:
        output = self._float8_linear(input, self.weight)
        return output if self.bias is None else output + self.bias


class Conv1DForward(Converted):
    """Hugging Face's Conv1D is a linear layer whose weight is [in_features, out_features]."""

    def forward(self, x: Tensor) -> Tensor:
        return self._float8_linear(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, recipe={self.recipe.name})"


class RedirectedForward(Converted):
    """Runs a subclass's own forward, with `F.linear` on its weight computed in FP8."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _RedirectLinear(self):
            return super().forward(*args, **kwargs)


class _RedirectLinear(TorchFunctionMode):
    def __init__(self, layer: Converted) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and (args[1] if args[1:] else kwargs["weight"]) is self.layer.weight:
            func = self.layer._float8_linear
        return func(*args, **kwargs)
