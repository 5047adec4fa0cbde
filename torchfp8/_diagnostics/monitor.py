"""Watches what FP8 does to each layer's operands."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._conversion.sites import converted_sites
from torchfp8._diagnostics.cast_error import Totals, cast_totals
from torchfp8._diagnostics.table import display_name, format_table
from torchfp8._native import ops
from torchfp8._recipe import Recipe
from torchfp8._scaling import Scaling
from torchfp8._state.history import OPERANDS
from torchfp8._state.site_state import Observer
from torchfp8._tensor.float8_tensor import matrix_shape
from torchfp8._tensor.operand import CastSpec, casts_for

METRICS = ("amax", "flushed", "saturated", "snr_db")
# A scaling, and whether it applies to the operand's transpose.
Cast = tuple[Scaling, bool]


@dataclass(frozen=True)
class OperandRecord:
    """One operand of one layer, over all its calls. Of its two casts, the worse is reported.

    Attributes:
        operand: "input", "weight" or "grad_output".
        amax: The largest magnitude. Inf or NaN if the operand held one.
        flushed: The share of the nonzero elements that became zero.
        saturated: The share of the elements that were clipped to the format's largest value.
        snr_db: Signal-to-noise ratio in decibels. It is -inf if the operand was not finite.
    """

    name: str
    operand: str
    amax: float
    flushed: float
    saturated: float
    snr_db: float


class _Tally:
    """One operand's running figures. They stay on its device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self.amax = torch.zeros((), device=device)
        self.first_non_finite = torch.full((), math.inf, dtype=torch.float64, device=device)
        self.totals: dict[Cast, Tensor] = {}

    def add(self, matrix: Tensor, casts: list[Cast], amax: Tensor | None, moment: int) -> None:
        self.amax = torch.maximum(self.amax, matrix.abs().max().float())
        self.first_non_finite = torch.where(
            self.amax.isfinite(), self.first_non_finite, self.first_non_finite.clamp(max=moment)
        )
        for cast in casts:
            scaling, transposed = cast
            totals = cast_totals(matrix.t() if transposed else matrix, scaling, amax)
            self.totals[cast] = totals + self.totals.get(cast, 0)

    def record(self, name: str, operand: str) -> OperandRecord:
        casts = [Totals(*totals.tolist()) for totals in self.totals.values()]
        return OperandRecord(
            name,
            operand,
            amax=self.amax.item(),
            flushed=max(cast.flushed_share for cast in casts),
            saturated=max(cast.saturated_share for cast in casts),
            snr_db=min(cast.snr_db for cast in casts),
        )


class Report:
    """What `monitor` has seen. It prints as a table and iterates as records, worst first.

    Operands that held Inf or NaN lead, in the order in which that happened, so the first is the
    source. The others follow by rising signal-to-noise ratio.
    """

    def __init__(self, names: list[str]) -> None:
        self._uncalled = dict.fromkeys(names)
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._clock = itertools.count()

    @property
    def uncalled(self) -> list[str]:
        """The converted layers that have not run in FP8."""
        return list(self._uncalled)

    def as_dict(self, prefix: str = "fp8") -> dict[str, float]:
        """Flat keys for a logger, such as "fp8/layers.0.up/input/snr_db"."""
        return {
            "/".join(filter(None, (prefix, each.name, each.operand, metric))): getattr(each, metric)
            for each in self
            for metric in METRICS
        }

    def __len__(self) -> int:
        return len(self._tallies)

    def __iter__(self) -> Iterator[OperandRecord]:
        timed = [(t.first_non_finite.item(), t.record(*key)) for key, t in self._tallies.items()]
        timed.sort(key=lambda pair: (pair[0], pair[1].snr_db))
        return (record for _, record in timed)

    def __repr__(self) -> str:
        header = ("layer", "operand", "amax", "flushed", "saturated", "SNR (dB)")
        table = format_table(header, map(_row, self))
        if not self._uncalled:
            return table
        return f"{table}\nNever called in FP8: {', '.join(map(display_name, self._uncalled))}"

    def _measure(
        self, name: str, operand: str, tensor: Tensor, casts: list[Cast], step: Tensor | None
    ) -> None:
        if not casts or tensor.is_meta:
            return
        local = _local_values(tensor.detach())
        if local.numel() == 0:
            return
        matrix = local.reshape(matrix_shape(local.shape))
        amax = None if step is None else ops._amax_candidates(matrix, step, OPERANDS.index(operand))
        if (name, operand) not in self._tallies:
            self._tallies[name, operand] = _Tally(matrix.device)
        self._tallies[name, operand].add(matrix, casts, amax, next(self._clock))


@dataclass
class _Watcher:
    report: Report
    name: str
    outer: Observer | None

    def __call__(
        self, recipe: Recipe, step: Tensor | None, input: Tensor, weight: Tensor, output: Tensor
    ) -> None:
        if self.outer is not None:
            self.outer(recipe, step, input, weight, output)
        report, name = self.report, self.name
        report._uncalled.pop(name, None)
        trains = output.requires_grad
        casts = _casts(recipe, trains and input.requires_grad, trains and weight.requires_grad)
        report._measure(name, "input", input, casts["input"], step)
        report._measure(name, "weight", weight, casts["weight"], step)
        if trains:
            output.register_hook(
                lambda grad: report._measure(name, "grad_output", grad, casts["grad_output"], step)
            )


@contextmanager
def monitor(model: nn.Module) -> Iterator[Report]:
    """Measures every FP8 cast of the passes that `model` runs inside the block.

    Results and delayed scaling's state are unaffected. Compiled code runs eagerly meanwhile.
    """
    watched = [(site.name, state) for site, state in converted_sites(model)]
    if not watched:
        raise ValueError(
            f"this {type(model).__name__} has no FP8 layer. Call convert_to_float8 first."
        )
    report = Report([name for name, _ in watched])
    earlier = [state.observer for _, state in watched]
    try:
        for name, state in watched:
            state.observer = _Watcher(report, name, state.observer)
        with torch.compiler.set_stance("force_eager"):
            yield report
    finally:
        for (_, state), observer in zip(watched, earlier, strict=True):
            state.observer = observer


def _casts(recipe: Recipe, has_grad_input: bool, has_grad_weight: bool) -> dict[str, list[Cast]]:
    """The casts of each operand, for the GEMMs that will run in FP8."""
    layer = casts_for(recipe.text, has_grad_input, has_grad_weight)
    casts: dict[str, list[Cast]] = {}
    for operand, spec in zip(OPERANDS, (layer.input, layer.weight, layer.grad_output), strict=True):
        # A square or whole-tensor tile gives the same values in both orientations.
        needed = CastSpec(spec.rowwise) if spec.transposes_exactly else spec
        casts[operand] = [(scaling, bool(index)) for index, scaling in enumerate(needed) if scaling]
    return casts


def _local_values(tensor: Any) -> Tensor:
    """This rank's part of the operand, as an ordinary tensor."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    return tensor if type(tensor) is Tensor else tensor.contiguous() * 1


def _row(record: OperandRecord) -> tuple[str, ...]:
    return (
        display_name(record.name),
        record.operand,
        f"{record.amax:.3g}",
        f"{record.flushed:.2%}",
        f"{record.saturated:.2%}",
        f"{record.snr_db:.1f}",
    )
