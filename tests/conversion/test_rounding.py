"""A weight that came from FP8, and is cast in each step, shows a small change on average."""

import copy

import pytest
import torch
from support import assert_identical
from torch import nn

import torchfp8

KINDS = ["tensorwise", "rowwise", "blockwise", "mxfp8"]
PUBLISHED = {"blocks": torchfp8.Scaling(tile=(128, 128)), "rows": torchfp8.Scaling(tile=(1, 0))}
NOTE = "rounded stochastically, since its values lie near FP8's"


def put_on_grid(weight, recipe):
    scaling = PUBLISHED.get(recipe) or torchfp8.Recipe.preset(recipe).output.b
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
    assert layer.recipe is torchfp8.Recipe.preset(recipe)
    assert is_noted(layer) == {True}


@pytest.mark.parametrize("source", KINDS)
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_a_later_load_and_another_recipe_keep_a_change_in_every_block(device, source, recipe):
    given, eye = layer_from_fp8(source, device, torch.float32), torch.eye(512, device=device)
    layer = torchfp8.convert_to_float8(nn.Linear(512, 1024, bias=False, device=device), "mxfp8")
    layer.load_state_dict(given.state_dict())
    with torchfp8.autocast(recipe=recipe):
        before = layer(eye).T
        change(layer.weight, 0.02)
        shown, exact = layer(eye).T - before, layer.weight - given.weight
    for rows, own in zip(shown.split(128), exact.split(128), strict=True):
        shares = list(map(kept, rows.split(128, 1), own.split(128, 1)))
        assert shares == pytest.approx([1] * 4, abs=0.15)


@pytest.mark.parametrize("source", PUBLISHED)
@pytest.mark.parametrize("recipe", KINDS)
def test_tiles_with_scales_of_their_own_keep_a_change_when_rounded_to_nearest(source, recipe):
    layer = nn.Linear(2048, 2048, bias=False)
    spread = torch.randn(16, 16).mul(0.2).exp().repeat_interleave(128, 0).repeat_interleave(128, 1)
    put_on_grid(nn.init.normal_(layer.weight).detach().mul_(spread), source)
    assert is_noted(torchfp8.convert_to_float8(layer, recipe)) == {False}
    before = layer.weight.detach().clone()
    change(layer.weight, 0.01)
    after, scaling = layer.weight.detach(), layer.recipe.output.b
    old, new = (torchfp8.quantize(x, scaling).dequantize() for x in (before, after))
    assert kept(new - old, after - before) > 0.95


def test_weights_of_one_shape_round_alike():
    model = nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 64), nn.Linear(512, 1024))
    torchfp8.convert_to_float8(model)[2].load_state_dict(
        layer_from_fp8("rowwise").state_dict(), strict=False
    )
    assert [NOTE in row.notes for row in torchfp8.summary(model)] == [True, False, True]


def test_an_infinite_weight_stays_so_under_a_history(device):
    layer = torchfp8.convert_to_float8(layer_from_fp8("tensorwise", device), "delayed")
    x = torch.ones(4, 512, device=device, dtype=torch.bfloat16)
    layer(x).sum().backward()
    layer.weight.data[3, 5] = torch.inf
    assert not layer(x)[:, 3].isfinite().any()


def test_a_fused_head_and_a_reused_mlp_take_the_draws(device):
    pytest.importorskip("transformers")
    from tiny_models import tiny, tokens

    model, losses = tiny(dtype=torch.float32, vocab_size=512).to(device).train(), []
    torchfp8.convert_to_float8(model, "rowwise", filter_fn=lambda *_: True, fuse_loss=True)
    batch = tokens(device)
    for layer in (model.lm_head, model.model.layers[0].mlp.gate_proj):
        losses.append(model(batch, labels=batch).loss.item())
        layer._float8.is_stochastic = True
    losses.append(model(batch, labels=batch).loss.item())
    assert len(set(losses)) == 3
    with torchfp8.reuse_weights(model):
        assert model(batch, labels=batch).loss.item() == losses[-1]


def test_a_tiny_step_moves_few_codes(device):
    weight, text = torch.randn(256, 256, device=device), "e4m3/1x0/pow2/stochastic"
    moved = weight + 1e-4 * torch.randn_like(weight)
    before, after = (torch.ops.torchfp8.quantize(x, text)[0].float() for x in (weight, moved))
    assert (before != after).float().mean() < 0.02


@pytest.mark.parametrize("emptied", ["flat", "freed"])
def test_a_weight_that_a_wrapper_has_taken_away_is_not_read(emptied):
    layer = torchfp8.convert_to_float8(nn.Linear(64, 64))
    if emptied == "flat":
        layer.weight.data = torch.empty(0)
    else:
        layer.weight.untyped_storage().resize_(0)
    assert not torchfp8.convert_to_float8(layer, "rowwise")._float8.is_stochastic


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


@pytest.mark.parametrize("features", [100, 512, 768, 1280, 4096, 5120])
@pytest.mark.parametrize("initialize", ["normal_", "kaiming_uniform_", "trunc_normal_"])
def test_new_bf16_weights_round_to_nearest(features, initialize):
    layer = nn.Linear(features, 128, dtype=torch.bfloat16)
    getattr(nn.init, initialize)(layer.weight)
    assert is_noted(torchfp8.convert_to_float8(layer)) == {False}


def test_only_converting_back_ends_it():
    layer = torchfp8.convert_to_float8(layer_from_fp8("mxfp8").requires_grad_(False), "mxfp8")
    assert is_noted(torchfp8.convert_to_float8(layer, store_frozen=True)) == {False}
    assert is_noted(torchfp8.convert_to_float8(layer, store_frozen=False)) == {True}
    layer.load_state_dict({"weight": torch.randn(1024, 512)})
    assert is_noted(torchfp8.convert_to_float8(layer, "rowwise")) == {True}
    assert is_noted(torchfp8.convert_to_float8(torchfp8.convert_from_float8(layer))) == {False}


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
