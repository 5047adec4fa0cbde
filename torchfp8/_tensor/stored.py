"""Makes the tensors of frozen weights that exist only as FP8."""

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, is_stored, of_codes
from torchfp8._tensor.form import Form
from torchfp8._tensor.wrapper import values_of


def store(values: Tensor, form: Form) -> Float8Tensor:
    values = values_of(values.detach())
    values = values.float() if values.dtype == torch.float64 else values
    data, scale = ops._round_weight(form.matrix_of(values), form.scaling.text)
    return of_codes(data, scale, form, values.dtype, Kind.STORED)


def stored_again(weight: Float8Tensor) -> Float8Tensor:
    """With what was written to it rounded into new bytes."""
    if weight.written is None:
        return weight
    data, scale = ops._round_weight(weight.written, weight.form.scaling.text, weight.rowwise_scale)
    return of_codes(data, scale, weight.form, weight.dtype, Kind.STORED, weight.shape)


def stored_like(weight: Float8Tensor, values: Tensor) -> Tensor:
    """What a load of `values` is to copy into `weight`."""
    if is_stored(values) and values.form == weight.form:
        return values
    if not weight.is_meta and not values.is_meta:
        values = values.to(weight.device)
        # A checkpoint's own scales need not be those that its values would get, and a write may
        # yet be undone.
        if torch.equal(values, weight.in_high_precision()):
            return weight.detach()
    return store(values, weight.form)


def stored_in(tensor: object) -> Float8Tensor | None:
    """The tensor itself if it is stored in FP8, or a DTensor's shard if that is."""
    local = getattr(tensor, "_local_tensor", tensor)
    return local if is_stored(local) else None
