"""Recognises a tensor whose cast can serve again."""

import weakref

import torch
from torch import Tensor

from torchfp8._torch_compat import PLAIN_TENSORS, in_func_transform


class Snapshot:
    """The elements that a tensor shows, at one version and on one stream. It keeps none alive."""

    def __init__(self, x: Tensor) -> None:
        self._storage, self._view = weakref.ref(x.untyped_storage()), _view_of(x)

    def shows(self, x: Tensor) -> bool:
        return self._storage() is x.untyped_storage() and self._view == _view_of(x)


def has_version(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor, which counts its in-place changes."""
    return (
        type(x) in PLAIN_TENSORS
        and x.layout == torch.strided
        and not (x.is_inference() or in_func_transform())
    )


def _view_of(x: Tensor) -> tuple[object, ...]:
    stream = torch.accelerator.current_stream(x.device) if x.is_cuda else None
    return x._version, x.storage_offset(), x.shape, x.stride(), x.dtype, stream
