"""The whole run's benchmark counts the bytes that a run holds."""

import pytest
import torch

pytest.importorskip("torchao")
pytest.importorskip("peft")

from benchmarks import targets, whole_run
from benchmarks.settings import Settings


def test_peaks_differ_by_the_bytes_that_each_setup_spares(monkeypatch):
    monkeypatch.setattr(whole_run, "peak_bytes", lambda step, device: 0)  # What stays is left.
    monkeypatch.setattr(whole_run, "FACTORS", {"smoke": 32})  # torchao needs blocks of 256.
    cases = {name: x for name, x in whole_run.CASES.items() if name.endswith("checkpointed")}
    monkeypatch.setattr(whole_run, "CASES", cases)
    settings = Settings(torch.device("cpu"), "smoke", ("tensorwise",))
    rows = list(whole_run.memory(settings, None))
    assert [row.error for row in rows if row.error] == []
    held = {(row.case.partition(",")[0], row.rival): row.value for row in rows}

    # Llama-3-8B has 218M weights in a layer, and 525M each in its embedding and its head.
    layer, weights = 218.1e6, 218.1e6 + 2 * 525.3e6
    assert held["Full", "unconverted, AdamW"] == pytest.approx(6 * weights, rel=0.01)
    assert held["Full", "torchfp8, AdamWFp8"] == pytest.approx(4.03 * weights, rel=0.01)
    spared = held["LoRA", "torchfp8, AdamW"] - held["LoRA", "torchfp8, stored, AdamW"]
    assert spared == pytest.approx(layer, rel=0.01)
    assert [x.ratio for x in targets.targets(rows, settings)] == [pytest.approx(4.03 / 6, rel=0.01)]


def test_the_faster_product_is_bf16s_own_and_ends_with_its_block(monkeypatch):
    monkeypatch.setattr(whole_run, "has_bf16_instructions", lambda: False)
    a, b = torch.randn(48, 24).bfloat16().T, torch.randn(48, 16).bfloat16()
    with whole_run.fast_bf16_products():
        product = a @ b
    monkeypatch.setattr(whole_run, "np", None)
    torch.testing.assert_close(product, a @ b)
