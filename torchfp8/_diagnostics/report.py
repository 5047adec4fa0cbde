"""What `monitor` has seen: its order, its table, its advice and its picture."""

import json
import math
import os
from collections.abc import Iterator, Sequence

from torchfp8._diagnostics.table import display_name, format_table, some_names
from torchfp8._diagnostics.tally import OperandRecord, Tally

METRICS = ("amax", "flushed", "saturated", "snr_db", "scale_spread")
PRINTED_ROWS = 10
MOST_TO_SKIP = 5
# Under this share of elements, flushing and clipping are what any cast does.
NOTABLE_LOSS = 0.01


class Report:
    """What `monitor` has seen. It iterates as records, worst first, and prints the ten worst.

    Operands that held Inf or NaN lead, in the order in which that happened, so the first is the
    source. The layers follow by falling effect on the loss. Within a layer, and without a backward
    pass, operands that lost many elements come first, and then those with the most noise.
    """

    def __init__(self, names: list[str]) -> None:
        self._uncalled = dict.fromkeys(names)
        self._tallies: dict[tuple[str, str], Tally] = {}

    @property
    def uncalled(self) -> list[str]:
        """The converted layers that have not run in FP8."""
        return list(self._uncalled)

    @property
    def advice(self) -> str:
        """One line on what to try next."""
        records = list(self)
        if records and not math.isfinite((first := records[0]).amax):
            return (
                f"Inf or NaN began in the {first.operand} of {display_name(first.name)}. To see "
                "whether FP8 caused it, repeat the step under torchfp8.autocast(enabled=False)"
            )
        for each in records:
            if each.saturated > NOTABLE_LOSS and self._tallies[each.name, each.operand].is_delayed:
                return (
                    f"{display_name(each.name)} outgrew its history. Raise the margin, as in "
                    "recipe=torchfp8.Recipe.delayed(margin=2)"
                )
        effects = self._effects()
        if not effects:
            return "Run backward inside the block, to rank the layers by their effect on the loss"
        return _skip_advice(effects)

    def as_dict(self, prefix: str = "fp8") -> dict[str, float]:
        """Flat keys for a logger, such as "fp8/layers.0.up/input/snr_db" and ".../up/effect"."""
        figures = {
            (each.name, each.operand, metric): getattr(each, metric)
            for each in self
            for metric in METRICS
        } | {(name, "", "effect"): effect for name, effect in self._effects().items()}
        return {
            "/".join(filter(None, (prefix, *key))): x for key, x in figures.items() if x is not None
        }

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each layer's effect on the loss, in the order of running. It needs matplotlib."""
        effects = {name: x for name, x in self._effects().items() if math.isfinite(x)}
        if not effects:
            raise ValueError(
                "no layer has a finite effect to draw. Run backward inside the monitor's block, "
                "and print the report to find any Inf or NaN."
            )
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 5), layout="constrained")
        axes = figure.subplots()
        drawn = axes.bar(range(len(effects)), [*effects.values()], color="0.75")
        bars = dict(zip(effects, drawn, strict=True))
        worst = sorted(effects, key=lambda name: -effects[name])[:MOST_TO_SKIP]
        for index, name in enumerate(worst):
            bars[name].set_color(f"C{index}")
        # Given here, a name that starts with an underscore would be left out.
        legend = axes.legend([bars[name] for name in worst], ["layer"] * len(worst))
        for text, name in zip(legend.get_texts(), worst, strict=True):
            text.set(text=display_name(name), parse_math=False)
        axes.set(xlabel="FP8 layers, in the order of running", ylabel="effect on the loss")
        figure.savefig(path, dpi=100)

    def __len__(self) -> int:
        return len(self._tallies)

    def __iter__(self) -> Iterator[OperandRecord]:
        effects = self._effects()

        def rank(record: OperandRecord) -> tuple[float, ...]:
            moment = self._tallies[record.name, record.operand].first_non_finite.item()
            effect, lost = record.effect or 0.0, record.flushed + record.saturated
            effect = math.inf if math.isnan(effect) else effect
            return moment, -effect, -lost if lost > NOTABLE_LOSS else 0, record.snr_db

        records = (x.record(*key, effects.get(key[0])) for key, x in self._tallies.items())
        return iter(sorted(records, key=rank))

    def __repr__(self) -> str:
        shown = _worst_rows(list(self))
        header = ["layer", "operand", "effect", "amax", "flushed", "saturated", "SNR (dB)"]
        header += ["scale spread"] if any(each.scale_spread is not None for each in shown) else []
        lines = [format_table(header, (_row(each)[: len(header)] for each in shown))]
        if len(shown) < len(self):
            lines.append(f"The worst {len(shown)} of {len(self)} rows; list(report) has them all")
        if shown:
            lines.append(self.advice)
        if self._uncalled:
            lines.append(f"Never called in FP8: {some_names(self.uncalled)}")
        return "\n".join(lines)

    def _effects(self) -> dict[str, float]:
        tallies = self._tallies.items()
        return {name: x for (name, _), tally in tallies if (x := tally.effect) is not None}


def _skip_advice(effects: dict[str, float]) -> str:
    """Names the fewest layers that make half of the squared effect, which is what adds up."""
    squares = {name: x * x for name, x in effects.items() if math.isfinite(x)}
    total, share, worst = sum(squares.values()), 0.0, []
    if total == 0:
        return "FP8 had no measurable effect on this loss"
    for name in sorted(squares, key=lambda name: -squares[name])[:MOST_TO_SKIP]:
        if share < 0.5:
            worst.append(name or "weight")
            share += squares[name] / total
    pasted = json.dumps(worst, ensure_ascii=False)
    return f"To remove {share:.0%} of the squared effect, convert with skip={pasted}"


def _worst_rows(records: Sequence[OperandRecord]) -> list[OperandRecord]:
    """Each layer's worst row has a place before any layer's second."""
    leading = {record.name: index for index, record in reversed(list(enumerate(records)))}
    indices = sorted(range(len(records)), key=lambda i: leading[records[i].name] != i)
    return [records[index] for index in sorted(indices[:PRINTED_ROWS])]


def _row(record: OperandRecord) -> tuple[str, ...]:
    return (
        display_name(record.name),
        record.operand,
        "-" if record.effect is None else f"{record.effect:.2e}",
        f"{record.amax:.3g}",
        f"{record.flushed:.2%}",
        f"{record.saturated:.2%}",
        f"{record.snr_db:.1f}",
        "-" if record.scale_spread is None else f"{record.scale_spread:.3g}",
    )
