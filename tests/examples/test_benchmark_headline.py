"""The headline run keeps what it measured through a crash, a hang or the end of its time."""

import json
import multiprocessing
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import headline, kernels, layers, worker
from benchmarks.__main__ import main
from benchmarks.measure import NOT_REACHED, Race
from benchmarks.record import Record
from benchmarks.rivals import compiled
from benchmarks.settings import Settings

SMOKE = Settings(torch.device("cpu"), "smoke")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    """A spawned worker imports torch for seconds, and would not see a patch."""
    monkeypatch.setattr(worker, "PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(worker, "release_memory", lambda: None)
    monkeypatch.setattr("benchmarks.measure.gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # So that it is put back.
    monkeypatch.delenv("TRITON_CACHE_DIR")


def idle(call=0):
    pass


def break_the_context(call):
    def synchronize(device):
        raise RuntimeError("an illegal memory access was encountered")

    worker.synchronize = synchronize


def die(call):
    os._exit(3)


def hang(call):
    time.sleep(600)


def section(table, step, settings, ceilings):
    builders = {"before": lambda: idle, "suspect": lambda: step, "after": lambda: idle}
    return Race(settings).run(table, "case", builders)


def run(monkeypatch, folder, *sections):
    monkeypatch.setattr(headline, "HEADLINE", sections)
    monkeypatch.setattr(headline, "FURTHER", ())
    complete = headline.run(Record(SMOKE, folder), seconds=600, processes=1)
    return complete, rows_in(folder)


def rows_in(folder):
    rows = json.loads((folder / "results.json").read_text())["measurements"]
    return {(row["table"], row["rival"]): row for row in rows}


@pytest.mark.parametrize(
    ("fault", "error"), [(die, "status 3"), (break_the_context, "illegal memory access")]
)
def test_a_crash_costs_only_the_rival_at_fault(monkeypatch, tmp_path, fault, error):
    sections = partial(section, "first", fault), partial(section, "second", idle)
    complete, rows = run(monkeypatch, tmp_path, *sections)
    assert complete
    assert error in rows.pop(("first", "suspect"))["error"]
    assert [row["value"] > 0 for row in rows.values()] == [True] * 5


@pytest.mark.parametrize(("longest", "failure"), [(0, worker.Crash), (600, TimeoutError)])
def test_a_worker_that_hangs_is_stopped(monkeypatch, longest, failure):
    monkeypatch.setattr(worker, "LONGEST_TURN", longest)
    wanted = frozenset([("table", "case", "suspect")])
    task = worker.Task(partial(section, "table", hang), SMOKE, headline.UNKNOWN, wanted)
    others = set(multiprocessing.active_children())  # The distributed tests keep their ranks.
    with pytest.raises(failure):
        list(worker.Worker(1).run(task, time.monotonic() + (0.1 if longest else 600)))
    assert set(multiprocessing.active_children()) <= others


def two_cases(settings, ceilings):
    yield from section("first", idle, settings, ceilings)
    yield from section("second", idle, settings, ceilings)


def test_each_row_is_on_disk_before_the_next_is_taken(monkeypatch, tmp_path):
    receive = worker.Worker.run

    def first_case_only(self, task, deadline):
        yield from (row for row, _ in zip(receive(self, task, deadline), range(3), strict=False))
        raise KeyboardInterrupt

    monkeypatch.setattr(worker.Worker, "run", first_case_only)
    with pytest.raises(KeyboardInterrupt):
        run(monkeypatch, tmp_path, two_cases)
    assert [row["skipped"] for row in rows_in(tmp_path).values()] == [None] * 3 + [NOT_REACHED] * 3
    assert (tmp_path / "results.md").read_text("utf-8").count(NOT_REACHED) == 3


def marks_its_calls(path, settings, ceilings):
    def backend(graph, inputs):
        with path.open("a") as calls:
            calls.write("compiled ")

        def step(*inputs):
            with path.open("a") as calls:
                calls.write("ran ")

        return step

    def build():
        torch._dynamo.lookup_backend = lambda name: backend
        function = compiled(lambda x: x + 1, settings.backend)
        return lambda call: function(torch.ones(1))

    return Race(settings).run("table", "case", {"eager": lambda: die, "it compiled": build})


@pytest.mark.skipif(torch.cuda.is_available(), reason="dynamo would use CUDA after a fork")
def test_compiling_ahead_runs_nothing(tmp_path):
    record = Record(SMOKE, tmp_path)
    job = headline.plan(partial(marks_its_calls, tmp_path / "calls"), record)
    headline.compile_ahead([job], record, 1, time.monotonic() + 600)
    assert (tmp_path / "calls").read_text() == "compiled "
    assert len(job.pending(record)) == 2


def test_with_no_time_every_row_says_so(tmp_path, capsys):
    assert main(["--headline=1e-9", "--size=smoke", "--device=cpu", f"--out={tmp_path}"]) == 1
    rows = rows_in(tmp_path)
    assert all(row["skipped"] for row in rows.values())
    assert rows[kernels.QUANTIZE, "torchfp8 mxfp8"]["skipped"] == NOT_REACHED
    assert rows[layers.BLOCK, "unconverted compiled"]["skipped"] == headline.NOT_COMPILED
    assert capsys.readouterr().out.splitlines()[-1].startswith("| Qwen3-30B-A3B")
