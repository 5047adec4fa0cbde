"""What docs/performance.md says of one layer's error holds."""

import pytest

from benchmarks.recipe_error import RECIPES, errors, report

OUTPUT, GRAD_INPUT, GRAD_WEIGHT = range(3)
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")


def test_on_ordinary_tensors_only_the_format_matters(device):
    measured = errors("Gaussian", 128, device)
    assert max(measured.pop("bf16")) < 0.003
    assert all(0.03 < error[OUTPUT] < 0.045 for error in measured.values())
    assert measured["tensorwise"][GRAD_INPUT] > 1.3 * measured["rowwise"][GRAD_INPUT]


def test_smaller_tiles_contain_outliers(device):
    measured = errors("tokens x1e5", 256, device)
    assert measured["tensorwise"][OUTPUT] > 5 * measured["rowwise"][OUTPUT]
    ranked = ["rowwise_with_gw_hp", "mxfp8", "rowwise"]
    assert sorted(ranked[::-1], key=lambda name: measured[name][GRAD_WEIGHT]) == ranked


def test_a_margin_absorbs_growth(device):
    measured = errors("grows x4", 128, device)
    assert measured["delayed"][OUTPUT] > 3 * measured["delayed, margin=2"][OUTPUT]


def test_the_report_has_each_recipe_for_each_gemm(device):
    assert len(report(16, device).splitlines()) == 3 * (len(RECIPES) + 2) - 1
