"""The torchrun example and the count of collectives, as users start them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/train_distributed.py"


def run(*command, **variables):
    return subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables},
        capture_output=True,
        text=True,
        timeout=280,
    )


def torchrun(ranks, *command):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    result = run(*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *command)
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses(output):
    return dict(re.findall(r"step (\d+): loss (.*)", output))


def test_a_run_on_a_2x2_mesh_learns_and_resumes_exactly(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    command = [EXAMPLE, "--tp=2", "--recipe=delayed", "--fuse", "--steps=12", "--save-every=5"]
    command += [f"--device={device}", f"--checkpoints={tmp_path}"]
    whole = torchrun(4, *command)
    assert whole.count("gathered as FP8") == 7  # Both blocks share each row.
    assert float(losses(whole)["12"]) < 4.5  # A uniform guess costs 5.5.

    shutil.rmtree(tmp_path / "step-12")
    (tmp_path / "step-10/.metadata").unlink()  # As an interrupted save leaves it.
    resumed = torchrun(4, *command)
    assert f"Resumed from {tmp_path / 'step-5'}" in resumed
    assert losses(resumed) == losses(whole)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "start it with torchrun"), ({"WORLD_SIZE": "3"}, "--tp 2 must divide 3 ranks")],
)
def test_a_wrong_launch_names_the_fix(variables, message):
    result = run(EXAMPLE, "--tp=2", "--device=cpu", **variables)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_documented_collectives_are_the_measured_ones():
    def rows(text):
        lines = (line.replace("`", "") for line in text.splitlines() if re.search(r"\d: \d", line))
        return [[cell.strip() for cell in line.split("|")] for line in lines if line[0] == "|"]

    measured = rows(torchrun(2, "-m", "benchmarks.collectives"))
    assert len(measured) == 15
    assert measured == rows((ROOT / "docs/performance.md").read_text(encoding="utf-8"))
