"""Has torch's FlopCounterMode count the operators that multiply matrices."""

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from torchfp8._native import ops


@register_flop_formula(ops._loss_in_chunks)
def _loss(hidden: Sequence[int], weight: Sequence[int], *args: Any, **kwargs: object) -> int:
    """The logits, and the gradients of the hidden states and the weight where they are wanted."""
    for_hidden, for_weight, _ = args[-2]
    return 2 * math.prod(hidden) * weight[0] * (1 + for_hidden + for_weight)


@register_flop_formula(ops.scaled_mm)
def _scaled_mm(a: Sequence[int], *args: object, out_shape: Sequence[int], **kwargs: object) -> int:
    """Tensors come as their shapes. The summed side is known only as padded to 16."""
    return 2 * math.prod(out_shape) * a[-1]


@register_flop_formula(ops._grouped_scaled_mm)
def _grouped(a: Sequence[int], *args: object, out_shape: Sequence[int], **kwargs: object) -> int:
    """The groups divide the rows, or in a weight's gradient the summed side, which is padded."""
    return 2 * math.prod(out_shape[-2:]) * a[-1]


@register_flop_formula([ops._add_scaled_mm, ops._scaled_addmm])
def _add_scaled_mm(total: Sequence[int], a: Sequence[int], *args: object, **kwargs: object) -> int:
    return 2 * math.prod(total) * a[-1]
