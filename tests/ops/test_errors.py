"""Bad input raises an error that names the value and the fix."""

import math
from dataclasses import replace

import pytest
import torch

from torchfp8 import Float8Linear, Float8Tensor, Recipe, Scaling, quantize, scaled_mm

ops = torch.ops.torchfp8
TENSOR, ROW = "e4m3/0x0/none", "e4m3/1x0/none"
LONGEST_SIDE = 2**28


def product(x, size=(4, 4), bias=None, out_dtype=torch.float32, **changes):
    """scaled_mm of x with itself, but for `changes` to its first operand."""
    data, scale, *_ = ops.quantize(x, ROW)
    a = {"data": data, "scale": scale, "scaling": ROW} | changes
    return ops.scaled_mm(*a.values(), data, scale, ROW, size, bias, out_dtype)


def fp8(x, *shape):
    return x.new_zeros(shape, dtype=torch.uint8)


# A call, given a [4, 8] tensor, and what its error must say.
ON_TENSORS = [
    (lambda x: ops.amax(x.double()), r"x is float64\. Use float32, bfloat16 or float16"),
    (lambda x: ops.amax(x, (2, 2)), r"tile \(2, 2\)\. Use \(0, 0\), \(1, 0\)"),
    (lambda x: ops.scale(x.half()), r"amax is float16\. Use float32"),
    (lambda x: ops.scale(x, "e3m4"), r"unknown scaling 'e3m4'\. Write format/tile/rounding"),
    (lambda x: ops.cast(x.int(), x[0, 0]), r"x is int32\. Use float32"),
    (lambda x: ops.cast(x, x[0], ROW), r"multiplier has 8 elements\. It needs 4"),
    (lambda x: ops.cast(x, x[0, 0].to("meta")), r"multiplier is on meta .* one device"),
    (lambda x: ops.quantize(x.to(torch.float8_e5m2)), r"x is float8_e5m2\. Use float32"),
    (lambda x: ops.quantize(x, None), r"no scaling\. Pass rows, columns or both"),
    (lambda x: ops.quantize(x, ROW, None, x), r"rows_amax has 32 elements\. It needs 4"),
    (lambda x: ops.quantize(x, ROW, None, None, x), r"columns_amax is given without a scaling"),
    (lambda x: product(x, data=x), r"a is float32, but .* Pass what quantize returned"),
    (lambda x: product(x, scaling="e5m2/1x0/none"), r"float8_e4m3fn, but its scaling is e5m2"),
    (lambda x: product(x, data=fp8(x, 4, 8)), r"shape \[4, 8\]\. Pad both sides"),
    (lambda x: product(x, data=fp8(x, 16)), r"shape \[16\]\. Pass the matrix"),
    (lambda x: product(x, data=fp8(x, 16, 32)), r"\[16, 32\] and b is \[16, 16\].*must match"),
    (lambda x: product(x, scaling=TENSOR), r"scale has 16 elements\. It needs 1"),
    (lambda x: product(x, scale=fp8(x, 16)), r"scale of a is uint8\. Use float32"),
    (lambda x: product(x, (4, 40)), r"size is \[4, 40\].*Pass the product's unpadded size"),
    (lambda x: product(x, (-2, -2, 4)), r"size is \[-2, -2, 4\].*cannot be negative"),
    (lambda x: product(x, (2**62 + 1, 4, 4)), r"4611686018427387905, past the limit"),
    (lambda x: product(x, bias=x[0]), r"bias has 8 elements\. It needs 4"),
    (lambda x: product(x, out_dtype=torch.int8), r"out_dtype is int8\. Use float32"),
    (lambda x: ops.linear(x, x, None, "colwise"), r"unknown recipe 'colwise'\. Use tensorwise"),
    (lambda x: ops.linear(x, x, None, "high;high;e4m3"), r"unknown scaling 'e4m3'"),
    (lambda x: ops.linear(x, x.t()), r"\[4, 8\] and the weight \[8, 4\].*must be 4"),
    (lambda x: ops.linear(x, x[0]), r"weight has shape \[8\]\. It needs \[out_features, in_"),
    (lambda x: ops.linear(x[0, 0], x), r"scalar\. It needs the shape \[\.\.\., 8\]"),
    (lambda x: ops.linear(x, x, x), r"bias has shape \[4, 8\]\. It needs \[4\]"),
    (lambda x: ops.linear(x.half(), x), r"float16 and the layer is float32.*torch\.autocast"),
    (lambda x: ops.linear(x.double(), x.double()), r"input is float64\. Use float32"),
    (lambda x: ops.linear(x, x.to("meta")), r"weight is on meta\. Move them to one device"),
    (lambda x: ops.linear(x.to_sparse(), x), r"input is sparse.*Pass a dense"),
    (lambda x: ops.linear(x, x.to_sparse()), r"weight is sparse.*Pass a dense"),
    (lambda x: quantize(x.tolist()), r"x is a list\. Pass a tensor"),
    (lambda x: quantize(x.to_sparse()), r"x is sparse.*Pass a dense"),
    (lambda x: quantize(x, "rowwise"), r"scaling is 'rowwise'\. Pass a torchfp8\.Scaling"),
    (lambda x: quantize(x).dequantize(torch.int32), r"dtype is int32\. Use float32"),
    (lambda x: scaled_mm(quantize(x), x), r"b is a Tensor\. Pass torchfp8\.quantize\(b"),
    (lambda x: scaled_mm(quantize(x), quantize(x.t())), r"\(8, 4\).*\[\.\.\., K\] and \[N, K\]"),
    (
        lambda x: scaled_mm(quantize(x, Scaling(tile=(0, 1))), quantize(x)),
        r"a has the tile \(0, 1\).*Quantize it with \(1, 0\)",
    ),
    (lambda x: Float8Tensor(x, x, Scaling()), r"qdata is torch\.float32.*needs torch\.float8_e4m3"),
    (lambda x: Float8Tensor(quantize(x).qdata, x, Scaling()), r"\(4, 8\)\. With .*float32 \(\)"),
    (
        lambda x: Float8Tensor(quantize(x).qdata, x[0, 0].to("meta"), Scaling()),
        r"scale is on meta\. Move them to one device",
    ),
]

ROWWISE = Recipe.preset("rowwise")
ON_SETTINGS = [
    (lambda: Scaling(torch.int8), r"dtype is torch\.int8\. Use torch\.float8_e4m3fn"),
    (lambda: Scaling(tile=(1, 64)), r"tile is \(1, 64\)\. Use one of"),
    (lambda: Scaling(tile=32), r"tile is 32\. Use one of"),
    (lambda: Scaling(rounding="up"), r"rounding is 'up'\. Use one of.*pow2"),
    (lambda: Recipe.Gemm(Scaling(), None), r"b is None\. Pass a Scaling, or use None for"),
    (lambda: Recipe.Gemm(Scaling(tile=(32, 1)), Scaling()), r"\(32, 1\).*use \(1, 32\)"),
    (lambda: Recipe(Scaling(), None, None), r"output is Scaling.*Pass Recipe\.Gemm"),
    (lambda: replace(ROWWISE, history=Recipe.History()), r"tiles \(1, 0\).*use \(0, 0\)"),
    (lambda: replace(ROWWISE, history=16), r"history is 16\. Pass a Recipe\.History"),
    (lambda: Recipe.delayed(margin=65), r"margin is 65\. Keep it within ±64"),
    (lambda: Recipe.delayed(margin=math.nan), r"margin is nan\. Pass a number"),
    (lambda: Recipe.delayed(amax_history_len=0), r"amax_history_len is 0\. Use an integer from 1"),
    (lambda: Recipe.delayed(amax_history_len=2**20 + 1), r"is 1048577.*from 1 to 1048576"),
    (lambda: Recipe.delayed(amax_compute_algo="min"), r"is 'min'\. Use 'max', 'most_recent'"),
    (lambda: Recipe.delayed(fp8_format="E5M2"), r"is 'E5M2'\. Use 'HYBRID' or 'E4M3'"),
    (lambda: Float8Linear(8, 8, recipe="colwise"), r"unknown recipe 'colwise'.*'rowwise'"),
    (lambda: Float8Linear(8, 8, recipe=None), r"recipe is None\. Use a Recipe or one of"),
]
ERRORS = (TypeError, ValueError, RuntimeError)


@pytest.mark.parametrize(("call", "message"), ON_TENSORS, ids=range(len(ON_TENSORS)))
def test_bad_tensors(device, call, message):
    with pytest.raises(ERRORS, match=message):
        call(torch.ones(4, 8, device=device))


@pytest.mark.parametrize(("call", "message"), ON_SETTINGS, ids=range(len(ON_SETTINGS)))
def test_bad_settings(call, message):
    with pytest.raises(ERRORS, match=message):
        call()


@pytest.mark.parametrize("side", range(3))
def test_a_side_past_the_limit_is_refused_before_any_work(device, side):
    def linear(length, device):
        tokens, outputs, inputs = (length if index == side else 2**20 for index in range(3))
        one = torch.ones((), device=device)
        return ops.linear(one.expand(tokens, inputs), one.expand(outputs, inputs))

    assert linear(LONGEST_SIDE, "meta").dim() == 2
    with pytest.raises(ValueError, match=r"268435457, past the limit of 268435456\. Split"):
        linear(LONGEST_SIDE + 1, device)


def test_double_backward_names_the_way_out(device):
    x = torch.ones(4, 8, device=device, requires_grad=True)
    output = Float8Linear(8, 8, device=device)(x)
    with pytest.raises(NotImplementedError, match=r"double backward.*autocast\(enabled=False\)"):
        torch.autograd.grad(output.sum(), x, create_graph=True)
