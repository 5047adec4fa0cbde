"""The norms and MLPs whose arithmetic the fused operators repeat."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchfp8._conversion.fusion.formula import formula_of


@dataclass(frozen=True)
class LlamaNorm:
    """An RMSNorm that is written out in torch operators. The strings are attribute names."""

    weight: str
    epsilon: str
    rounds_before_weight: bool


@dataclass(frozen=True)
class GatedMlp:
    """`down(silu(gate(x)) * up(x))`. The strings are attribute names."""

    gate: str
    up: str
    down: str
    activation: str | None
    up_runs_first: bool


def llama_norm(cls: type) -> LlamaNorm | None:
    if formula := formula_of(cls):
        for pattern in (_rounded_then_weighted, _weighted_then_rounded):
            if names := formula.match(pattern):
                return LlamaNorm(names[0], names[1], pattern is _rounded_then_weighted)
    return None


def gated_mlp(cls: type) -> GatedMlp | None:
    formula = formula_of(cls)
    names = formula and (formula.match(_with_function) or formula.match(_with_attribute))
    if not formula or not names:
        return None
    gate, up, down, *activation = names
    up_runs_first = formula.attributes.index(up) < formula.attributes.index(gate)
    return GatedMlp(gate, up, down, next(iter(activation), None), up_runs_first)


def is_silu(activation: Any) -> bool:
    """Whether calling `activation` applies SiLU and does nothing else."""
    if not isinstance(activation, nn.Module):
        return activation is F.silu
    if activation._forward_hooks or activation._forward_pre_hooks or "forward" in vars(activation):
        return False
    if activation._backward_hooks or activation._backward_pre_hooks:
        return False
    cls: type = type(activation)
    if cls is nn.SiLU:
        return not activation.inplace
    formula = formula_of(cls)
    return formula is not None and formula.text == "x.silu(inplace=False)"


def _normalized(x: Any, epsilon: Any) -> Any:
    wide = x.to(torch.float32)
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)


def _rounded_then_weighted(x: Any, weight: Any, epsilon: Any) -> Any:
    return weight * _normalized(x, epsilon).to(x.dtype)


def _weighted_then_rounded(x: Any, weight: Any, epsilon: Any) -> Any:
    return (weight * _normalized(x, epsilon)).to(x.dtype)


def _with_function(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return down(F.silu(gate(x)) * up(x))


def _with_attribute(x: Any, gate: Any, up: Any, down: Any, activation: Any) -> Any:
    return down(activation(gate(x)) * up(x))
