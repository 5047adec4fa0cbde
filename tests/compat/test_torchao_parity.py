import copy
import math

import pytest
import reference
import torch
from seeded_inputs import DTYPES, FORMATS, text_of
from support import assert_identical, codes_of, gemm_tolerance, relative_error
from torch import nn

from torchfp8 import Scaling, convert_to_float8, quantize

float8 = pytest.importorskip("torchao.float8")
casts = pytest.importorskip("torchao.float8.float8_scaling_utils")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

both_formats = pytest.mark.parametrize("fp8", FORMATS, ids=text_of)
MX_MODES = {"e8m0": mx.ScaleCalculationMode.RCEIL, "e8m0_floor": mx.ScaleCalculationMode.FLOOR}
both_mx_roundings = pytest.mark.parametrize("rounding", MX_MODES)
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")


def torchao_cast(x, scaling):
    """On the CPU, where torchao's arithmetic is IEEE's. Returns the codes and the scale."""
    axis = {(0, 0): None, (1, 0): -1, (0, 1): 0}[scaling.tile]
    granularity = float8.ScalingGranularity["TENSORWISE" if axis is None else "AXISWISE"]
    result = casts.hp_tensor_to_float8_dynamic(
        x,
        scaling.dtype,
        None,
        scaling_granularity=granularity,
        axiswise_dim=axis,
        round_scales_to_power_of_2=scaling.rounding == "pow2",
    )
    return codes_of(result._data), result._scale.reciprocal()


def torchao_mx(x, scaling):
    scale, data = mx.to_mx(x, scaling.dtype, 32, MX_MODES[scaling.rounding])
    return codes_of(data), codes_of(scale)


def our_mx(x, scaling, device):
    q = quantize(x.to(device), scaling)
    return codes_of(q.qdata), codes_of(q.scale)


def spread(dtype, octaves):
    return (torch.randn(70, 160) * torch.rand(70, 1).sub(0.5).mul(octaves).exp2()).to(dtype)


@both_formats
@pytest.mark.parametrize("dtype", DTYPES, ids=text_of)
@pytest.mark.parametrize("rounding", ["none", "pow2"])
@pytest.mark.parametrize("tile", [(0, 0), (1, 0), (0, 1)], ids=str)
def test_the_same_bytes_and_scales(device, tile, rounding, dtype, fp8):
    x, scaling = spread(dtype, 24), Scaling(fp8, tile, rounding)
    x[5], x[:, 7] = 0, 0
    q = quantize(x.to(device), scaling)
    assert_identical((codes_of(q.qdata), q.scale.cpu()), torchao_cast(x, scaling))


def test_just_below_a_power_of_two_only_torchao_rounds_the_multiplier_up(device):
    x = torch.nextafter(torch.tensor([[448.0 / 1024]]), torch.tensor(1.0))
    scaling = Scaling(rounding="pow2")
    assert quantize(x.to(device), scaling).scale == 1 / 512
    assert torchao_cast(x, scaling)[1] == 1 / 1024


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("shape", [(48, 64), (2, 80, 144)], ids=str)
def test_outputs_and_gradients(device, recipe, shape):
    theirs = nn.Sequential(nn.Linear(shape[-1], 96))
    ours = convert_to_float8(copy.deepcopy(theirs).to(device), recipe)
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    float8.convert_to_float8_training(theirs, config=config)
    x, grad = torch.randn(shape), torch.randn(*shape[:-1], 96)

    def results(model, device):
        input = x.clone().to(device).requires_grad_()
        output = model(input)
        return output, *torch.autograd.grad(output, [input, *model.parameters()], grad.to(device))

    for actual, expected in zip(results(ours, device), results(theirs, "cpu"), strict=True):
        assert relative_error(actual.cpu(), expected) < gemm_tolerance(device)


@both_formats
@both_mx_roundings
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=text_of)
def test_mxfp8_equals_to_mx_zero_and_nan_blocks_included(device, dtype, rounding, fp8):
    x, scaling = spread(dtype, 160), Scaling(fp8, (1, 32), rounding)
    x[3, 32:64], x[4, :32], x[5, 70] = 0, -0.0, math.nan
    data, scale = torchao_mx(x, scaling)
    assert [scale[3, 1], scale[4, 0], scale[5, 2]] == [0, 0, 255]
    # Under floor, some versions leave zeros beside a NaN. The scale makes all 32 NaN either way.
    data[5, 64:96] = reference.NAN_CODE
    assert_identical(our_mx(x, scaling, device), (data, scale))


@both_formats
@both_mx_roundings
def test_mxfp8_equals_to_mx_for_every_ordinary_bf16_amax(device, rounding, fp8):
    amaxes = torch.arange(20 << 7, 255 << 7, dtype=torch.int16).view(torch.bfloat16)
    x, scaling = (
        amaxes[:, None] * torch.linspace(-1, 1, 32).bfloat16(),
        Scaling(fp8, (1, 32), rounding),
    )
    assert_identical(our_mx(x, scaling, device), torchao_mx(x, scaling))


# torchao's versions disagree on these blocks, so docs/numerics.md decides.
@pytest.mark.parametrize(
    ("rounding", "amax", "exponent", "code"),
    [
        ("e8m0", math.inf, 255, 0x7F),
        ("e8m0_floor", math.inf, 255, 0x7F),
        ("e8m0", 2.0**-127, 0, 0x38),
        ("e8m0_floor", 2.0**-127, 0, 0x38),
        ("e8m0", 448.0 * 2**20 * (1 + 2**-22), 148, 0x76),
        ("e8m0_floor", 500.0, 127, 0x7E),
    ],
)
def test_mxfp8_at_the_edges(device, rounding, amax, exponent, code):
    x = torch.full((1, 32), amax)
    data, scale = our_mx(x, Scaling(tile=(1, 32), rounding=rounding), device)
    assert (scale.item(), set(data[0].tolist())) == (exponent, {code})
