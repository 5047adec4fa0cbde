"""The GPU commands use only a bundle that fits, and never call a skipped stage passed."""

import argparse
import importlib
import json
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"gpu_{name}")


@pytest.fixture
def runner(script, tmp_path):
    return script("stages").Runner({}, tmp_path / "log", time.monotonic() + 600)


@pytest.fixture
def setup(script, tmp_path, monkeypatch):
    """With a small checkout, and a bundle that was built from it."""
    setup = script("setup")
    for name in ("csrc/a.cu", "tests/cpp/b.cpp", ".whl/manifest.json"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("one")
    for name, path in {"ROOT": "", "BUNDLE": ".whl", "TESTS_BINARY": "build/gpu_tests"}.items():
        monkeypatch.setattr(setup, name, tmp_path / path)
    manifest = {binary: setup.fingerprint(binary, "9.0") for binary in setup.SOURCES}
    (setup.BUNDLE / setup.MANIFEST).write_text(json.dumps(manifest))
    return setup


def test_a_binary_is_stale_if_anything_that_made_it_differs(setup, tmp_path, monkeypatch):
    assert setup.why_stale("library", "9.0") is None
    assert "architecture is 9.0, and here that is 8.9" in setup.why_stale("library", "8.9")
    (tmp_path / "tests/cpp/b.cpp").write_text("two")
    assert setup.why_stale("library", "9.0") is None
    assert "source digest" in setup.why_stale("gpu_tests", "9.0")
    (tmp_path / "csrc/a.cu").write_text("two")
    assert "source digest" in setup.why_stale("library", "9.0")
    monkeypatch.setattr("torch.__version__", "3.0")
    assert "here that is 3.0" in setup.why_stale("library", "9.0")
    (setup.BUNDLE / setup.MANIFEST).unlink()
    assert "holds none" in setup.why_stale("library", "9.0")


@pytest.mark.parametrize(
    ("status", "architecture", "reason"),
    [(0, "9.0", None), (127, "9.0", "it does not load"), (0, "8.9", "its architecture")],
)
def test_a_binary_that_does_not_fit_is_built_and_not_in_silence(
    setup, runner, monkeypatch, status, architecture, reason
):
    (setup.BUNDLE / "gpu_tests").write_text(f"#!/bin/sh\nexit {status}\n")
    monkeypatch.setattr(setup, "build_commands", lambda *_: [["echo", "compiling"]])
    assert setup.Machine(runner, architecture, 1).provide_tests()
    log = runner.log.read_text()
    assert ("compiling" in log) == (f"is not used: {reason}" in log) == (reason is not None)


@pytest.mark.parametrize("status", [0, 1])
def test_the_figures_follow_the_self_check_whatever_it_found(script, runner, monkeypatch, status):
    commands = []

    def execute(stage, command, seconds):
        commands.append(command)
        return status if "torchfp8" in command else 0

    monkeypatch.setattr(runner, "_execute", execute)
    arguments = argparse.Namespace(device="cuda", jobs=16, out="folder")
    assert script("check").check_and_measure(runner, arguments) == (status == 0)
    assert [command[2] for command in commands] == ["torchfp8", "benchmarks"]
    assert {"--size=full", "--out=folder"} < set(commands[1])


def test_the_tests_run_in_their_order_and_leave_no_suite_out(script, tmp_path):
    tests = script("tests")

    def planned(*options):
        stages = tests.plan(tests.parse_arguments([*options, f"--out={tmp_path}"]))
        return [stage.name for stage in stages]

    assert set(planned()) == {"catch2", "memcheck", "racecheck", "synccheck", *tests.SUITES}
    assert planned("--stages", "models", "gemms", "catch2") == ["catch2", "gemms", "models"]
    assert planned("a.py") == ["pytest"]
    words = {word for suite in tests.SUITES.values() for word in suite}
    paths = {word.removeprefix("--ignore=") for word in words}
    assert paths <= words  # What one suite ignores, another runs.
    assert all((ROOT / path).exists() for path in paths)


@pytest.mark.parametrize(
    ("totals", "result", "skipped"),
    [
        ("15 passed, 300 skipped in 61.20s (0:01:01)", "SKIPPED", 300),
        ("300 passed, 15 skipped, 2 warnings in 3.00s", "ok", 15),
        ("300 passed in 3.00s", "ok", 0),
        ("test cases:  9 |  2 passed | 7 skipped\nassertions: 80 | 80 passed", "SKIPPED", 7),
        ("All tests passed (80 assertions in 9 test cases)", "ok", 0),
    ],
)
def test_a_stage_reports_its_skips(script, runner, tmp_path, capsys, totals, result, skipped):
    (tmp_path / "output").write_text(f"SKIPPED [3] pool.py:9: needs 4 GPUs\n{totals}\n")
    stage = script("stages").Stage("tests", [["cat", tmp_path / "output"]])
    assert runner.run(stage) == (result == "ok")
    assert (stage.result, stage.count("skipped")) == (result, skipped)
    assert "needs 4 GPUs" in capsys.readouterr().out


def test_a_live_stage_is_logged_while_it_runs(script, runner):
    wait = f"echo early | tr a-z A-Z; until grep -q EARLY {runner.log}; do sleep 0.05; done"
    assert runner.run(script("stages").Stage("live", [["sh", "-c", wait]], live=True), seconds=60)


def test_a_stage_past_the_deadline_says_so(script, runner, capsys):
    runner.deadline = 0
    assert not runner.run(script("stages").Stage("late", [["true"]]))
    runner.print_table()
    assert "not reached" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes=0"], "not a positive number"),
        (["--jobs=0"], "1 or more"),
        ([f"--out={__file__}"], "cannot write"),
        ([], "name a command"),
    ],
)
def test_bad_options_are_refused(script, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        script("run").main([f"--out={tmp_path}", *options])
    assert message in capsys.readouterr().err
