"""The running figures of one operand of one layer, and the record that they become."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling

# A scaling, and whether it applies to the operand's transpose.
Cast = tuple[Scaling, bool]
# Orders the moments at which operands were measured.
_clock = itertools.count()


@dataclass(frozen=True)
class OperandRecord:
    """One operand of one layer, over all its calls. Of its two casts, the worse is reported.

    Attributes:
        operand: "input", "weight" or "grad_output".
        amax: The largest magnitude. Inf or NaN if the operand held one.
        flushed: The share of the nonzero elements that became zero.
        saturated: The share of the elements that were clipped to the format's largest value.
        snr_db: Signal-to-noise ratio in decibels. It is -inf if the operand was not finite.
        effect: How far the layer's FP8 output moves the loss, to first order. It is the same for
            all of a layer's operands, and None without a backward pass.
        scale_spread: The largest tile's amax over the smallest nonzero one's. None if one scale
            serves the whole tensor.
    """

    name: str
    operand: str
    amax: float
    flushed: float
    saturated: float
    snr_db: float
    effect: float | None = None
    scale_spread: float | None = None


class Tally:
    """The figures stay on the operand's device until they are read."""

    spread: Tensor | None = None
    #: Of a layer's input only: the sum over tokens of the squared effect on the loss.
    squared_effect: Tensor | None = None
    is_delayed = False

    def __init__(self, device: torch.device) -> None:
        self.amax = torch.zeros((), device=device)
        self.first_non_finite = torch.full((), math.inf, dtype=torch.float64, device=device)
        self.totals: dict[Cast, Tensor] = {}

    def add(self, matrix: Tensor, casts: list[Cast], amax: Tensor | None) -> None:
        self.amax = torch.maximum(self.amax, matrix.abs().max().float())
        first = self.first_non_finite
        self.first_non_finite = first.where(self.amax.isfinite(), first.clamp(max=next(_clock)))
        self.is_delayed |= amax is not None
        for cast in casts:
            scaling, transposed = cast
            oriented = matrix.t() if transposed else matrix
            totals = ops._cast_totals(oriented, scaling.text, amax)
            self.totals[cast] = totals + self.totals.get(cast, 0)
            if scaling.tile != (0, 0):
                spread = ops._scale_spread(oriented, scaling.tile)
                self.spread = spread if self.spread is None else self.spread.maximum(spread)

    def add_effect(self, squared: Tensor) -> None:
        earlier = self.squared_effect
        self.squared_effect = squared if earlier is None else earlier + squared

    @property
    def effect(self) -> float | None:
        return None if self.squared_effect is None else self.squared_effect.sqrt().item()

    def record(self, name: str, operand: str, effect: float | None) -> OperandRecord:
        # What `ops._cast_totals` gives, with a column for each cast.
        totals = torch.stack([*self.totals.values()], dim=1).cpu()
        elements, nonzero, flushed, saturated, signal, noise = totals
        ratio = torch.where(noise == 0, math.inf, signal / noise).min().item()
        return OperandRecord(
            name,
            operand,
            amax=self.amax.item(),
            flushed=(flushed / nonzero.clamp(min=1)).max().item(),
            saturated=(saturated / elements).max().item(),
            snr_db=10 * math.log10(ratio) if totals.isfinite().all() else -math.inf,
            effect=effect,
            scale_spread=None if self.spread is None else self.spread.item(),
        )
