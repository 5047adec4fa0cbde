"""A weight with LoRA's factors, which an export merges one matrix at a time.

PEFT's own merge holds several copies of a weight, and a stack of experts is most of a layer.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchfp8._tensor.float8_tensor import Writes, is_stored
from torchfp8._tensor.wrapper import NO_MEMORY, Wrapper, values_of
from torchfp8._torch_compat import tensor_without_memory

_ROWS_AT_ONCE = 256  # In fp32.


class Adapted(Wrapper):
    """`base + left @ right`, for a matrix or a stack. The factors are fp32."""

    base: Tensor
    left: Tensor
    right: Tensor
    #: DoRA's, to which each row of the sum is scaled.
    magnitudes: Tensor | None = None

    @staticmethod
    def __new__(cls: type[Adapted], base: Tensor, **factors: Tensor) -> Adapted:
        tensor = tensor_without_memory(cls, base.shape, None, base.dtype, base.device, NO_MEMORY)
        factors = {name: x.to(base.device) for name, x in factors.items()}
        vars(tensor).update(factors, base=base, part_names=("base", *factors))
        return tensor

    @staticmethod
    def of(
        base: Tensor, factors: Sequence[tuple[Tensor, Tensor, float]], **more: Tensor
    ) -> Adapted:
        """Each adapter gives two factors and a scaling. Together they are one of higher rank."""
        left = torch.cat([each.float() * scaling for each, _, scaling in factors], -1)
        right = torch.cat([each.float() for _, each, _ in factors], -2)
        return Adapted(base, left=left, right=right, **more)

    def in_high_precision(self) -> Tensor:
        values = self.base.decoded() if is_stored(self.base) else self.base.clone()
        parts = (x if x.dim() == 3 else x[None] for x in (values, self.left, self.right))
        for matrix, left, right in zip(*parts, strict=True):
            for first in range(0, len(matrix), _ROWS_AT_ONCE):
                own = slice(first, first + _ROWS_AT_ONCE)
                rows = matrix[own].float().addmm_(left[own], right)
                if self.magnitudes is not None:
                    rows *= (self.magnitudes[own] / rows.norm(dim=1)).unsqueeze(1)
                matrix[own] = rows
        return values

    def matrix(self, base: Tensor, index: int, transposed: bool) -> Adapted:
        """For `base`, which is that one of the equal matrices that the stack is cut into."""
        left, right = (self.right.mT, self.left.mT) if transposed else (self.left, self.right)
        expert, row = divmod(index * len(base), left.shape[1])
        return Adapted(base, left=left[expert, row : row + len(base)], right=right[expert])


def merged(weight: Tensor) -> Tensor:
    """A stored base stays stored, with the sum beside its bytes, as a write would leave it."""
    if not isinstance(weight, Adapted):
        return weight
    is_zero = weight.left.abs().max() * weight.right.abs().max() == 0  # NaN is not.
    if is_zero and weight.magnitudes is None:
        return weight.base
    if not is_stored(base := weight.base):
        return values_of(weight)
    writes = Writes(base.form.matrix_of(values_of(weight)))
    return base.of(base.parts(), base.form, base.dtype, base.kind, base.shape, writes)
