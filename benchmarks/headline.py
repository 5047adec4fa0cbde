"""The headline ratios within a time limit, and then further sections while time is left.

Note [Rows]
A section runs only the rows that `Settings.admits` lets through, and gives the others as not
reached. So running it with none lists its rows, and they are all on disk before any is measured.
With one, it compiles that rival. After a crash, it runs again without the rival at fault.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from math import nan
from queue import SimpleQueue

import torch
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from benchmarks import experts, grouped_gemm, kernels, layers, loss, producers
from benchmarks.floors import Ceilings
from benchmarks.measure import NOT_REACHED, Measurement
from benchmarks.record import Record
from benchmarks.rivals import TORCHAO
from benchmarks.settings import RECIPES, RowKey, Settings
from benchmarks.worker import Crash, Section, Task, Worker

# In the order in which they are measured.
HEADLINE = (kernels.ceiling_times, kernels.quantize, layers.linears, layers.block, experts.layer)
FURTHER = (
    grouped_gemm.backward_products,
    producers.activation,
    loss.fused_loss,
    producers.norms,
    kernels.transposes,
    kernels.scaled_mm,
    experts.sweep,
    layers.sweep,
    layers.host,
)
FEW_RECIPES = ("tensorwise", "rowwise", "delayed")  # Those of the targets, and of torchao.
WITH_EVERY_RECIPE = (kernels.quantize, producers.activation, kernels.transposes)  # They are cheap.
COMPILING_SHARE = 0.4  # Of the time, at most.
MOST_COMPILERS = 16  # Each holds a CUDA context and one case's inputs.
NOT_COMPILED = "not compiled in time"
UNKNOWN = Ceilings(nan, nan, nan)


@dataclass
class Job:
    section: Section
    settings: Settings
    keys: list[RowKey]

    def pending(self, record: Record) -> list[Measurement]:
        return [row for key in self.keys if (row := record.by_key[key]).skipped == NOT_REACHED]


def plan(section: Section, record: Record) -> Job:
    settings = record.settings
    settings = replace(settings, recipes=RECIPES) if section in WITH_EVERY_RECIPE else settings
    rows = list(section(replace(settings, admits=lambda _: False), UNKNOWN))
    record.settle(rows)
    return Job(section, settings, [row.key for row in rows])


def needs_compiling(row: Measurement) -> bool:
    """torchao's experts are Triton kernels in eager mode too."""
    in_triton = row.table == experts.LAYER and row.rival.startswith(TORCHAO)
    return row.unit == "s" and (row.rival.endswith("compiled") or in_triton)


def compile_ahead(jobs: Sequence[Job], record: Record, processes: int, deadline: float) -> None:
    """Fills the compilers' caches from many processes, all of which have ended on return."""
    tasks = [
        (row, Task(job.section, job.settings, UNKNOWN, frozenset([row.key]), only_compiles=True))
        for job in jobs
        for row in filter(needs_compiling, job.pending(record))
    ]
    print(f"Compiling {len(tasks)} rivals, {processes} at a time", flush=True)
    workers = [Worker(compile_threads=1) for _ in range(processes)]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def compile_one(row: Measurement, task: Task) -> None:
        worker = idle.get()
        try:
            with suppress(Crash):  # It has another try when it is timed, and reports there.
                list(worker.run(task, deadline))
        except TimeoutError:
            row.skipped = NOT_COMPILED
        finally:
            idle.put(worker)

    began, pool = time.monotonic(), ThreadPoolExecutor(processes)
    try:
        list(pool.map(lambda pair: compile_one(*pair), tasks))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
    late = [row for row, _ in tasks if row.skipped == NOT_COMPILED]
    record.settle(late)
    print(f"That took {time.monotonic() - began:.0f} s, and left {len(late)} undone", flush=True)


def measure(job: Job, record: Record, worker: Worker, deadline: float) -> None:
    while wanted := frozenset(row.key for row in job.pending(record)):
        task = Task(job.section, job.settings, record.ceilings or UNKNOWN, wanted)
        try:
            for row in worker.run(task, deadline):
                record.add(row)
            return
        except Crash as crash:
            pending = job.pending(record)
            # Without a culprit, another try would end in the same way.
            for row in [row for row in pending if row.key == crash.culprit] or pending:
                record.add(replace(row, skipped=None, error=str(crash)))


def run(record: Record, seconds: float, processes: int) -> bool:
    """Returns whether the time was enough for every headline row."""
    deadline = time.monotonic() + seconds
    headline, further = ([plan(each, record) for each in group] for group in (HEADLINE, FURTHER))
    torch.cuda.empty_cache()
    # Inductor moves Triton's cache when it first runs, which eager kernels would then miss.
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    limit = time.monotonic() + COMPILING_SHARE * (deadline - time.monotonic())
    # The last of the headline take longest to compile, so they start first.
    compile_ahead([*reversed(headline), *further], record, min(processes, MOST_COMPILERS), limit)

    worker = Worker(compile_threads=processes)
    try:
        for job in (*headline, *further):
            measure(job, record, worker, deadline)
            if job.section is kernels.ceiling_times:
                record.ceilings = kernels.ceilings_from(
                    map(record.by_key.get, job.keys), job.settings
                )
    except TimeoutError:
        print(f"\nThe time is up. The rows that are left say '{NOT_REACHED}'.")
    finally:
        worker.stop()
    rows = (record.by_key[key] for job in headline for key in job.keys)
    return all(row.skipped not in (NOT_REACHED, NOT_COMPILED) for row in rows)
