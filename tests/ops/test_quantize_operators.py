"""amax, scale, cast and quantize give the reference's bytes."""

import math
import random

import pytest
import reference
import torch
from seeded_inputs import (
    DTYPES,
    FORMATS,
    ROUNDINGS,
    SCALINGS,
    TILES,
    random_tensors,
    random_values,
    text_of,
)
from support import assert_identical, codes_of

from torchfp8 import Scaling

ops = torch.ops.torchfp8


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def with_neighbours(values):
    bits = values.float().view(torch.int32)[:, None] + torch.arange(-2, 3, dtype=torch.int32)
    return bits.clamp(min=0).flatten().view(torch.float32)


def assert_quantized(data, scale, matrix, scaling):
    matrix = reference.padded(matrix)
    assert data.dtype == scaling.dtype
    assert_identical(codes_of(data), reference.quantize(matrix, scaling)[0])
    assert_identical(scale.cpu(), reference.stored_scales(matrix, scaling))


@pytest.mark.parametrize("dtype", FORMATS, ids=text_of)
def test_the_reference_agrees_with_torch_within_the_formats_range(dtype):
    x = every_value(torch.float16).float()
    x = x[x.abs() <= reference.LARGEST[dtype]]
    assert_identical(reference.encode(x, dtype), codes_of(x.to(dtype)))
    assert_identical(reference.decode(codes_of(x.to(dtype)), dtype), x.to(dtype).double())


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_amax(device, tile):
    for x in random_tensors(random.Random(str(tile)), device):
        expected = reference.amax(reference.as_matrix(x), tile)
        assert_identical(ops.amax(x, tile).cpu(), expected if any(tile) else expected[0, 0])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", FORMATS, ids=text_of)
def test_scale_of_every_16_bit_amax_and_around_each_power_of_two(device, dtype, rounding):
    scaling = Scaling(dtype, rounding=rounding)
    powers = 2 ** torch.arange(-149, 128, dtype=torch.float64)
    edges = with_neighbours(torch.cat([powers, powers * 1.75, torch.tensor([1e-12])]))
    halves = (every_value(half).float().abs() for half in DTYPES[1:])
    amaxes = torch.cat([edges, *halves, torch.rand(20_000) * 1000])
    actual = ops.scale(amaxes.to(device), scaling.text)
    assert_identical([tensor.cpu() for tensor in actual], reference.factors(amaxes, scaling))


@pytest.mark.parametrize("dtype", FORMATS, ids=text_of)
def test_cast_of_every_16_bit_value_and_around_each_tie(device, dtype):
    scaling, values = Scaling(dtype), reference.code_values(dtype)
    ties = with_neighbours((values[1:] + values[:-1]) / 2)
    for x in (every_value(torch.bfloat16), every_value(torch.float16), torch.cat([ties, -ties])):
        for multiplier in (torch.ones(1, 1), torch.full((1, 1), 0.3)):
            actual = ops.cast(x.to(device), multiplier.to(device), scaling.text)
            assert_identical(codes_of(actual), reference.cast(x[None], multiplier, scaling)[0])


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_amax_then_scale_then_cast(device, tile):
    rng = random.Random(f"cast {tile}")
    for x in random_tensors(rng, device):
        scaling = Scaling(rng.choice(FORMATS), tile, rng.choice(ROUNDINGS))
        _, multiplier = ops.scale(ops.amax(x, tile), scaling.text)
        expected, _ = reference.quantize(reference.as_matrix(x), scaling)
        assert_identical(codes_of(ops.cast(x, multiplier, scaling.text)), expected.view(x.shape))


@pytest.mark.parametrize("scaling", SCALINGS, ids=text_of)
def test_quantize_writes_either_orientation_or_both(device, scaling):
    rng = random.Random(scaling.text)
    for x in random_tensors(rng, device):
        other = rng.choice([None, scaling, rng.choice(SCALINGS)])
        rows, columns = rng.sample([scaling, other], 2)
        result = ops.quantize(x, rows and rows.text, columns and columns.text)
        matrix = reference.as_matrix(x)
        for parts, source, wanted in ((result[:2], matrix, rows), (result[2:4], matrix.T, columns)):
            if wanted is None:
                assert parts == (None, None)
            else:
                assert_quantized(*parts, source, wanted)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (0, 0), (2, 0, 40)], ids=str)
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_scalars_and_empty_tensors(device, tile, shape):
    x, scaling = torch.full(shape, -3.0, device=device), Scaling(tile=tile, rounding="e8m0")
    matrix = reference.as_matrix(x)
    assert_identical(ops.amax(x, tile).cpu().flatten(), reference.amax(matrix, tile).flatten())
    result = ops.quantize(x, scaling.text, scaling.text)
    assert_quantized(*result[:2], matrix, scaling)
    assert_quantized(*result[2:4], matrix.T, scaling)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_supplied_amax_replaces_the_measured_one_and_the_rest_saturates(device, tile):
    x, scaling = torch.randn(144, 160), Scaling(tile=tile)
    x[3, 5] = math.inf
    sources = (x, x.T)
    amaxes = [torch.rand_like(reference.amax(source, tile)) + 1 for source in sources]
    result = ops.quantize(x.to(device), scaling.text, scaling.text, *(a.to(device) for a in amaxes))
    for data, source, amax in zip(result[0:4:2], sources, amaxes, strict=True):
        assert_identical(codes_of(data), reference.quantize(source, scaling, amax)[0])
        assert (codes_of(data) == 0x7E).any()
        assert (codes_of(data) == reference.NAN_CODE).sum() == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=text_of)
@pytest.mark.parametrize("count", [0, 3, 5000])
def test_a_whole_tensors_amax_may_come_as_any_number_of_candidates(device, count, dtype):
    x, candidates = torch.randn(16, 16), torch.rand(count).to(dtype)
    data, *_ = ops.quantize(x.to(device), Scaling().text, None, candidates.to(device))
    expected, _ = reference.quantize(x, Scaling(), reference.amax(candidates[None], (0, 0)))
    assert_identical(codes_of(data), expected)


def test_quantize_also_reports_block_amaxes_and_column_sums(device):
    for x in random_tensors(random.Random(0), device):
        matrix = reference.as_matrix(x).double()
        *_, block_amax, sums = ops.quantize(x, block_amax=True, column_sums=True)
        assert_identical(block_amax.max().cpu(), matrix.abs().max().float())
        bound = matrix.abs().sum(0)
        error = (sums.cpu().double().sum(0) - matrix.sum(0)).abs()
        assert (error <= 1e-5 * bound)[bound < torch.finfo().max].all()


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_threads_give_the_same_bytes(device, tile):
    x, scaling = random_values(random.Random(1), (520, 650), torch.bfloat16), Scaling(tile=tile)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        result = ops.quantize(x.to(device), scaling.text, scaling.text)
    finally:
        torch.set_num_threads(threads)
    assert_quantized(*result[:2], x, scaling)
    assert_quantized(*result[2:4], x.T, scaling)
