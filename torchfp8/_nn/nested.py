"""Applies a projection to the tokens of a nested tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def project_nested(projection: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    if input.layout == torch.jagged:
        # With the same offsets, the output's ragged size equals the input's.
        return torch.nested.nested_tensor_from_jagged(
            projection(_values_without_holes(input)),
            input.offsets(),
            input.lengths(),
            jagged_dim=input._ragged_idx,
            min_seqlen=input._maybe_min_seqlen,
            max_seqlen=input._maybe_max_seqlen,
        )
    # nn.TransformerEncoder makes the strided kind from a padding mask in eval.
    sequences = input.unbind()
    output = projection(torch.cat(sequences))
    return torch.nested.as_nested_tensor(output.split([len(each) for each in sequences]))


def _values_without_holes(input: Any) -> Tensor:
    """Zeroes what lies between the sequences, which would otherwise set their scale."""
    values, offsets, lengths = input.values(), input.offsets(), input.lengths()
    if lengths is None:
        return values
    dim = input._ragged_idx - 1
    starts = offsets[: len(lengths)]
    edges = offsets.new_zeros(values.shape[dim] + 1)
    edges.index_add_(0, starts, torch.ones_like(starts))
    edges.index_add_(0, starts + lengths, torch.ones_like(starts), alpha=-1)
    is_hole = edges.cumsum(0)[:-1] == 0
    return values.masked_fill(is_hole.view(-1, *[1] * (values.dim() - dim - 1)), 0)
