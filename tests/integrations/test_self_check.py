import math

import pytest
import torch

from torchfp8 import _selfcheck
from torchfp8.__main__ import main
from torchfp8._recipe import PRESETS


def test_the_report_describes_the_device_and_passes(device, capsys):
    assert main(["--device", device]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert ("Against the CPU" in report) == (device == "cuda")
    for name in PRESETS:
        assert f"\n{name} " in report
        assert f"linear {name} " in report


def test_the_comparison_covers_every_public_operator(device):
    checks = list(_selfcheck.against_cpu(torch.device(device)))
    operators = {"amax", "scale", "cast", "quantize", "scaled_mm", "linear"}
    assert operators <= {check.name.split()[0] for check in checks}
    results = {check.name: check.run() for check in checks}
    assert all(passed for passed, _ in results.values()), results


def broken():
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("actual", "tolerance", "finding"),
    [
        (lambda: [torch.ones(2), torch.ones(2) + 2**-23], 0, "1 of 2 results equal"),
        (lambda: [torch.ones(2), torch.ones(2) * 1.02], 1e-2, "error 2.0e-02"),
        (lambda: [torch.ones(2), torch.tensor([1, math.nan])], 1e-2, "error inf"),
        (broken, 0, "no kernel image"),
    ],
)
def test_a_mismatch_fails_and_later_checks_still_run(
    actual, tolerance, finding, monkeypatch, capsys
):
    def expected():
        return [torch.ones(2)] * 2

    checks = [
        _selfcheck.Check("faulty", actual, expected, tolerance),
        _selfcheck.Check("sound", expected, expected, tolerance),
    ]
    monkeypatch.setattr(_selfcheck, "against_torch", lambda device: checks)
    assert main(["--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert f"FAILED  {finding}" in report
    assert "sound" in report
    assert "Failed checks: 1" in report


def test_an_absent_device_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--device", "cuda:99"])
    assert "cuda:99" in capsys.readouterr().err
