"""Runs sections in a process of their own, which may crash or hang without harm to the caller."""

import gc
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch._functorch.config
import torch._inductor.config

from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, describe, synchronize
from benchmarks.settings import RowKey, Settings

Section = Callable[[Settings, Ceilings], Iterable[Measurement]]

PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
LONGEST_TURN = 150  # Seconds. A first turn may tune fifty of torchao's Triton kernels.


@dataclass(frozen=True)
class Task:
    section: Section
    settings: Settings
    ceilings: Ceilings
    wanted: frozenset[RowKey]
    only_compiles: bool = False


class Crash(Exception):
    """The process died, hung or broke the GPU's context, in or after the turn of `culprit`."""

    def __init__(self, reason: str, culprit: RowKey | None) -> None:
        super().__init__(reason)
        self.culprit = culprit


class Worker:
    """Its process starts at the first task, and again after a crash."""

    def __init__(self, compile_threads: int) -> None:
        self.compile_threads = compile_threads
        self.process: Any = None

    def run(self, task: Task, deadline: float) -> Iterator[Measurement]:
        """Yields the wanted rows as they come. It raises Crash, or TimeoutError at `deadline`."""
        if time.monotonic() >= deadline:
            raise TimeoutError
        if self.process is None:
            self.connection, theirs = PROCESSES.Pipe()
            self.process = PROCESSES.Process(target=serve, args=(theirs, self.compile_threads))
            self.process.start()
            theirs.close()
        with suppress(OSError):  # A process that has died shows below.
            self.connection.send(task)
        turn = None
        while (message := self._receive(deadline, turn)) is not None:
            if isinstance(message, Measurement):
                yield message
            else:
                turn = message

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.join()

    def _receive(self, deadline: float, turn: RowKey | None) -> Measurement | RowKey | None:
        left = deadline - time.monotonic()
        try:
            if left > 0 and self.connection.poll(min(left, LONGEST_TURN)):
                if not isinstance(message := self.connection.recv(), str):
                    return message
                failure: Exception = Crash(message, turn)
            elif left > LONGEST_TURN:
                failure = Crash(f"it did not return in {LONGEST_TURN} s", turn)
            else:
                failure = TimeoutError()
        except (EOFError, ConnectionError):
            self.process.join(1)
            failure = Crash(f"its process ended with status {self.process.exitcode}", turn)
        self.stop()
        raise failure


# The rest runs in the worker. It sends a row's key before each of its turns, each result, and then
# None; or, as its last message, what went wrong. No race catches the two exceptions.


class Compiled(BaseException):
    pass


class BrokenContext(BaseException):
    pass


def compile_and_stop(backend: str) -> Callable[..., Any]:
    """Fills Inductor's cache. No kernel runs, so none is tuned on a GPU that others are using."""

    def stop(*_: object) -> NoReturn:
        raise Compiled

    def compiler(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        torch._dynamo.lookup_backend(backend)(graph, inputs)
        return stop

    return compiler


def perform(task: Task, connection: Connection) -> None:
    def send(message: object) -> None:
        try:  # After a kernel's fault, every later call fails, and would take the blame.
            synchronize(task.settings.device)
        except RuntimeError as error:
            raise BrokenContext(str(error)) from error
        connection.send(message)

    def admits(key: RowKey) -> bool:
        if key in task.wanted:
            send(key)
        return key in task.wanted

    compiler = compile_and_stop(task.settings.backend) if task.only_compiles else None
    settings = replace(task.settings, admits=admits, compiler=compiler)
    with suppress(Compiled):
        for row in task.section(settings, task.ceilings):
            if row.key in task.wanted:
                send(row)


def serve(connection: Connection, compile_threads: int) -> None:
    # Under "spawn", a library's locks outlive a killed worker, with a warning after the results.
    multiprocessing.set_start_method("fork", force=True)
    torch._inductor.config.compile_threads = compile_threads
    # Backward is then compiled with forward. The cache's key holds this, so every worker sets it.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.manual_seed(0)
    with suppress(EOFError, KeyboardInterrupt):  # The caller has gone.
        while True:
            task = connection.recv()
            try:
                perform(task, connection)
            except (Exception, BrokenContext) as error:
                connection.send(describe(error))
                raise
            release_memory()
            connection.send(None)


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
