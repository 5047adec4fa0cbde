"""Counts the memory that a forward pass leaves for backward."""

from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def saved_bytes(model: nn.Module, *inputs: Any, **keywords: Any) -> int:
    """Bytes that autograd keeps from one call: each storage once, and no parameter."""
    storages = {}  # Holding them keeps their addresses from being reused.

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs, **keywords)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())
