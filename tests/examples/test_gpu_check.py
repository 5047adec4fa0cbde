"""gpu-check chooses the right stages, and never calls a skipped one passed."""

import time

import pytest

from scripts import gpu_check
from scripts.gpu_check import Runner, Stage


def planned(*options):
    phases = gpu_check.plan(gpu_check.parse_arguments([*options, "--device=cpu"]))
    return [[[stage.name for stage in chain] for chain in phase.chains] for phase in phases]


def test_every_stage_runs_by_default_and_the_gpus_own_tests_lead():
    _, tests, benchmark = planned()
    assert sorted(name for chain in tests + benchmark for name in chain) == sorted(gpu_check.STAGES)
    assert ["gpu-only", "core", "models"] in tests
    assert all((gpu_check.ROOT / path).exists() for path in gpu_check.GPU_ONLY)


def test_named_stages_bring_only_the_builds_that_they_need():
    assert planned("--stages", "core", "gpu-only") == [[["build"]], [["gpu-only", "core"]]]
    assert planned("--stages", "memcheck") == [[["build", "build Catch2 tests"]], [["memcheck"]]]
    assert planned("a.py", "--stages", "benchmark")[1:] == [[["pytest"]], [["benchmark"]]]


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
def test_a_stage_reports_its_skips(tmp_path, capsys, totals, result, skipped):
    (tmp_path / "output").write_text(f"SKIPPED [3] pool.py:9: needs 4 GPUs\n{totals}\n")
    stage = Stage("tests", [["cat", tmp_path / "output"]])
    Runner({}, tmp_path / "log").run(stage, time.monotonic() + 60)
    assert (stage.result, stage.count("skipped")) == (result, skipped)
    assert "needs 4 GPUs" in capsys.readouterr().out
