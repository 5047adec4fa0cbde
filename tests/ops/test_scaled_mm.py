import itertools
import math
import random

import pytest
import reference
import torch
from seeded_inputs import DTYPES, FORMATS, ROUNDINGS, SCALINGS, SIDES, TILES, text_of
from support import assert_identical, gemm_tolerance, relative_error

from torchfp8 import Recipe, Scaling, quantize, scaled_mm
from torchfp8._native import _C

ops = torch.ops.torchfp8
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")


@pytest.fixture(autouse=True, params=["best", "fp32"])
def _each_cpu_gemm(request, monkeypatch, device):
    if request.param == "fp32":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert _C.cpu_gemm_dtype() == "fp32"


def operand(x, scaling):
    return (*ops.quantize(x, scaling.text)[:2], scaling.text)


@pytest.mark.parametrize(("a_tile", "b_tile"), list(itertools.product(TILES, TILES)), ids=str)
def test_every_pair_of_tiles(device, a_tile, b_tile):
    rng = random.Random(f"{a_tile} {b_tile}")
    for a_format, b_format in itertools.product(FORMATS, FORMATS):
        gemm = Recipe.Gemm(
            Scaling(a_format, a_tile, rng.choice(ROUNDINGS)),
            Scaling(b_format, b_tile, rng.choice(ROUNDINGS)),
        )
        m, n, k = rng.choices(SIDES[2:], k=3)
        a, b = (torch.randn(rows, k) * torch.rand(rows, 1) for rows in (m, n))
        dtype, bias = rng.choice(DTYPES), rng.choice([None, torch.randn(n)])
        expected = reference.product(a, b, gemm) + (0 if bias is None else bias.to(dtype))
        actual = ops.scaled_mm(
            *operand(a.to(device), gemm.a),
            *operand(b.to(device), gemm.b),
            (m, n),
            None if bias is None else bias.to(device),
            dtype,
            fast_accum=rng.choice([False, True]),
        )
        assert actual.dtype == dtype
        assert actual.is_contiguous()
        bound = gemm_tolerance(device) + torch.finfo(dtype).eps / 2
        assert relative_error(actual.cpu(), expected) < bound


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("preset", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_each_presets_output_gemm_with_a_bias_in_every_dtype(device, preset, dtype):
    gemm = Recipe.preset(preset).output
    a, b, bias = torch.randn(50, 176), torch.randn(140, 176), torch.randn(140).to(dtype)
    operands = *operand(a.to(device), gemm.a), *operand(b.to(device), gemm.b)
    actual = ops.scaled_mm(*operands, (50, 140), bias.to(device), dtype, gemm.fast_accum)
    bound = gemm_tolerance(device) + torch.finfo(dtype).eps / 2
    assert relative_error(actual.cpu(), reference.product(a, b, gemm) + bias) < bound


def test_a_shape_on_which_an_h100_is_reported_to_refuse_row_scales(device):
    rows = Scaling(tile=(1, 0))
    a, b = (quantize(torch.randn(lines, 9216, device=device), rows) for lines in (127, 3072))
    expected = a.dequantize() @ b.dequantize().t()
    assert relative_error(scaled_mm(a, b, out_dtype=torch.bfloat16), expected) < 1e-2


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 7), (3, 0, 7), (3, 5, 0), (0, 0, 0)])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_an_empty_product_is_zero_or_the_bias(device, tile, m, n, k):
    scaling, bias = Scaling(tile=tile, rounding="e8m0"), torch.randn(n, device=device)
    a, b = (quantize(torch.ones(rows, k, device=device), scaling) for rows in (m, n))
    assert_identical(scaled_mm(a, b), torch.zeros(m, n, device=device))
    assert_identical(scaled_mm(a, b, bias=bias), bias.expand(m, n))


def test_operands_may_be_bytes_with_any_strides(device):
    x = torch.randn(32, 48, device=device)
    data, scale, text = operand(x, Scaling(tile=(1, 0)))
    turned = data.view(torch.uint8).t().contiguous().t()
    shifted = torch.cat([scale[:1], scale])[1:]
    assert_identical(
        ops.scaled_mm(turned, shifted, text, data, scale, text, (4, 8, 32)),
        ops.scaled_mm(data, scale, text, data, scale, text, (32, 32)).view(4, 8, 32),
    )


def test_sums_are_kept_in_fp32_until_the_bias_is_added(device):
    # 257 is no bf16 number, so rounding before the bias would give 0.
    ones = quantize(torch.ones(1, 257, device=device), Scaling(rounding="pow2"))
    bias = torch.tensor([-256.0], device=device)
    assert scaled_mm(ones, ones, bias=bias, out_dtype=torch.bfloat16).item() == 1


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_inf_and_nan_never_become_finite(device, bad):
    a, b = torch.randn(2, 20, 40, device=device)
    a[3, 35] = bad
    for scaling in SCALINGS:
        for partner in (b, torch.zeros_like(b)):
            result = scaled_mm(quantize(a, scaling), quantize(partner, scaling))
            assert not result[3].isfinite().any(), scaling
            if scaling.tile[0] == 1:
                assert result[4:].isfinite().all(), scaling


@pytest.mark.parametrize(
    "scaling", [Scaling(), Scaling(tile=(1, 32), rounding="e8m0")], ids=text_of
)
def test_the_function_takes_leading_dimensions_and_has_gradients(device, scaling):
    a, b, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 40), (7, 40), 7]
    )
    qa, qb = quantize(a, scaling), quantize(b, scaling)
    actual = scaled_mm(qa, qb, bias=bias)
    expected = qa.dequantize() @ qb.dequantize().t() + bias
    assert relative_error(actual, expected) < gemm_tolerance(device)
    grad = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (a, b, bias), grad),
        torch.autograd.grad(expected, (a, b, bias), grad),
    )


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("sides", [(1030, 21, 300), (19, 2051, 129), (1025, 1025, 140)], ids=str)
def test_products_of_several_panels(device, sides, tile):
    m, n, k = sides
    gemm = Recipe.Gemm(Scaling(tile=tile, rounding="e8m0"), Scaling(tile=tile))
    a, b = (torch.randn(rows, k) * 4 ** torch.randn(rows, 1) for rows in (m, n))
    bias, operands = torch.randn(n), (operand(a.to(device), gemm.a), operand(b.to(device), gemm.b))
    exact = quantize(a, gemm.a).dequantize().double() @ quantize(b, gemm.b).dequantize().double().T
    for dtype in (torch.float32, torch.bfloat16):
        actual = ops.scaled_mm(*operands[0], *operands[1], (m, n), bias.to(device), dtype)
        bound = gemm_tolerance(device) + torch.finfo(dtype).eps / 2
        assert relative_error(actual.cpu(), exact + bias.to(dtype)) < bound
