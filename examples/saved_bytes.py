"""Counts the memory that a forward pass leaves for backward."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def saved_bytes(model: nn.Module, *inputs: Any, **keywords: Any) -> int:
    """Bytes that autograd keeps from one call: each storage once, and no parameter."""
    storages = set()

    def note(tensor: Tensor) -> Tensor:
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs, **keywords)
    for parameter in model.parameters():
        storages.discard(parameter.untyped_storage())
    return sum(storage.nbytes() for storage in storages)
