import pytest
import torch
import torch.nn.functional as F
from fusion_support import assert_identical, largest_error

import torchfp8  # noqa: F401  It registers the operators.

ops = torch.ops.torchfp8
# A few roundings of each dtype, relative to a tensor's norm.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def with_gradients(function, grad, *tensors):
    leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    given = [each for each in leaves if each is not None]
    return [output, *torch.autograd.grad(output, given, grad.to(output.dtype))]


def doubled(*tensors):
    return [None if each is None else each.double() for each in tensors]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(8,), (3, 5, 72), (130, 1032), (2, 8192)])
@pytest.mark.parametrize(
    "kind", ["rms", "rms weight", "layer", "layer weight", "layer weight bias"]
)
def test_norms_match_torch_in_double(device, dtype, shape, kind):
    def random(*size):
        return torch.randn(size, device=device).to(dtype)

    x, grad = 3 * random(*shape) + 1, random(*shape)
    weight, bias = (random(shape[-1]) if name in kind else None for name in ("weight", "bias"))

    def expected(x, weight, bias):
        if "rms" in kind:
            return F.rms_norm(x, shape[-1:], weight, 1e-5)
        return F.layer_norm(x, shape[-1:], weight, bias, 1e-5)

    def fused(x, weight, bias):
        return ops._norm(x, weight, bias, 1e-5, "layer" in kind, torch.float32, "none")[0]

    actual = with_gradients(fused, grad, x, weight, bias)
    assert {each.dtype for each in actual} == {dtype}
    reference = with_gradients(expected, grad, *doubled(x, weight, bias))
    assert largest_error(actual, reference) < TOLERANCE[dtype]


def test_strided_inputs_give_the_contiguous_results(device):
    x, other = torch.randn(2, 24, 80, device=device).transpose(1, 2)[:, 1::2]
    dense = x.contiguous(), other.contiguous()
    settings = (None, 1e-5, True, torch.float32, "none")
    assert_identical(ops._norm(x, other[0], *settings), ops._norm(dense[0], dense[1][0], *settings))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("report", ["tensor", "lines"])
@pytest.mark.parametrize("poison", [1.0, torch.inf, torch.nan])
def test_reports_are_the_amaxes_of_the_rounded_results(device, dtype, report, poison):
    x, up = torch.randn(2, 2, 131, 264, device=device).to(dtype)
    x[1, 7, 9] = poison
    y, _, of_y = ops._norm_forward(x, up[0, 0], None, 1e-5, False, dtype, report)
    for result, reported in ((y, of_y), ops._activation(x, up, "silu", False, True, report)):
        sizes = result.flatten(0, 1).abs().float()
        if report == "tensor":
            actual, expected = reported.max(), sizes.max()
        else:
            actual, expected = reported, torch.cat([sizes.amax(1), sizes.amax(0)])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_no_tokens(device):
    x, weight = torch.empty(0, 16, device=device), torch.ones(16, device=device)

    def both(x, weight):
        y = ops._norm(x, weight, None, 1e-5, False, torch.float32, "lines")[0]
        return ops._activation(y, x, "silu", False, True, "tensor")[0]

    output, grad_x, grad_weight = with_gradients(both, x, x, weight)
    assert output.shape == grad_x.shape == x.shape
    assert_identical(grad_weight, torch.zeros_like(weight))


@pytest.mark.parametrize("report", ["none", "tensor", "lines"])
def test_opcheck(device, report):
    x, other, grad = torch.randn(3, 2, 5, 16, device=device)
    weight, bias = torch.randn(2, 16, device=device)
    settings = (1e-5, True, torch.float32, report)
    statistics = ops._norm_forward(x, weight, bias, *settings)[1]
    calls = [(ops._norm_forward, (x, weight, bias, *settings))]
    if report == "none":
        leaves = [each.clone().requires_grad_() for each in (x, other, weight, bias)]
        calls += [
            (ops._norm_backward, (grad, x, weight, statistics, True, True, True)),
            (ops._norm, (leaves[0], *leaves[2:], *settings)),
            (ops._activation, (*leaves[:2], "gelu", False, True, report)),
        ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_errors_name_the_value(device):
    x = torch.randn(4, 16, device=device)
    with pytest.raises(RuntimeError, match="12 wide"):
        ops._norm(x[:, :12], None, None, 1e-5, False, torch.float32, "none")
    with pytest.raises((RuntimeError, ValueError), match="weight"):
        ops._norm(x, x[0, :8], None, 1e-5, False, torch.float32, "none")
    with pytest.raises(RuntimeError, match="one dtype and shape"):
        ops._activation(x, x[:2], "silu", False, True, "none")
    with pytest.raises(ValueError, match="'rows'"):
        ops._activation(x, x, "silu", False, True, "rows")
