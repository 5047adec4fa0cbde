"""The headline ratios in one short table."""

from collections.abc import Iterator

from benchmarks import experts, kernels, layers
from benchmarks.measure import Measurement
from benchmarks.report import by_table, markdown_table, outcome, quantity
from benchmarks.rivals import OURS, TE, TORCHAO, Rival, in_both_modes
from benchmarks.settings import RECIPES

TITLE = "Headline: torchfp8's speed over each rival's. Unconverted, quantize is a copy"
HEADER = ("Subject", OURS, "Time", "Unconverted", "compiled", TORCHAO, "compiled", TE)
SUBJECTS = {kernels.QUANTIZE: "quantize", layers.LINEARS: "Four Linears", layers.BLOCK: "Block"}


def subjects(measurements: list[Measurement]) -> dict[str, list[Measurement]]:
    """The rows whose times add up: a table's cases, or one mixture's layer."""
    tables = by_table(measurements)
    found = {subject: tables[table] for table, subject in SUBJECTS.items() if table in tables}
    for row in tables.get(experts.LAYER, ()):
        found.setdefault(row.case.partition(",")[0], []).append(row)
    return found


def total(rows: list[Measurement], rival: Rival) -> float | str:
    """The rival's time, or else why it has none. That is blank if it has no row."""
    own = [row for row in rows if row.rival == rival.name]
    missing = [outcome(row) for row in own if row.value is None]
    return missing[0] if missing else sum(row.value for row in own) or ""


def rivals_of(table: str, recipe: str) -> list[Rival]:
    nearest = "tensorwise" if recipe == "delayed" else recipe  # torchao keeps no history.
    peers = (Rival(TORCHAO, nearest), Rival(TORCHAO, nearest, compiled=True), Rival(TE, recipe))
    plain = Rival(kernels.COPY) if table == kernels.QUANTIZE else Rival()
    return [plain, Rival(compiled=True), *peers]


def cells(rows: list[Measurement], ours: Rival) -> Iterator[str]:
    time = total(rows, ours)
    yield time if isinstance(time, str) else quantity(time, "s")
    for theirs in (total(rows, rival) for rival in rivals_of(rows[0].table, ours.recipe)):
        if isinstance(theirs, str):
            yield theirs
        else:
            yield "" if isinstance(time, str) else f"{theirs / time:.2f}"


def ratio_table(measurements: list[Measurement]) -> Iterator[str]:
    lines = []
    for subject, rows in subjects(measurements).items():
        for ours in in_both_modes(*(Rival(OURS, recipe) for recipe in RECIPES)):
            time, *ratios = cells(rows, ours)
            if time:
                lines.append((subject, ours.name.removeprefix(f"{OURS} "), time, *ratios))
    if lines:
        yield f"### {TITLE}"
        yield markdown_table(HEADER, lines)
