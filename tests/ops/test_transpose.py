"""`_transpose` gives the bytes that `quantize` gives for the other orientation."""

import pytest
import torch

from torchfp8._native import ops

SCALINGS = ("e5m2/0x0/none", "e4m3/128x128/pow2", "e4m3/128x128/e8m0")


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("shape", [(1, 1), (530, 150), (0, 20), (20, 0)], ids=str)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_equals_the_other_orientation(device, scaling, shape, as_bytes):
    x = torch.randn(shape, device=device) * torch.rand(shape[1], device=device)
    rows, scale, *expected, _, _ = ops.quantize(x, scaling, scaling)
    results = ops._transpose(rows.view(torch.uint8) if as_bytes else rows, scale, scaling)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(result.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


@pytest.mark.parametrize("scaling", ["e4m3/1x0/pow2", "e4m3/1x128/pow2", "e4m3/1x32/pow2"])
def test_refuses_tiles_that_differ_between_orientations(device, scaling):
    data, scale, *_ = ops.quantize(torch.ones(16, 16, device=device), scaling)
    with pytest.raises(ValueError, match="Quantize the transposed"):
        ops._transpose(data, scale, scaling)


@pytest.mark.parametrize("shape", [(1, 1), (530, 150), (0, 20), (20, 0)], ids=str)
def test_mx_changes_only_what_is_tiny_beside_its_square(device, shape):
    scaling = "e4m3/1x32/e8m0"
    x = torch.randn(shape, device=device) * 4 ** torch.randn(shape[0], 1, device=device)
    data, scale, *_ = ops.quantize(x, scaling)
    given = ops._dequantize(data, scale, scaling, torch.float32)
    turned = ops._dequantize(*ops._transpose(data, scale, scaling), scaling, torch.float32).t()
    assert turned.shape == given.shape
    for band, result in zip(given.split(32), turned.split(32), strict=True):
        for square, actual in zip(band.split(32, 1), result.split(32, 1), strict=True):
            amax = max(square.abs().flatten().tolist(), default=0)
            assert ((actual - square).abs() <= amax * 2**-17).all()
            assert ((actual == square) | (square.abs() < amax * 2**-13)).all()
