"""Measurements as Markdown and JSON."""

import importlib.metadata
import json
import math
import platform
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from benchmarks.floors import Ceilings
from benchmarks.measure import RELATIVE_ERROR, Measurement
from benchmarks.rivals import PACKAGES, is_installed
from benchmarks.settings import Settings
from benchmarks.targets import ANY_MACHINE, GPU, break_even, speedups_by_width, targets

FIGURES = ("Result", "Over the first", "Spread", "Floor", "Error")
SCALES = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")),
}


def is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def quantity(value: float, unit: str) -> str:
    if unit not in SCALES:
        return f"{value:g}"
    scale, name = next((pair for pair in SCALES[unit] if value >= pair[0]), SCALES[unit][-1])
    return f"{value / scale:.4g} {name}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Aligned, to be read in a terminal too. A column with no entries is left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [map(str.ljust, cells, widths) for cells in zip(*columns, strict=True)]
    lines.insert(1, ("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def by_table(measurements: list[Measurement]) -> dict[str, list[Measurement]]:
    tables: dict[str, list[Measurement]] = {}
    for row in measurements:
        tables.setdefault(row.table, []).append(row)
    return tables


def outcome(row: Measurement) -> str:
    return (row.skipped or "failed") if row.value is None else quantity(row.value, row.unit)


def figures(row: Measurement, first: Measurement) -> tuple[str, ...]:
    """One for each of FIGURES. `first` is the first row of the case."""
    if row.value is None:
        return (outcome(row), "", "", "", "")
    return (
        outcome(row),
        f"{row.value / first.value:.2f}" if first.value else "",
        f"{row.spread:.1%}" if is_known(row.spread) else "",
        quantity(row.floor, row.unit) if is_known(row.floor) else "",
        f"{row.details[RELATIVE_ERROR]:.2e}" if RELATIVE_ERROR in row.details else "",
    )


def line(row: Measurement, first: Measurement) -> str:
    """A row by itself, for a terminal."""
    result, *others = figures(row, first)
    labelled = [f"{name.lower()} {x}" for name, x in zip(FIGURES[1:], others, strict=True) if x]
    return f"  {row.rival:38}{result:11} {row.error or ', '.join(labelled)}".rstrip()


def cells(row: Measurement, first: Measurement) -> tuple[str, ...]:
    return (row.case if row is first else "", row.rival, *figures(row, first))


def measurement_tables(measurements: list[Measurement]) -> Iterator[str]:
    for title, rows in by_table(measurements).items():
        firsts = {row.case: row for row in reversed(rows)}
        header = ("Case", "Rival", *FIGURES)
        yield f"### {title}"
        yield markdown_table(header, [cells(row, firsts[row.case]) for row in rows])
        if errors := [f"    {row.case}, {row.rival}: {row.error}" for row in rows if row.error]:
            yield "\n".join(errors)  # Indented, another program's words stay plain text.


def break_even_widths(measurements: list[Measurement], settings: Settings) -> dict[str, int | None]:
    swept = {recipe: speedups_by_width(measurements, recipe) for recipe in settings.recipes}
    return {recipe: break_even(speedups) for recipe, speedups in swept.items() if speedups}


def conclusions(measurements: list[Measurement], settings: Settings) -> Iterator[str]:
    if widths := break_even_widths(measurements, settings):
        yield f"### Where FP8 starts to pay, at {settings.sizes.tokens:,} tokens"
        rows = [(recipe, str(width or "at none measured")) for recipe, width in widths.items()]
        yield markdown_table(("Recipe", "From width"), rows)
    for group in (GPU, ANY_MACHINE):
        rows = [
            (
                target.what,
                f"≥ {target.at_least}" if target.at_most is None else f"≤ {target.at_most}",
                f"{target.ratio:.3f}" if is_known(target.ratio) else "-",
                target.verdict(settings),
                f"{target.eager_torchao:.3f}" if is_known(target.eager_torchao) else "",
            )
            for target in targets(measurements, settings)
            if target.group == group
        ]
        if rows:
            yield f"### {group}"
            yield markdown_table(("Ratio", "Target", "Measured", "Verdict", "Eager torchao"), rows)


@cache
def environment(settings: Settings) -> dict[str, str]:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    facts = {"CPU": cpu, "threads": str(torch.get_num_threads()), "torch": torch.__version__}
    if settings.device.type == "cuda":
        facts = {"GPU": torch.cuda.get_device_name(settings.device), **facts}
    for library, package in PACKAGES.items():
        versions = (found.version for found in importlib.metadata.distributions(name=package))
        facts[library] = next(versions, "present") if is_installed(library) else "absent"
    unconverted = str(settings.dtype).removeprefix("torch.")
    return facts | {"size": settings.size, "unconverted": unconverted}


def preamble(settings: Settings, ceilings: Ceilings | None) -> Iterator[str]:
    yield "; ".join(f"{name}: {value}" for name, value in environment(settings).items()) + "."
    if ceilings is not None:
        yield (
            f"Ceilings: a copy moves {ceilings.bytes_per_second / 1e9:,.1f} GB/s, and a GEMM runs "
            f"at {ceilings.flops_per_second / 1e12:,.4g} TFLOP/s, or "
            f"{ceilings.fp8_flops_per_second / 1e12:,.4g} in FP8."
        )


def as_json(
    measurements: list[Measurement],
    judged: list[Measurement],
    settings: Settings,
    ceilings: Ceilings | None,
) -> str:
    def record(value: Any) -> dict[str, Any]:
        """JSON has no NaN."""
        fields = vars(value).items()
        return {k: None if isinstance(v, float) and not is_known(v) else v for k, v in fields}

    document = {
        "environment": environment(settings),
        "ceilings": ceilings and record(ceilings),
        "measurements": [record(row) for row in measurements],
        "break_even_widths": break_even_widths(judged, settings),
        "targets": [
            record(target) | {"verdict": target.verdict(settings)}
            for target in targets(judged, settings)
        ],
    }
    return json.dumps(document, indent=1)
