"""One picture of a run: a panel for each table."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.layers import SWEEP
from benchmarks.measure import Measurement
from benchmarks.report import by_table, is_known, outcome, quantity
from benchmarks.rivals import OURS, TE, TORCHAO
from benchmarks.settings import Settings
from benchmarks.targets import speedups_by_width

COLORS = {OURS: "tab:blue", TORCHAO: "tab:orange", TE: "tab:green"}


def draw_bars(axes: Axes, rows: list[Measurement]) -> None:
    """Each rival's total over the cases, with a tick at its floor."""
    unit = rows[0].unit
    for name in dict.fromkeys(row.rival for row in rows):
        own = [row for row in rows if row.rival == name]
        missing = [row for row in own if row.value is None]
        total = 0 if missing else sum(row.value for row in own)
        color = next((c for library, c in COLORS.items() if name.startswith(library)), "0.6")
        label = outcome(missing[0]) if missing else quantity(total, unit)
        axes.bar_label(axes.barh(name, total, color=color), [label], padding=6, fontsize=8)
        if all(is_known(row.floor) for row in own):
            axes.plot(sum(row.floor for row in own), name, "k|", markersize=10)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.xaxis.set_major_formatter(EngFormatter(unit))


def draw_sweep(axes: Axes, rows: list[Measurement], settings: Settings) -> None:
    for recipe in settings.recipes:
        speedups = speedups_by_width(rows, recipe)
        axes.plot(list(speedups), list(speedups.values()), marker="o", label=recipe)
    axes.axhline(1, color="0.6")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="width", ylabel="speed over unconverted")
    axes.legend(fontsize=8)


def plot(measurements: list[Measurement], settings: Settings, path: Path) -> None:
    tables = by_table(measurements)
    heights = [
        3 if title == SWEEP else 0.9 + 0.22 * len({row.rival for row in rows})
        for title, rows in tables.items()
    ]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle("Bars add up a table's cases, and shorter is better. A tick marks the floor.")
    panels = figure.subplots(len(tables), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, rows) in zip(panels, tables.items(), strict=True):
        axes.set_title(title, loc="left", fontsize=10)
        if title == SWEEP:
            draw_sweep(axes, rows, settings)
        else:
            draw_bars(axes, rows)
    figure.savefig(path, dpi=100)
