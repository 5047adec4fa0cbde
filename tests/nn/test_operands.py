"""The layer takes a Float8Tensor as it is, for its weight or its input."""

import pytest
import torch
import torch.nn.functional as F
from support import relative_error
from torch import nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8
from torchfp8 import Float8Linear, Recipe, Scaling, quantize

pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")
WEIGHT = (150, 200)


class Operators(TorchDispatchMode):
    """The names of ours that ran, with the shape of each one's first argument."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "torchfp8":
            first = args[0][0] if isinstance(args[0], list) else args[0]
            self.calls.append((func.__name__.removesuffix(".default"), tuple(first.shape)))
        return func(*args, **(kwargs or {}))

    def on(self, shape):
        return [name for name, seen in self.calls if seen == shape or name == "_dequantize"]


def layer_and_batch(device, recipe):
    layer = Float8Linear(*WEIGHT[::-1], device=device, recipe=recipe).requires_grad_(False)
    layer.weight *= 4 ** torch.randn(WEIGHT[0], 1, device=device)
    return layer, torch.randn(3, 11, WEIGHT[1], device=device, requires_grad=True)


def step(forward, x):
    output = forward(x)
    grad = torch.linspace(-1, 2, output.numel(), device=x.device).sin().view_as(output)
    return output, *torch.autograd.grad(output, x, grad)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "blockwise", "rowwise", "mxfp8"])
def test_a_quantized_weight_is_multiplied_as_it_is(device, recipe):
    layer, x = layer_and_batch(device, recipe)
    expected = step(layer, x)
    layer = torchfp8.convert_to_float8(torchfp8.convert_from_float8(layer), recipe)
    weight = quantize(layer.weight, layer.recipe.output.b)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    with Operators() as forward:
        output = layer(x)
    assert forward.on(WEIGHT) == []
    assert torch.equal(output, expected[0])
    with Operators() as both:
        _, grad = step(layer, x)
    if recipe in ("tensorwise", "delayed", "blockwise"):
        assert torch.equal(grad, expected[1])
    assert relative_error(grad, step(lambda x: F.linear(x, weight.dequantize()), x)[1]) < 0.07
    assert both.on(WEIGHT) == []


@pytest.mark.parametrize("tile", [(0, 0), (1, 0), (0, 1), (1, 128), (128, 128)])
def test_a_weight_keeps_its_own_scaling_under_another_recipe(device, tile):
    layer, x = layer_and_batch(device, "tensorwise")
    weight = quantize(layer.weight, Scaling(tile=tile))
    actual = step(lambda x: functional_call(layer, {"weight": weight}, x), x)
    expected = step(lambda x: F.linear(x, weight.dequantize(), layer.bias), x)
    assert max(map(relative_error, actual, expected)) < 0.07
    if tile != (0, 1):
        product = torchfp8.scaled_mm(quantize(x.detach()), weight, bias=layer.bias, fast_accum=True)
        assert torch.equal(actual[0], product)


@pytest.mark.parametrize("mode", ["eager", "compiled", "inference"])
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_quantized_inputs_and_weights_pass_gradients_straight_through(device, recipe, mode):
    layer, x = layer_and_batch(device, recipe)
    gemm = Recipe.preset(recipe).output

    def forward(x, weight):
        return functional_call(layer, {"weight": quantize(weight, gemm.b)}, quantize(x, gemm.a))

    weight = layer.weight.requires_grad_()
    if mode == "inference":
        with torch.inference_mode():
            assert torch.equal(forward(x, weight), layer(x))
        return
    if mode == "compiled":
        torch._dynamo.reset()
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True)
    actual, expected = (
        (y, *torch.autograd.grad(y.sin().sum(), (x, weight)))
        for y in (forward(x, weight), layer(x))
    )
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=0)
    assert relative_error(actual[2], expected[2]) < (0.05 if recipe == "blockwise" else 1e-6)


def test_autocast_on_one_model_puts_no_state_on_another(device):
    torch._dynamo.reset()
    used, other = (Float8Linear(32, 32, device=device) for _ in range(2))
    with torchfp8.autocast(recipe="delayed"):
        torch.compile(used, backend="aot_eager", fullgraph=True)(torch.ones(4, 32, device=device))
    assert [len(each._float8.amax_states()) for each in (used, other)] == [1, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tool", ["symbolic_trace", "script"])
def test_fx_and_torchscript_name_the_way_out(tool):
    tool = getattr(torch.fx, tool, None) or getattr(torch.jit, tool, None)
    if tool is None:
        pytest.skip("this torch has no TorchScript compiler")
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)))
    torchfp8.convert_to_float8(model, fuse=True)
    with pytest.raises(TypeError, match="convert_from_float8"):
        tool(model)
    x = torch.randn(4, 32)
    assert torch.equal(tool(torchfp8.convert_from_float8(model))(x), model(x))
