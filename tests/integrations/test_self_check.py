import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchfp8.__main__ import main
from torchfp8._diagnostics import self_check as _selfcheck
from torchfp8._recipe import PRESETS


def test_the_report_describes_the_device_and_passes(device, capsys):
    assert main(["--device", device]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    assert ("Against the CPU (itself" in report) == (device == "cpu")
    assert "\nactivation " in report
    for name in PRESETS:
        assert f"\n{name} " in report
        assert f"linear {name} " in report


def test_the_comparison_runs_every_operator_that_has_a_kernel(device):
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.name())
            return func(*args, **(kwargs or {}))

    for check in _selfcheck.against_cpu(torch.device(device)):
        if not check.name.startswith("linear"):  # A layer would hide an operator's own fault.
            with Recorder():
                list(check.actual())
    with_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    ours = {name for name in with_kernels if name.startswith("torchfp8::")}
    assert "torchfp8::quantize" in ours
    assert ours <= called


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
    monkeypatch.setattr(_selfcheck, "against_torch", lambda device: [])
    monkeypatch.setattr(_selfcheck, "against_cpu", lambda device: checks)
    assert main(["--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert f"FAILED  {finding}" in report
    assert "sound" in report
    assert "Failed checks: 1" in report


def test_an_absent_device_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--device", "cuda:99"])
    assert "cuda:99" in capsys.readouterr().err
