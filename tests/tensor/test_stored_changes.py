"""A change to a weight that came from FP8 is never lost, and undoing it restores the bytes."""

import copy
import io
import random

import pytest
import torch
from support import assert_identical, relative_error
from torch import nn

import torchfp8
from torchfp8 import Float8Tensor

pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|a weight)")
KINDS = ["tensorwise", "rowwise", "blockwise", "mxfp8"]
UP = "model.layers.0.mlp.up_proj"


def stored(model, recipe=None):
    return torchfp8.convert_to_float8(model.requires_grad_(False), recipe, store_frozen=True)


def layer_of(device, dtype, side=512):
    layer = nn.Linear(side, side, bias=False, device=device, dtype=dtype)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def parts(weight):
    return weight.rowwise_data.clone(), weight.rowwise_scale.clone()


def change_of(weight, size):
    return (size * weight.clone().float().std() * torch.randn(weight.shape).to(weight.device)).to(
        weight.dtype
    )


def kept(after, before, change):
    difference, change = after.clone().float() - before.float(), change.float()
    return ((difference * change).sum() / change.square().sum()).item()


@pytest.mark.parametrize("recipe", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_changed_weight_is_multiplied_as_it_is_until_that_is_undone(device, recipe, dtype):
    # With one term in each sum, the result does not depend on the GEMM's order of addition.
    layer, x = stored(layer_of(device, dtype, 200), recipe), torch.eye(200).to(device, dtype)
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    before, output, values = parts(layer.weight), compiled(x), layer.weight.clone()
    change = change_of(values, 0.003)
    with pytest.warns(UserWarning, match="multiplied in high precision"):
        layer.weight.data += change
    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (layer, compiled, copy.deepcopy(layer), pickled):
        assert_identical(each(x), nn.functional.linear(x, values + change))
    assert "changed since" in torchfp8.summary(layer)[0].notes[0]
    layer.weight.data -= change
    assert_identical([parts(layer.weight), layer(x), compiled(x)], [before, output, output])


@pytest.mark.parametrize("size", [0.03, 0.3])
@pytest.mark.parametrize("is_scaling", [False, True])
def test_undoing_one_of_two_changes_keeps_the_other(device, size, is_scaling):
    weight = stored(layer_of(device, torch.bfloat16)).weight
    before, large = weight.clone(), change_of(weight, size)
    small = 0.01 * before if is_scaling else change_of(weight, 0.003)
    weight.add_(small).add_(large).sub_(large)
    assert kept(weight, before, small) > 0.8


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_noise_of_storing_again_adds_up_as_that_of_independent_roundings(device, recipe):
    layer = stored(layer_of(device, torch.float32, 128), recipe)
    exact, errors = layer.weight.clone(), []
    for _ in range(30):
        exact += (change := change_of(exact, 0.01))
        layer.weight.data += change
        errors.append(relative_error(stored(layer).weight, exact))
    assert errors[-1] < 1.2 * 30**0.5 * errors[0]


def test_a_write_can_be_undone_after_the_model_has_loaded_its_own_state(device):
    layer = stored(layer_of(device, torch.bfloat16))
    before, change = parts(layer.weight), change_of(layer.weight, 0.01)
    layer.weight.data += change
    layer.load_state_dict(layer.state_dict())
    layer.weight.data -= change
    assert_identical(parts(layer.weight), before)
    assert not layer.weight.is_written


def test_a_fused_mlp_and_stored_experts_multiply_a_changed_weight(device):
    pytest.importorskip("transformers")
    from tiny_models import tiny

    for family in ("llama", "qwen3_moe"):
        model = tiny(family, torch.float32).to(device).requires_grad_(False)
        torchfp8.convert_to_float8(model, "rowwise", fuse=True, experts=True, store_frozen=True)
        mlp, x = model.model.layers[0].mlp, torch.randn(1, 8, 128, device=device)
        for weight in mlp.parameters():
            if isinstance(weight, Float8Tensor):
                weight.data += change_of(weight, 0.01)
        plain = torchfp8.convert_from_float8(copy.deepcopy(model)).model.layers[0].mlp
        assert relative_error(mlp(x), plain(x)) < 1e-5


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merges_and_unmerges_of_a_changing_adapter_leave_the_bytes(device, recipe, safe_merge):
    peft = pytest.importorskip("peft")
    model = nn.Sequential(layer_of(device, torch.bfloat16, 64))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"]))
    layer = torchfp8.convert_to_float8(model, recipe, store_frozen=True).base_model.model[0]
    before = parts(layer.base_layer.weight)
    for _ in range(250):
        adapter = layer.lora_B["default"].weight.data
        adapter += 0.001 * torch.randn_like(adapter)
        layer.merge(safe_merge)
        assert layer.base_layer.weight.is_written
        layer.unmerge()
        assert not layer.base_layer.weight.is_written
    assert_identical(parts(layer.base_layer.weight), before)


@pytest.mark.parametrize("recipe", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "initialize", [nn.init.normal_, nn.init.kaiming_uniform_, nn.init.orthogonal_]
)
def test_ordinary_weights_round_to_nearest_and_dequantized_ones_stay(recipe, dtype, initialize):
    layer = nn.Linear(260, 300, bias=False)
    initialize(layer.weight).data[:, ::3] = 0
    scaling = torchfp8.Recipe.preset(recipe).output.b
    expected = torchfp8.quantize(layer.to(dtype).weight.detach(), scaling).dequantize()
    assert_identical(stored(layer, recipe).weight.clone(), expected)
    assert_identical(stored(torchfp8.convert_from_float8(layer), recipe).weight.clone(), expected)


def test_a_write_to_a_contiguous_copy_of_the_transpose_leaves_the_weight(device):
    weight = stored(layer_of(device, torch.float32, 64)).weight
    before = weight.clone()
    for transpose in (weight.T, weight.t(), weight.data.mT):
        assert_identical(transpose.contiguous().mul_(2), 2 * before.T)
    assert_identical(weight.clone(), before)
    assert type(weight.T.T.contiguous()) is Float8Tensor


@pytest.mark.parametrize("seed", range(8))
def test_every_change_survives_any_way_to_a_file(seed, tmp_path):
    """Rounding adds noise, so each change is measured along itself, over 1M elements."""
    peft = pytest.importorskip("peft")
    from tiny_models import tiny

    rng, changes = random.Random(seed), []
    choose, dtype = rng.choice, [torch.float32, torch.bfloat16][seed // 4]
    blank = tiny(dtype=dtype, intermediate_size=8192)

    def weight_of(model):
        return model.get_submodule(UP).weight.detach()

    def expect(before, change):
        held = (before + change).float() - before  # What an unconverted model would hold.
        changes.append((before, held))

    def write(model):
        before = weight_of(model).clone()
        expect(before, change := change_of(before, choose([0.003, 0.03])))
        model.get_submodule(UP).weight.data += change
        return model

    def merge(model):
        before = weight_of(model).clone()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=[UP]))
        layer = model.get_base_model().get_submodule(UP)
        adapter = layer.lora_B["default"].weight.data.normal_()
        adapter *= choose([0.003, 0.03]) * before.norm() / layer.get_delta_weight("default").norm()
        expect(before, layer.get_delta_weight("default").detach().to(dtype))
        model.merge_adapter()
        model.unmerge_adapter()
        if choose([False, True]):
            return export(model)
        return model.merge_and_unload(safe_merge=choose([False, True]))

    def store(model):
        return stored(model, choose(KINDS))

    def load_state(model):
        other = store(copy.deepcopy(blank))
        other.load_state_dict(model.state_dict())
        return other

    def save(model):
        torch.save(model, tmp_path / "pickle")
        return torch.load(tmp_path / "pickle", weights_only=False)

    def export(model):
        scheme = choose(["block", "row", "mx"])
        torchfp8.hf.export(model, tmp_path / "fp8", scheme=scheme, overwrite=True)
        return torchfp8.hf.load(tmp_path / "fp8", frozen=choose([False, True]))

    others = [write, merge, store, torchfp8.convert_from_float8, load_state, save, export]
    steps = rng.sample([write, merge, *rng.choices(others, k=4)], 6)
    model = stored(copy.deepcopy(blank), KINDS[seed % 4])
    for step in [*steps, export]:
        model = step(model)
    shares = [kept(weight_of(model), *each) for each in changes]
    assert shares == pytest.approx([1] * len(shares), abs=0.05), [x.__name__ for x in steps]
