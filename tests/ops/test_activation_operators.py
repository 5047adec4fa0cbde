"""The activation's operators alone, and the GEMM that adds its product."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, largest_error

import torchfp8  # noqa: F401  It registers the operators.

ops = torch.ops.torchfp8
FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SCALINGS = ["e5m2/0x0/none", "e4m3/1x0/pow2", "e4m3/1x128/pow2", "e4m3/1x32/e8m0"]


def as_bytes(tensors):
    return [each.view(torch.uint8) for each in tensors]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", ["gated", "packed", "plain"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match_torch_in_double(device, name, layout, dtype):
    both = (4 * torch.randn(3, 5, 2 * 67, device=device)).to(dtype).requires_grad_()
    gate, up = both.chunk(2, -1)
    inputs = {"gated": (gate, up), "packed": (both, None), "plain": (gate, None)}[layout]
    actual = ops._activation(*inputs, name, layout == "packed", False, "none")[0]
    expected = FUNCTIONS[name](gate.double()) * (1 if layout == "plain" else up.double())
    grad = torch.randn_like(actual)
    outcomes = [
        [y, *torch.autograd.grad(y, both, grad.to(y.dtype), retain_graph=True)]
        for y in (actual, expected)
    ]
    assert largest_error(*outcomes) < TOLERANCE[dtype]


def test_silu_at_the_extremes(device):
    values = [0, 1e-30, 20, 87, 89, 200, 1e30, torch.inf, torch.nan]
    gate = torch.tensor(values + [-value for value in values], device=device)
    (actual,) = ops._activation_forward(gate, None, "silu", "values", False)
    torch.testing.assert_close(actual, F.silu(gate), rtol=1e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shape", [(0, 24), (37, 67), (130, 128)])
def test_each_cast_is_that_of_the_values(device, shape, packed, scaling):
    gate, up, grad = torch.randn(3, *shape[::-1], device=device).bfloat16().mT
    casts = f"rows={scaling} columns={scaling} block_amax column_sums"

    def outputs(forms):
        forward = ops._activation_forward(gate, up, "silu", forms, True)
        arguments = ("silu", packed, forms, "" if packed else forms, forms)
        return forward[:-4] + ops._activation_backward(grad, *forward[-4:], *arguments)

    expected = [
        ops.quantize(x, scaling, scaling, None, None, True, True) for x in outputs("values")
    ]
    assert_identical(as_bytes(outputs(casts)), as_bytes(sum(expected, ())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 5, 32, 1040])
def test_a_product_is_added_in_place(device, rows, dtype):
    a, b = torch.randn(rows, 144, device=device), torch.randn(48, 144, device=device)
    operands = [part for x in (a, b) for part in (*ops.quantize(x)[:2], "e4m3/0x0/none")]
    total = (10 * torch.randn(rows, 48, device=device)).to(dtype)
    expected = total + ops.scaled_mm(*operands, (rows, 48))
    ops._add_scaled_mm(total, *operands)
    torch.testing.assert_close(total.float(), expected, rtol=2**-7, atol=0.05)


def test_opcheck(device):
    gate, up, grad = torch.randn(3, 2, 5, 16, device=device)
    operands = [part for x in (gate, up[0]) for part in (*ops.quantize(x)[:2], "e4m3/0x0/none")]
    forms = f"values rows={SCALINGS[0]} columns={SCALINGS[1]} block_amax column_sums"
    saved = ops._activation_forward(gate, up, "silu", "", True)
    # torch's check of schemas cannot compare FP8 tensors.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    for operator, arguments in (
        (ops._activation_forward, (gate, up, "silu", forms, True)),
        (ops._activation_backward, (grad, *saved, "gelu", True, forms, "", "values")),
        (ops._add_scaled_mm, (torch.zeros(2, 5, 5, device=device), *operands)),
    ):
        results = torch.library.opcheck(operator.default, arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_errors_name_the_value(device):
    x = torch.randn(4, 15, device=device)
    with pytest.raises(ValueError, match="'relu'"):
        ops._activation_forward(x, x, "relu", "values", False)
    with pytest.raises(ValueError, match="'value'"):
        ops._activation_forward(x, x, "silu", "value", False)
    with pytest.raises(RuntimeError, match="15 features"):
        ops._activation(x, None, "silu", True, True, "none")
    saved = ops._activation_forward(x, x, "silu", "", True)
    with pytest.raises(RuntimeError, match="what forward saved"):
        ops._activation_backward(x.repeat(5, 1), *saved, "silu", False, "values", "", "")
