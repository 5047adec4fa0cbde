"""How a matrix is divided for a gather as FP8. csrc/ops/kernels/payload.cpp has the bytes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class RowSharding(NamedTuple):
    """A matrix whose rows are `outer` runs of `length`. A rank has `chunk` rows of each run.

    The last ranks may have fewer, and are padded to `chunk`.
    """

    outer: int
    length: int
    chunk: int
    ranks: int
    width: int

    def padded(self, local: Tensor) -> Tensor:
        """`local` is [outer, rows, width]."""
        missing = self.chunk - local.shape[1]
        return functional.pad(local, (0, 0, 0, missing)) if missing else local


def concatenated(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
