"""The project's speed and memory targets, judged on one run's measurements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean

import torch

from benchmarks import (
    checkpoints,
    decoder,
    experts,
    finetuning,
    kernels,
    layers,
    portable,
    whole_run,
)
from benchmarks.measure import Measurement
from benchmarks.rivals import OURS, TORCHAO, Rival
from benchmarks.settings import Settings

GPU, ANY_MACHINE = "Targets for an H100", "Targets for any machine"


@dataclass(frozen=True)
class Target:
    group: str
    what: str
    ratio: float  # NaN where a measurement is missing.
    at_least: float | None = None
    at_most: float | None = None
    eager_torchao: float | None = None  # The same ratio, with torchao in our place.

    def verdict(self, settings: Settings) -> str:
        if math.isnan(self.ratio):
            return "not measured"
        on_gpu = settings.device.type == "cuda" and settings.size == "full"
        if settings.size == "smoke" or (self.group == GPU and not on_gpu):
            return "not judged"
        met = self.ratio <= self.at_most if self.at_least is None else self.ratio >= self.at_least
        return "met" if met else "missed"


class Results:
    """A missing or failed measurement reads as NaN, so that no target is met without it."""

    def __init__(self, measurements: list[Measurement]) -> None:
        self.measurements = measurements

    def rows(self, table: str) -> list[Measurement]:
        return [row for row in self.measurements if row.table == table]

    def values(self, table: str, rival: Rival | str) -> list[float]:
        """One for each of the table's cases."""
        name, rows = getattr(rival, "name", rival), self.rows(table)
        found = {row.case: row.value for row in rows if row.rival == name}
        return [found.get(case) or math.nan for case in dict.fromkeys(row.case for row in rows)]

    def ratios(self, table: str, above: Rival | str, below: Rival | str) -> list[float]:
        pairs = zip(self.values(table, above), self.values(table, below), strict=True)
        return [a / b for a, b in pairs]

    def ratio(self, table: str, above: Rival | str, below: Rival | str) -> float:
        """Of the sums over the table's cases."""
        return sum(self.values(table, above)) / (sum(self.values(table, below)) or math.nan)

    def fastest(self, table: str, rivals: list[Rival]) -> Rival:
        """The best of those that ran, or else the first."""
        times = {rival: sum(self.values(table, rival)) for rival in rivals}
        ran = [rival for rival in rivals if not math.isnan(times[rival])]
        return min(ran, key=times.__getitem__, default=rivals[0])


def worst(ratios: list[float]) -> float:
    return math.nan if any(map(math.isnan, ratios)) else min(ratios, default=math.nan)


def kernel_targets(results: Results) -> Iterator[Target]:
    shares: dict[str, list[float]] = {}
    for row in results.rows(kernels.QUANTIZE):
        if row.rival.startswith(OURS):
            share = row.floor / row.value if row.floor and row.value else math.nan
            shares.setdefault(row.rival.removeprefix(f"{OURS} "), []).append(share)
    for name, by_shape in shares.items():
        what = f"quantize, {name}: share of copy bandwidth, worst shape"
        yield Target(GPU, what, worst(by_shape), at_least=0.9)
    if ratios := results.ratios(kernels.SCALED_MM, kernels.TORCH_GEMM, OURS):
        what = "scaled_mm: speed over torch._scaled_mm"
        mean = math.nan if math.isnan(worst(ratios)) else geometric_mean(ratios)
        yield Target(GPU, f"{what}, geometric mean", mean, at_least=1.0)
        yield Target(GPU, f"{what}, worst shape", worst(ratios), at_least=0.95)


def linear_targets(results: Results, settings: Settings) -> Iterator[Target]:
    for recipe, bound in (("tensorwise", 1.55), ("delayed", 1.65)):
        if recipe in settings.recipes:
            ratio = results.ratio(layers.LINEARS, Rival(), Rival(OURS, recipe))
            what = f"The four Linears, eager {recipe}: speed over {Rival().name}"
            yield Target(GPU, what, ratio, at_least=bound)


def block_targets(results: Results, settings: Settings) -> Iterator[Target]:
    peers = [Rival(TORCHAO, name, compiled=True) for name in settings.recipes]
    best = results.fastest(layers.BLOCK, [Rival(OURS, name) for name in settings.recipes])
    for rival, bound in (
        (Rival(compiled=True), 1.45),
        (results.fastest(layers.BLOCK, peers), 1.15),
    ):
        what = f"Block, {best.name}: speed over {rival.name}"
        yield Target(GPU, what, results.ratio(layers.BLOCK, rival, best), at_least=bound)


def decoder_targets(results: Results, settings: Settings) -> Iterator[Target]:
    for recipe, bounds in (("blockwise", (9.5, 10)), ("tensorwise", (11, 11))):
        if recipe not in settings.recipes:
            continue
        ours = Rival(OURS, recipe)
        moved = zip(decoder.FAMILIES, results.values(decoder.MOVED, ours), bounds, strict=True)
        for family, size, bound in moved:
            what = f"{family} block, {recipe}: GB around its GEMMs"
            yield Target(ANY_MACHINE, what, size / 1e9, at_most=bound)
        for what, value, bound in (
            ("operators in a step", results.values(decoder.OPERATORS, ours)[0], 60),
            ("saved bytes over bf16's", results.ratios(decoder.SAVED, ours, Rival())[0], 0.37),
            ("time when tiny, over unconverted", results.ratio(decoder.HOST, ours, Rival()), 1),
        ):
            yield Target(ANY_MACHINE, f"llama block, {recipe}: {what}", value, at_most=bound)


def expert_targets(results: Results) -> Iterator[Target]:
    ours = next(row.rival for row in results.rows(experts.LAYER) if row.rival.startswith(OURS))
    what = f"Mixtral's experts, {ours}: speed over {Rival().name}"
    yield Target(GPU, what, results.ratios(experts.LAYER, Rival(), ours)[0], at_least=1.35)


def any_machine_targets(results: Results) -> Iterator[Target]:
    ours, peer = portable.DEFAULT, portable.PEER
    speed, peers = (
        results.ratio(portable.QUANTIZE, portable.COMPILED_PEER, rival) for rival in (ours, peer)
    )
    what = "Tensorwise quantize: speed over compiled torchao"
    yield Target(ANY_MACHINE, what, speed, at_least=4, eager_torchao=peers)
    over_fp32 = 0.65 if portable.has_bf16_instructions() else 1.25
    over_bf16 = 1.5 if torch.cpu.get_capabilities().get("amx_bf16") else 1.25
    for what, table, rival, bound in (
        ("Large Linear: time over fp32's", portable.LINEAR, ours, over_fp32),
        ("Large Linear: time over bf16's", portable.LINEAR_IN_BF16, ours, over_bf16),
        ("Large Linear: peak memory over nn.Linear's", portable.GROWTH_MEMORY, ours, 1.15),
        ("Tiny Linear: time over nn.Linear's", portable.OVERHEAD, ours, 2),
        ("Tiny sharded Linear: time over nn.Linear's", portable.SHARDED_OVERHEAD, ours, 2.5),
    ):
        ratio = results.ratio(table, rival, Rival())
        theirs = None if table == portable.SHARDED_OVERHEAD else results.ratio(table, peer, Rival())
        yield Target(ANY_MACHINE, what, ratio, at_most=bound, eager_torchao=theirs)
    fused, peers = (results.ratios(portable.SAVED, x, Rival()) for x in (portable.FUSED, peer))
    for family, ratio, of_peer in zip(portable.FAMILIES, fused, peers, strict=False):
        what = f"{family} with fuse_loss: saved bytes over bf16's"
        bound = 0.42 if family == "llama" else 0.5
        yield Target(ANY_MACHINE, what, ratio, at_most=bound, eager_torchao=of_peer)
    for what, table in (("time", portable.GROWTH_TIME), ("peak memory", portable.GROWTH_MEMORY)):
        ratio = results.ratio(table, ours.name + portable.TENFOLD, ours)
        yield Target(ANY_MACHINE, f"Ten times the tokens: {what}", ratio, at_most=11)


def whole_run_target(results: Results) -> Target:
    ours, baseline = whole_run.SMALL_STATE.name, whole_run.BASELINE.name
    checkpointed = [x for x in results.rows(whole_run.PEAK) if x.case == whole_run.CHECKPOINTED]
    ratio = Results(checkpointed).ratio(whole_run.PEAK, ours, baseline)
    what = "Llama-3-8B, checkpointed, with AdamWFp8: peak memory over bf16 AdamW's"
    return Target(ANY_MACHINE, what, ratio, at_most=0.8)


def targets(measurements: list[Measurement], settings: Settings) -> Iterator[Target]:
    """Those of the sections that ran."""
    results = Results(measurements)
    yield from kernel_targets(results)
    if results.rows(layers.LINEARS):
        yield from linear_targets(results, settings)
    if results.rows(layers.BLOCK):
        yield from block_targets(results, settings)
    if results.rows(decoder.HOST):
        yield from decoder_targets(results, settings)
    if results.rows(experts.LAYER):
        yield from expert_targets(results)
    if results.rows(portable.QUANTIZE):
        yield from any_machine_targets(results)
    if results.rows(checkpoints.MEMORY):
        for name in (checkpoints.LOAD, checkpoints.TRAIN):
            ratio = results.ratio(checkpoints.MEMORY, name, checkpoints.BF16)
            yield Target(ANY_MACHINE, f"FP8 mixture, {name}: peak over bf16", ratio, at_most=0.6)
    if results.rows(whole_run.PEAK):
        yield whole_run_target(results)
    if results.rows(finetuning.STEP) and settings.device.type == "cpu":
        ours = Rival(OURS, settings.recipes[0])
        what = f"Fine-tuning, {ours.name}: tokens/s over {Rival().name}"
        yield Target(ANY_MACHINE, what, results.ratio(finetuning.STEP, Rival(), ours), at_least=1.2)


def speedups_by_width(measurements: list[Measurement], recipe: str) -> dict[int, float]:
    results = Results(measurements)
    widths = dict.fromkeys(int(row.case) for row in results.rows(layers.SWEEP))
    return dict(
        zip(widths, results.ratios(layers.SWEEP, Rival(), Rival(OURS, recipe)), strict=True)
    )


def break_even(speedups: dict[int, float]) -> int | None:
    """The least width from which FP8 wins at every width measured."""
    found = None
    for width in sorted(speedups, reverse=True):
        if not speedups[width] > 1:
            break
        found = width
    return found
