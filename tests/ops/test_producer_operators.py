import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, largest_error

from torchfp8._nn.block import Norm, block

ops = torch.ops.torchfp8
# A few roundings of each dtype, relative to a tensor's norm.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


SCALINGS = [
    "e4m3/0x0/none",
    "e5m2/1x0/pow2",
    "e4m3/1x128/pow2",
    "e4m3/128x128/pow2",
    "e4m3/1x32/e8m0",
]


def assert_same_bytes(actual, expected):
    assert_identical(*([x.view(torch.uint8) for x in each] for each in (actual, expected)))


def with_gradients(function, grad, *tensors):
    leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
    output = function(*leaves)
    given = [each for each in leaves if each is not None]
    return [output, *torch.autograd.grad(output, given, grad.to(output.dtype))]


def norm(x, weight=None, bias=None, centered=False, residual=None):
    return block(x, Norm(weight, bias, 1e-5, centered, torch.float32), residual=residual)[0]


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
        return norm(x, weight, bias, "layer" in kind)

    actual = with_gradients(fused, grad, x, weight, bias)
    assert {each.dtype for each in actual} == {dtype}
    reference = with_gradients(expected, grad, *doubled(x, weight, bias))
    assert largest_error(actual, reference) < TOLERANCE[dtype]


def test_strided_inputs_give_the_contiguous_results(device):
    x, other = torch.randn(2, 24, 80, device=device).transpose(1, 2)[:, 1::2]
    dense = x.contiguous(), other.contiguous()
    assert_identical(
        norm(x, other[0], None, True, other), norm(dense[0], dense[1][0], None, True, dense[1])
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("adds_input", [False, True])
def test_a_norm_adds_a_residual_and_its_gradient(device, dtype, adds_input):
    x, other, grad = torch.randn(3, 130, 72, device=device).to(dtype)

    def expected(x, other):
        return F.rms_norm(x, (72,), None, 1e-5) + (x if adds_input else other) + 0 * other

    def fused(x, other):
        return norm(x, residual=x if adds_input else other) + 0 * other

    reference = with_gradients(expected, grad, *doubled(x, other))[: 3 - adds_input]
    assert (
        largest_error(with_gradients(fused, grad, x, other)[: 3 - adds_input], reference)
        < TOLERANCE[dtype]
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_norms_cast_is_that_of_its_output(device, dtype, scaling):
    x = (torch.randn(131, 264, device=device) + 1).to(dtype)
    parameters = x[0].float(), x[1]
    report = {"0x0": "tensor", "1x0": "lines"}.get(scaling.split("/")[1], "none")
    y, statistics, amaxes = ops._norm_forward(x, *parameters, 1e-5, True, dtype, report)
    expected = ops.quantize(y, scaling, scaling)
    for side in (0, 1):
        amax = amaxes.split([131, 264])[side] if report == "lines" else amaxes
        cast = ops._norm_quantize(x, statistics, *parameters, dtype, scaling, bool(side), amax)
        assert_same_bytes(cast, expected[2 * side :][:2])


@pytest.mark.parametrize("remembered", [0.0, 0.5, 100.0])
@pytest.mark.parametrize("side", [0, 1])
def test_a_norms_cast_scales_by_the_history_once_there_is_one(device, remembered, side):
    x, scaling = torch.randn(131, 264, device=device), "e4m3/0x0/none"
    y, statistics, amax = ops._norm_forward(x, None, None, 1e-5, False, x.dtype, "tensor")
    step = torch.tensor([remembered, 7, 7, 7], device=device)
    chosen = step[:1] if remembered else amax
    cast = ops._norm_quantize(x, statistics, None, None, x.dtype, scaling, bool(side), amax, step)
    assert_same_bytes(cast, ops.quantize(y, scaling, scaling, chosen, chosen)[2 * side :][:2])


@pytest.mark.parametrize("heights", [(256, 128, 128), (128, 48), (48, 16, 20)])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_stacks_cast_is_that_of_its_concatenation(device, heights, scaling):
    whole = torch.randn(sum(heights), 150, device=device) * torch.rand(
        sum(heights), 1, device=device
    )
    stack = [x.clone() for x in whole.split(heights)]
    stack[1] = stack[1].t().contiguous().t()
    for sides in ((scaling, scaling), (scaling, None), (None, scaling)):
        actual, expected = ops._stack_quantize(stack, *sides), ops.quantize(whole, *sides)
        assert_same_bytes(*([x for x in each if x is not None] for each in (actual, expected)))


def rotated(x, cos, sin, weight):
    """transformers' formula, on [sequences, length, heads, head_dim]."""
    x = x if weight is None else F.rms_norm(x, weight.shape, weight, 1e-5)
    part, rest = x.tensor_split([cos.shape[-1]], dim=-1)
    first, second = part.chunk(2, dim=-1)
    part = part * cos[:, :, None] + torch.cat([-second, first], dim=-1) * sin[:, :, None]
    return torch.cat([part, rest], dim=-1)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(("width", "rotary", "tables", "sources"), [(16, 16, 1, 1), (96, 48, 2, 3)])
def test_rope_matches_torch_in_double(device, dtype, has_norms, width, rotary, tables, sources):
    x = torch.randn(2, 7, 9 * width, device=device).to(dtype)
    grad = torch.randn(2, 9, 7, width, device=device).to(dtype).transpose(1, 2)
    cos, sin = torch.randn(2, tables, 7, rotary, device=device)
    weights = torch.randn(2, width, device=device).to(dtype) if has_norms else (None, None)

    def expected(x, *weights):
        *qk, v = x.unflatten(-1, (9, width)).split([5, 2, 2], dim=2)
        return torch.cat(
            [*(rotated(y, cos, sin, w) for y, w in zip(qk, weights, strict=True)), v], dim=2
        )

    def fused(x, *weights):
        parts = [x] if sources == 1 else x.split([5 * width, 2 * width, 2 * width], dim=-1)
        return torch.cat(ops._rope(parts, width, 5, 2, cos, sin, weights[: 2 * has_norms], 1e-5), 2)

    reference = with_gradients(expected, grad, *doubled(x, *weights))
    assert largest_error(with_gradients(fused, grad, x, *weights), reference) < TOLERANCE[dtype]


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
        y = norm(x, weight)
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
        heads = x.unsqueeze(2)
        leaves = [each.clone().requires_grad_() for each in (x, other, weight, bias)]
        calls += [
            (ops._norm_backward, (grad, x, weight, statistics, True, True, True)),
            (ops._norm_quantize, (x, statistics, weight, bias, x.dtype, SCALINGS[2], True, None)),
            (ops._rope_forward, ([heads] * 3, other, grad, [weight, bias], 1e-5)),
            (ops._rope_backward, ([heads] * 3, other, grad, [weight, bias], 1e-5, [heads] * 2)),
            (ops._rope, (leaves[:1] * 3, 16, 1, 1, other, grad, leaves[2:], 1e-5)),
            (ops._activation, (*leaves[:2], "gelu", False, True, report)),
        ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_errors_name_the_value(device):
    x = torch.randn(4, 16, device=device)
    with pytest.raises(RuntimeError, match="12 wide"):
        norm(x[:, :12])
    with pytest.raises((RuntimeError, ValueError), match="weight"):
        norm(x, x[0, :8])
    with pytest.raises(ValueError, match=r"the residual is \[2, 16\]"):
        norm(x, residual=x[:2])
    with pytest.raises(RuntimeError, match="8 rotate"):
        ops._rope([x[None]] * 3, 16, 1, 1, x[None, :, :8], x[None, :, :8], [], 0)
    with pytest.raises(RuntimeError, match=r"cos is \[1, 2, 16\]"):
        ops._rope([x[None]] * 3, 16, 1, 1, x[None, :2], x[None, :2], [], 0)
    with pytest.raises(ValueError, match="one width and dtype"):
        ops._stack_quantize([x, x[:, :8]], SCALINGS[0], None)
    with pytest.raises(RuntimeError, match="one dtype and shape"):
        ops._activation(x, x[:2], "silu", False, True, "none")
    with pytest.raises(ValueError, match="'rows'"):
        ops._activation(x, x, "silu", False, True, "rows")
