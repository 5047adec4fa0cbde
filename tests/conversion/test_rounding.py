"""A weight that came from FP8, and is cast in each step, shows a small change on average."""

import copy

import pytest
import torch
from support import assert_identical
from torch import nn

import torchfp8

KINDS = ["tensorwise", "rowwise", "blockwise", "mxfp8"]
NOTE = "rounded stochastically, since the model's weights came from FP8"


def put_on_grid(weight, recipe):
    scaling = torchfp8.Recipe.preset(recipe).output.b
    weight.data.copy_(torchfp8.quantize(weight.detach(), scaling).dequantize())


def layer_from_fp8(recipe, device="cpu", dtype=torch.bfloat16):
    layer = nn.Linear(512, 1024, bias=False, device=device, dtype=dtype)
    put_on_grid(nn.init.normal_(layer.weight, std=0.02), recipe)
    return layer


def change(weight, size):
    weight.data += size * weight.detach().std() * torch.randn_like(weight)


def kept(shown, exact):
    return ((shown.float() * exact).sum() / exact.square().sum()).item()


def is_noted(model):
    return {NOTE in row.notes for row in torchfp8.summary(model) if row.recipe}


@pytest.mark.parametrize("recipe", KINDS)
@pytest.mark.parametrize("size", [0.003, 0.03])
@pytest.mark.parametrize("changes_first", [False, True])
def test_the_forward_pass_shows_a_change(device, recipe, size, changes_first):
    layer = layer_from_fp8(recipe, device)
    before, eye = layer.weight.detach().clone(), torch.eye(512).to(device, torch.bfloat16)
    if not changes_first:
        assert_identical(torchfp8.convert_to_float8(layer, recipe)(eye).T, before)
    change(layer.weight, size)
    if changes_first:
        torchfp8.convert_to_float8(layer, recipe)
    exact = layer.weight.detach().float() - before
    assert kept(layer(eye).T.float() - before, exact) == pytest.approx(1, abs=0.05)
    assert layer.recipe == torchfp8.Recipe.preset(recipe)
    assert is_noted(layer) == {True}


@pytest.mark.parametrize("recipe", [*KINDS, "delayed"])
def test_compiled_reused_and_copied_layers_draw_the_same_codes(device, recipe):
    layer = layer_from_fp8(recipe, device)
    change(torchfp8.convert_to_float8(layer, recipe).weight, 0.01)
    x = torch.randn(16, 512).to(device, torch.bfloat16).requires_grad_()

    def step(each):
        output = each(x)
        return output, torch.autograd.grad(output.square().sum(), x)[0]

    torch._dynamo.reset()
    compiled = torch.compile(copy.deepcopy(layer), backend="aot_eager", fullgraph=True)
    with torchfp8.reuse_weights(reusing := copy.deepcopy(layer)):
        assert_identical([step(compiled), step(reusing)], [step(layer)] * 2)


@pytest.mark.parametrize("recipe", KINDS)
@pytest.mark.parametrize("features", [512, 768, 4096])
@pytest.mark.parametrize("initialize", ["normal_", "kaiming_uniform_", "trunc_normal_"])
def test_new_bf16_weights_round_to_nearest(recipe, features, initialize):
    layer = nn.Linear(features, 128, dtype=torch.bfloat16)
    getattr(nn.init, initialize)(layer.weight)
    assert is_noted(torchfp8.convert_to_float8(layer, recipe)) == {False}


def test_a_later_conversion_follows_the_weights_and_the_recipe():
    layer = torchfp8.convert_to_float8(layer_from_fp8("mxfp8").requires_grad_(False), "mxfp8")
    torchfp8.convert_to_float8(layer, store_frozen=True)
    assert is_noted(layer) == {False}
    assert layer.weight.scaling.text == "e4m3/1x32/e8m0"
    assert is_noted(torchfp8.convert_to_float8(layer, store_frozen=False)) == {True}
    nn.init.normal_(layer.weight)
    assert is_noted(torchfp8.convert_to_float8(layer)) == {False}


@pytest.mark.parametrize("recipe", KINDS)
def test_rows_get_the_same_codes_in_a_stack_of_layers_or_of_experts(device, recipe):
    ops, nearest = torch.ops.torchfp8, torchfp8.Recipe.preset(recipe).output.b.text
    text, stack = f"{nearest}/stochastic", torch.randn(2, 200, 128, device=device).mT
    experts = ops._grouped_quantize(stack, None, 2, text, None)[0]
    assert_identical(list(experts), [ops.quantize(x, text)[0] for x in stack])
    layers = ops._stack_quantize(list(stack), text, None)[0]
    assert_identical(layers, ops.quantize(stack, text)[0])
    assert (layers.float() != ops.quantize(stack, nearest)[0].float()).float().mean() > 0.1


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_model_that_was_stored_shows_a_change_in_fused_layers_and_experts(device, family, recipe):
    pytest.importorskip("transformers")
    from tiny_models import tiny

    before = tiny(family, torch.float32).to(device).requires_grad_(False)
    torchfp8.convert_from_float8(torchfp8.convert_to_float8(before, recipe, store_frozen=True))
    after, x = copy.deepcopy(before), torch.randn(1, 1024, 128, device=device)
    for name, weight in after.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            change(weight, 0.01)

    def difference():
        outputs = [each.model.layers[0].mlp(x) for each in (after, before)]
        return outputs[0][0] - outputs[1][0]

    exact = difference()
    for each in (before, after):
        torchfp8.convert_to_float8(each, recipe)
    assert kept(difference(), exact) == pytest.approx(1, abs=0.05)
