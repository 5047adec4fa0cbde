"""The FP8 linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._projection import Projection
from torchfp8._recipe import Recipe, as_recipe


class Float8Linear(nn.Linear):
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

    @property
    def recipe(self) -> Recipe:
        return self._float8.recipe

    def forward(self, input: Tensor) -> Tensor:
        return self._float8(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._float8.move_to(next(self.parameters()).device)
        return self
