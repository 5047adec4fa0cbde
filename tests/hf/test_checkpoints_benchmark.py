from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import checkpoints, settings, targets

pytest.importorskip("peft")


def test_the_benchmark_holds_load_and_training_to_a_share_of_bf16(monkeypatch):
    monkeypatch.setattr(checkpoints, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    smoke = settings.Settings(torch.device("cpu"), "smoke")
    rows = list(checkpoints.checkpoints(smoke, None))
    bf16, loaded, trained = (row.value for row in rows)
    assert bf16 > 2 * 8 * 3 * 128 * 128
    assert 0 <= loaded <= trained
    assert [x.at_most for x in targets.targets(rows, smoke)] == [0.6, 0.6]
