import math

import pytest
import torch

from torchfp8.__main__ import main
from torchfp8._diagnostics import self_check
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


def operators_run_by(checks):
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        for check in checks:
            list(check.actual())
    return {event.name() for event in profile.kineto_results.events()}


def ours(names):
    """Without the names of overloads, which the profiler does not give."""
    return {name.partition(".")[0] for name in names if name.startswith("torchfp8::")}


def test_the_checks_run_every_operator(device):
    direct = list(self_check.against_cpu(torch.device(device)))
    layers = [check for check in direct if check.name.startswith("linear")]
    # A layer would hide a kernel's own fault, so only composite operators may be reached by one.
    called = operators_run_by(check for check in direct if check not in layers)
    kernels = ours(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
    assert "torchfp8::quantize" in kernels
    assert kernels - called == set()

    mlp = [check for check in self_check.against_torch(torch.device(device)) if "mlp" in check.name]
    called |= operators_run_by([*layers, mlp[0]])
    # These have no kernel and no backward of their own.
    plain = "_share_after_backward _to_payload _cut_payload _from_payloads _write_stored"
    plain += " _rounded _cast_totals _scale_spread _came_from_fp8"
    unchecked = ours(torch._C._dispatch_get_all_op_names()) - called
    assert unchecked <= {f"torchfp8::{name}" for name in plain.split()}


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
        self_check.Check("faulty", actual, expected, tolerance),
        self_check.Check("sound", expected, expected, tolerance),
    ]
    monkeypatch.setattr(self_check, "against_torch", lambda device: [])
    monkeypatch.setattr(self_check, "against_cpu", lambda device: checks)
    assert main(["--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert f"FAILED  {finding}" in report
    assert "sound" in report
    assert "Failed checks: 1" in report


def test_an_absent_device_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--device", "cuda:99"])
    assert "cuda:99" in capsys.readouterr().err
