"""Attention's heads: their norms and the rotary embedding, in one kernel each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchfp8._native import _C, ops
from torchfp8._nn.block import are_plain
from torchfp8._nn.norm import factor_of
from torchfp8._nn.patterns import WrittenOutNorm, bypassable_pattern
from torchfp8._nn.stand_in import member
from torchfp8._nn.sublayer import apart


def rotated_heads(
    attention: Any, layers: Sequence[Any], outputs: list[Tensor], tables: Any
) -> list[Tensor] | None:
    """q, k and v as [sequences, length, heads, head_dim]. None leaves this to attention's own code.

    `outputs` are those of its projections, `layers`, or one of them all. `tables` are cos and sin.
    """
    width = attention.head_dim
    if not (attention.__dict__.get("use_rope", True) and _fit_kernel(outputs, tables, width)):
        return None
    if len(layers) == 1:
        heads = [attention.config.num_attention_heads, attention.num_key_value_heads]
    elif len(outputs) == 1:
        heads = [member(layer, "weight").shape[0] // width for layer in layers[:2]]
    else:
        heads = [each.shape[-1] // width for each in outputs[:2]]
    weights, epsilon = [], 0.0
    if "q_norm" in attention._modules:
        norms = attention.q_norm, attention.k_norm
        patterns = [bypassable_pattern(norm) for norm in norms]
        if not all(isinstance(x, WrittenOutNorm) for x in patterns):
            return None
        if all(are_plain(norm.weight) and norm.weight.shape == (width,) for norm in norms):
            (of_q, epsilon), (of_k, other) = map(factor_of, norms, patterns)  # type: ignore[arg-type]
            if epsilon != other:
                return None
            weights = [of_q, of_k]
        else:  # OLMo's norms span all the heads.
            q, k, v = apart(outputs, layers)
            outputs = [norms[0](q).to(v.dtype), norms[1](k).to(v.dtype), v]
    return ops._rope.default(outputs, width, *heads, *tables, weights, epsilon)


def _fit_kernel(outputs: list[Tensor], tables: Any, width: int) -> bool:
    if not isinstance(tables, tuple):
        return False
    (cos, sin), x = tables, outputs[0]
    if not (are_plain(cos, sin) and are_plain(x, *outputs[1:])):
        return False
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        return False
    return (
        x.dim() == cos.dim() == 3
        and (cos.shape, cos.device) == (sin.shape, x.device)
        and (cos.shape[0] == 1 or cos.shape[0] == x.shape[0])
        and cos.shape[1] == x.shape[1]
        and cos.shape[2] <= width <= _C.WIDEST_HEAD
        and cos.shape[2] % _C.HEAD_MULTIPLE == width % _C.HEAD_MULTIPLE == 0
    )
