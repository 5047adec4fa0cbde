"""Times rivals against each other, and measures their peak memory."""

import gc
import itertools
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.settings import RowKey, Settings

# A rival's work. The argument counts calls, so that each can take another input from a Pool.
Step = Callable[[int], Any]
# What makes a rival's step, or else why it cannot run here.
Builder = Callable[[], Step] | str

WARMUP_CALLS = 3  # Compilation, plan searches and delayed scaling's first step stay untimed.
LARGEST_ERROR = 0.3  # Well above what FP8 costs a block's gradient, well below a wrong result.
COMPILED_VERSIONS = 64  # All the rivals of one case can pass through one function of torch's.
NOT_REACHED = "not reached"
RELATIVE_ERROR = "relative error"  # A detail that tables show.


@dataclass
class Measurement:
    table: str
    case: str
    rival: str
    unit: str = "s"
    value: float | None = None
    spread: float | None = None  # The interquartile range over the median.
    floor: float | None = None
    error: str | None = None
    skipped: str | None = None  # Why it was not tried.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> RowKey:
        return self.table, self.case, self.rival


class Pool:
    """Random inputs, enough of them that the next one is never in the cache."""

    def __init__(
        self, settings: Settings, *shapes: Sequence[int], dtype: torch.dtype | None = None
    ) -> None:
        self.settings, self.shapes, self.dtype = settings, shapes, dtype or settings.dtype

    @cached_property
    def sets(self) -> list[tuple[Tensor, ...]]:
        """Made at first use, so that a case which does not run takes no memory."""
        one_set = sum(map(math.prod, self.shapes)) * self.dtype.itemsize
        count = max(2, math.ceil(self.settings.sizes.pool_bytes / one_set))
        options = {"dtype": self.dtype, "device": self.settings.device}
        return [
            tuple(torch.randn(shape, **options) for shape in self.shapes)
            for _ in range(min(count, 64))  # More only arise where host time is the subject.
        ]

    def __getitem__(self, call: int) -> tuple[Tensor, ...]:
        return self.sets[call % len(self.sets)]


def describe(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"


@contextmanager
def guarded(result: Measurement) -> Iterator[None]:
    """Records a failure in `result` and goes on: GPU time is too dear to lose the other rivals."""
    try:
        yield
    except Exception as error:
        print(f"{result.table}, {result.case}, {result.rival} failed:", file=sys.stderr)
        traceback.print_exc(limit=-4)
        result.value, result.error = None, describe(error)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Race:
    """Times rivals in turns, so that a drift of the clock or the load falls on all alike.

    Args:
        host: Time how long the calls take to return, not how long the device works.
        checked: Each step returns a tensor, which must be close to the first rival's.
    """

    def __init__(self, settings: Settings, *, host: bool = False, checked: bool = False) -> None:
        self.settings, self.checked = settings, checked
        self.uses_events = settings.device.type == "cuda" and not host
        self.calls = itertools.count()
        self.steps: dict[str, Step] = {}
        self.results: dict[str, Measurement] = {}

    def run(self, table: str, case: str, builders: Mapping[str, Builder]) -> list[Measurement]:
        """Each rival's median time for one call. Its step stays in `self.steps` if it works."""
        self.results = {name: Measurement(table, case, name) for name in builders}
        entrants = {}
        for name, build in builders.items():
            if isinstance(build, str):
                self.results[name].skipped = build
            elif self._admits(name):
                entrants[name] = build
            else:
                self.results[name].skipped = NOT_REACHED
        if entrants:
            torch.compiler.reset()  # Each code object has room for only so many compiled versions.
            with torch._dynamo.config.patch(recompile_limit=COMPILED_VERSIONS):
                self._time(self._warm_up(entrants))
        return list(self.results.values())

    def _admits(self, name: str) -> bool:
        result = self.results[name]
        return result.error is None and self.settings.admits(result.key)

    def _warm_up(self, builders: Mapping[str, Callable[[], Step]]) -> dict[str, int]:
        """Returns how many calls make one sample, for each rival that works."""
        lengths, reference = {}, None
        for name in filter(self._admits, builders):
            with guarded(self.results[name]):
                step = builders[name]()
                for call in reversed(range(WARMUP_CALLS)):
                    output = step(call)
                if self.checked:
                    check_close(output, output if reference is None else reference)
                    reference = output if reference is None else reference
                seconds = self._sample(step, 1)
                lengths[name] = max(1, round(self.settings.sizes.sample_seconds / seconds))
                self.steps[name] = step
        return lengths

    def _time(self, lengths: dict[str, int]) -> None:
        samples: dict[str, list[float]] = {name: [] for name in lengths}
        names = list(lengths)
        gc.collect()
        for _ in range(self.settings.sizes.rounds):
            for name in filter(self._admits, names):
                with guarded(self.results[name]):
                    samples[name].append(self._sample(self.steps[name], lengths[name]))
            names.reverse()  # Nobody always follows the same rival.
        for name, times in samples.items():
            if (result := self.results[name]).error is None:
                low, median, high = statistics.quantiles(times, method="inclusive")
                result.value, result.spread = median, (high - low) / median

    def _sample(self, step: Step, length: int) -> float:
        device = self.settings.device
        synchronize(device)
        if not self.uses_events:
            began = time.perf_counter()
            self._repeat(step, length)
            return (time.perf_counter() - began) / length
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._repeat(step, 1)  # Keeps the GPU busy while the first timed call is launched.
        start.record()
        self._repeat(step, length)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / length

    def _repeat(self, step: Step, length: int) -> None:
        for call in itertools.islice(self.calls, length):
            step(call)


def relative_error(output: Tensor, reference: Tensor) -> float:
    return ((output.float() - reference.float()).norm() / reference.float().norm()).item()


def check_close(output: Tensor, reference: Tensor) -> None:
    error = relative_error(output, reference)
    if not error <= LARGEST_ERROR:  # Written so that NaN fails.
        raise ArithmeticError(f"the result is off by {error:.2g} of its norm, so it is not timed")


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most memory that one call holds at a time, beyond what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step(0)
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but tells the profiler of every change.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step(0)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def peak_memory(table: str, case: str, race: Race) -> Iterator[Measurement]:
    for name, timed in race.results.items():
        result = Measurement(table, case, name, "B", error=timed.error, skipped=timed.skipped)
        if timed.value is not None:
            with guarded(result):
                result.value = peak_bytes(race.steps[name], race.settings.device)
        yield result
