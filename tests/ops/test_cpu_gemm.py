"""The CPU's GEMM on bf16 instructions gives the fp32 one's result, but for the order of sums."""

import os
import subprocess
import sys

import pytest
import torch
from support import PRESETS, assert_identical, relative_error

import torchfp8
from torchfp8 import Scaling, quantize, scaled_mm
from torchfp8._native import _C

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs AVX-512 BF16"
)


def dense(x, weight, recipe):
    return torch.ops.torchfp8.linear(x, weight, None, recipe).square().sum()


def grouped(x, weight, recipe):
    offsets = torch.tensor([7, 290], dtype=torch.int32)
    return torchfp8.grouped_linear(x, weight.view(2, -1, 600), offsets, recipe).square().sum()


def loss(x, weight, recipe):
    return torchfp8.linear_cross_entropy(x, weight, torch.arange(300), recipe=recipe)


@pytest.mark.parametrize("recipe", [name for name in PRESETS if name != "delayed"])
@pytest.mark.parametrize("layer", [dense, grouped, loss])
def test_no_fp8_product_reaches_an_fp32_gemm(layer, recipe):
    x, weight = (torch.randn(rows, 600, requires_grad=True) for rows in (300, 400))
    with torch.profiler.profile() as profile:
        layer(x, weight, recipe).backward()
    names = {event.name for event in profile.events()}
    assert bool(names & {"aten::mm", "aten::addmm_"}) == (recipe == "rowwise_with_gw_hp")


@pytest.mark.parametrize("tile", [(0, 0), (1, 0), (1, 32), (1, 128), (128, 128)], ids=str)
@pytest.mark.parametrize("rounding", ["none", "e8m0"])
@pytest.mark.parametrize("sizes", [(1, 1), (1e36, 1e-10), (1e-10, 1e-10)], ids=str)
def test_the_two_gemms_agree_at_any_magnitude(monkeypatch, tile, rounding, sizes):
    scaling = Scaling(tile=tile, rounding=rounding)
    a, b = (quantize(torch.randn(70, 1100) * size, scaling) for size in sizes)
    assert _C.cpu_gemm_dtype() == "bf16"
    in_bf16 = scaled_mm(a, b)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert relative_error(in_bf16, scaled_mm(a, b)) < 1e-6


def test_a_row_depends_on_neither_the_threads_nor_the_other_rows():
    a, b = torch.randn(700, 600), quantize(torch.randn(450, 600))
    by_row, before = Scaling(tile=(1, 0)), torch.get_num_threads()
    expected = scaled_mm(quantize(a, by_row), b)
    assert_identical(scaled_mm(quantize(a[333:340], by_row), b), expected[333:340])
    torch.set_num_threads(before + 4)
    try:
        assert_identical(scaled_mm(quantize(a, by_row), b), expected)
    finally:
        torch.set_num_threads(before)


def test_where_onednn_is_forbidden_the_instructions_the_product_is_in_fp32():
    program = (
        "import torch, torchfp8; x = torchfp8.quantize(torch.ones(1, 3));"
        "print(torchfp8._C.cpu_gemm_dtype(), round(torchfp8.scaled_mm(x, x).item()))"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"fp32 3\n"
