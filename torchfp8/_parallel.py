"""Where conversion and the forward pass hand over to distributed training."""

from typing import Any

from torch import Tensor, nn

from torchfp8._recipe import Recipe


def is_involved(projection: Any, input: Tensor, weight: Tensor) -> bool:
    return False


def linear(
    projection: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    step: Tensor | None,
    pending: Tensor | None,
) -> Tensor:
    raise NotImplementedError


def check(model: nn.Module, layers: dict[str, nn.Module], fsdp_all_gather: bool) -> None:
    """Raises if `layers` cannot be converted. Runs before anything is changed."""


def prepare(model: nn.Module, fsdp_all_gather: bool) -> None:
    """Runs after the layers are converted."""


def restore(model: nn.Module) -> None:
    """Undoes prepare(). Runs while the layers are still converted."""


def gather_note(module: nn.Module) -> str | None:
    """How a converted module's weight is gathered, for `summary`."""
    return None
