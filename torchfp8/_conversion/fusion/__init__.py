"""What conversion does around the linear layers: shared casts and fused producers."""

from torch import nn

from torchfp8._conversion.fusion import producers, scopes


def prepare(model: nn.Module, fuse: bool) -> None:
    """Runs after the layers are converted."""
    if fuse:
        producers.fuse(model)
    scopes.install(model)


def restore(model: nn.Module) -> None:
    """Undoes prepare()."""
    scopes.remove(model)
    producers.unfuse(model)
