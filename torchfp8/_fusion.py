"""What conversion does around the linear layers: shared casts and fused producers."""

from torch import nn


def prepare(model: nn.Module, fuse: bool) -> None:
    """Runs after the layers are converted."""


def restore(model: nn.Module) -> None:
    """Undoes prepare()."""
