"""The autograd Function: what it computes, keeps and runs."""

import gc
import itertools
import math
import random
import weakref
from dataclasses import replace

import pytest
import reference
import torch
from seeded_inputs import DTYPES, LAYOUTS, SCALINGS, SIDES, text_of
from support import (
    PRESETS,
    OperatorLog,
    assert_identical,
    gemm_tolerance,
    relative_error,
)

from torchfp8 import Float8Linear, Recipe

every_preset = pytest.mark.parametrize("recipe", PRESETS)
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")


def assert_matches_the_reference(layer, x, grad, dtype=None):
    x = x.detach().requires_grad_()
    output = layer(x)
    assert output.dtype == (dtype or x.dtype)
    actual = [output, *torch.autograd.grad(output, (x, layer.weight, layer.bias), grad)]
    expected = reference.linear(x, layer.weight, layer.bias, grad, layer.recipe)
    for result, wanted in zip(actual, expected, strict=True):
        bound = gemm_tolerance(x.device.type) + torch.finfo(result.dtype).eps
        assert relative_error(result.cpu(), wanted) < bound


@every_preset
@pytest.mark.parametrize(
    ("leading", "inputs", "outputs"),
    [
        ((0,), 40, 24),
        ((2, 0, 3), 40, 24),
        ((), 40, 24),
        ((1,), 40, 24),
        ((197,), 130, 67),
        ((2, 3, 1, 5), 33, 1),
        ((9,), 1, 17),
        ((9,), 0, 17),
        ((9,), 17, 0),
        ((3,), 8, 50257),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_any_shape(device, recipe, leading, inputs, outputs):
    layer = Float8Linear(inputs, outputs, device=device, recipe=recipe)
    x, grad = (torch.randn(*leading, side, device=device) for side in (inputs, outputs))
    assert_matches_the_reference(layer, x, grad)


@every_preset
def test_any_dtype_and_strides(device, recipe):
    rng = random.Random(recipe)
    for dtype, layout in itertools.product(DTYPES, LAYOUTS.values()):
        tokens, inputs, outputs = rng.choices(SIDES[2:], k=3)
        layer = Float8Linear(inputs, outputs, device=device, dtype=dtype, recipe=recipe)
        layer.weight.data = rng.choice(list(LAYOUTS.values()))(layer.weight.data)
        x, grad = (torch.randn(2, tokens, side).to(device, dtype) for side in (inputs, outputs))
        assert_matches_the_reference(layer, layout(x), layout(grad))


@pytest.mark.parametrize("seed", range(4))
def test_any_recipe(device, seed):
    rng = random.Random(seed)
    for _ in range(25):
        gemms = [Recipe.Gemm(*rng.choices(SCALINGS, k=2), rng.random() < 0.5) for _ in range(3)]
        recipe = Recipe(*(rng.choice([gemm, gemm, None]) for gemm in gemms))
        tokens, inputs, outputs = rng.choices(SIDES[2:], k=3)
        layer = Float8Linear(inputs, outputs, device=device, recipe=recipe)
        x, grad = (torch.randn(tokens, side, device=device) for side in (inputs, outputs))
        assert_matches_the_reference(layer, x, grad)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=text_of)
def test_under_torch_autocast_operands_are_quantized_without_rounding_first(device, dtype):
    layer, x = Float8Linear(96, 48, device=device), torch.randn(64, 96, device=device)
    with torch.autocast(device, dtype):
        assert_matches_the_reference(layer, x, torch.randn(64, 48).to(device, dtype), dtype)
        assert not torch.equal(layer(x), layer(x.to(dtype)))


def test_a_high_precision_gemm_follows_torch_autocast(device):
    layer = Float8Linear(96, 48, device=device, recipe=Recipe(None, None, None))
    x = torch.randn(64, 96, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        outputs = layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert_identical(*outputs)
    assert_identical(*(torch.autograd.grad(y, (x, layer.weight), y) for y in outputs))


@pytest.mark.parametrize("recipe", [name for name in PRESETS if name != "delayed"])
def test_the_operator_takes_a_presets_name_or_text(device, recipe):
    layer, x = Float8Linear(40, 24, device=device, recipe=recipe), torch.randn(5, 40, device=device)
    for text in (recipe, layer.recipe.text):
        assert_identical(torch.ops.torchfp8.linear(x, layer.weight, layer.bias, text), layer(x))


@every_preset
def test_the_output_is_the_same_in_every_grad_mode_and_may_be_written_to(device, recipe):
    layer = Float8Linear(40, 24, device=device, recipe=recipe)
    x = torch.randn(2, 5, 40, device=device)
    output = layer(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_identical(layer(x), output)
    output.relu_().sum().backward()
    assert_identical(layer.bias.grad, (output > 0).sum((0, 1)).float())


@every_preset
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_inf_and_nan_reach_all_that_they_feed(device, recipe, bad):
    layer = Float8Linear(40, 24, device=device, recipe=recipe)
    x, grad = torch.randn(5, 40, device=device), torch.randn(5, 24, device=device)
    x[1, 2], grad[3, 4] = bad, bad
    output = layer(x.requires_grad_())
    output.backward(grad)
    weight_grad = layer.weight.grad
    for fed in (output[1], x.grad[3], weight_grad[:, 2], weight_grad[4], layer.bias.grad[4]):
        assert not fed.isfinite().any()


@pytest.mark.parametrize(("recipe", "width"), [("blockwise", 128), ("mxfp8", 32)])
def test_an_outlier_affects_only_its_own_tile(device, recipe, width):
    layer = Float8Linear(300, 300, False, device, recipe=recipe)
    torch.nn.init.eye_(layer.weight)
    x = torch.randn(5, 300, device=device)
    before = layer(x)
    x[2, 260] = 1e7
    changed = layer(x) != before
    assert changed[2, 256 : 256 + width].all()
    assert changed.sum() == min(width, 300 - 256)


def saved_tensors(layer, x):
    """What backward keeps besides the layer's own weight."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None):
        layer(x)
    return [tensor for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr()]


def saved_share(device, recipe, tokens):
    layer = Float8Linear(256, 512, device=device, dtype=torch.bfloat16, recipe=recipe)
    x = torch.ones(tokens, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors(layer, x)) / x.nbytes


@every_preset
def test_backward_keeps_one_fp8_copy_of_the_input_and_none_of_the_weight(device, recipe):
    bound = {"rowwise_with_gw_hp": 1, "mxfp8": 0.53}.get(recipe, 0.52)
    # 2177 is the worst case from there on: 15 rows of padding, and a last tile of one token.
    for tokens in (128, 1024, 2177):
        assert 0.5 <= saved_share(device, recipe, tokens) <= bound


def test_the_kept_input_is_padded_to_16_tokens(device):
    assert saved_share(device, "tensorwise", 1) == pytest.approx(8, rel=0.01)


@every_preset
def test_a_frozen_layer_keeps_nothing(device, recipe):
    layer = Float8Linear(40, 24, device=device, recipe=recipe).requires_grad_(False)
    assert saved_tensors(layer, torch.ones(5, 40, device=device, requires_grad=True)) == []


class _Allocations(OperatorLog):
    """Finds what outlives a forward, even where it goes around saved-tensor hooks."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        results = result if isinstance(result, tuple) else [result]
        self.storages.update(t.untyped_storage() for t in results if t is not None)
        return result


@pytest.mark.parametrize("recipe", [name for name in PRESETS if name != "rowwise_with_gw_hp"])
@pytest.mark.parametrize("trains", [False, True])
def test_nothing_large_is_kept_out_of_sight(device, recipe, trains):
    layer = Float8Linear(512, 512, device=device, recipe=recipe).requires_grad_(trains)
    leaf = torch.ones(1024, 512, device=device, requires_grad=True)
    with _Allocations() as allocations:
        node = layer(leaf * 2).grad_fn
    gc.collect(0)
    kept = sum(storage.nbytes() for storage in allocations.storages) / (2 * leaf.numel())
    assert node is not None
    assert (0.5 <= kept <= (0.53 if recipe == "mxfp8" else 0.52)) if trains else kept < 0.01


@every_preset
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("chosen_by", ["requires_grad", "autograd.grad"])
def test_no_gemm_runs_for_a_gradient_that_nobody_needs(device, recipe, wanted, chosen_by):
    layer, x = Float8Linear(40, 24, device=device, recipe=recipe), torch.ones(5, 40, device=device)
    for tensor, needed in zip((x, layer.weight), wanted, strict=True):
        tensor.requires_grad_(needed or chosen_by == "autograd.grad")
    loss = layer(x).sum()
    with OperatorLog() as log:
        torch.autograd.grad(loss, [layer.bias, *itertools.compress((x, layer.weight), wanted)])
    assert log.names.count("torchfp8.scaled_mm") + log.names.count("aten.mm") == sum(wanted)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed", "blockwise", "mxfp8"])
def test_one_quantize_writes_both_orientations(device, recipe):
    layer = Float8Linear(40, 24, device=device, recipe=recipe)
    with OperatorLog() as log:
        layer(torch.ones(5, 40, device=device, requires_grad=True)).sum().backward()
    # The input, the gradient, and the weight in each direction.
    assert log.names.count("torchfp8.quantize") == 4


def test_a_weight_changed_before_backward_is_an_error(device):
    layer = Float8Linear(40, 24, device=device)
    loss = layer(torch.ones(5, 40, device=device, requires_grad=True)).sum()
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_recipes_are_values():
    rowwise = Recipe.preset("rowwise")
    varied = replace(rowwise, grad_weight=None)
    assert [Recipe.preset(name).name for name in PRESETS] == PRESETS
    assert varied.name == "custom"
    assert len({rowwise, varied, replace(varied, grad_weight=rowwise.grad_weight)}) == 2
