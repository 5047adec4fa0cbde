"""Conversion changes how layers compute, and nothing else about the model."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from support import (
    PRESETS,
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    converted_names,
    fp8_linear,
    mlp,
    reasons,
)
from torch import nn

import torchfp8


def test_an_earlier_optimizer_still_trains_the_model(device):
    model = mlp(device)
    before = dict(model.named_parameters())
    values = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert torchfp8.convert_to_float8(model) is model
    model(torch.randn(8, 32, device=device)).sum().backward()
    optimizer.step()
    for name, parameter in model.named_parameters():
        assert parameter is before[name]
        assert not torch.equal(parameter, values[name])


def test_ties_and_second_names_survive(device):
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(64, 32), "a": shared, "b": shared, "head": nn.Linear(32, 64)}
    ).to(device)
    model.head.weight = model.embed.weight
    torchfp8.convert_to_float8(model)
    assert model.a is model.b is shared
    assert model.head.weight is model.embed.weight
    assert converted_names(model) == ["a"]


@pytest.mark.parametrize("excluded", ["a", "b"])
def test_a_filter_can_exclude_a_layer_by_either_name(excluded):
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict({"a": shared, "b": shared, "c": nn.Linear(32, 32)})
    torchfp8.convert_to_float8(model, filter_fn=lambda _, name: name != excluded)
    assert converted_names(model) == ["c"]


def test_hooks_attributes_and_modes_survive(device):
    model, events = mlp(device), []
    layer = model[0].eval()
    layer.note = "kept"
    layer.register_buffer("count", torch.zeros(1))
    layer.weight.requires_grad_(False)
    layer.register_forward_pre_hook(lambda *_: events.append("pre"))
    handle = layer.register_forward_hook(lambda *_: events.append("post"))
    layer.register_full_backward_hook(lambda *_: events.append("backward"))
    layer.bias.register_hook(lambda _: events.append("bias"))
    torchfp8.convert_to_float8(model)
    model(torch.randn(4, 32, device=device, requires_grad=True)).sum().backward()
    assert sorted(events) == ["backward", "bias", "post", "pre"]
    assert (layer.note, layer.training, model[2].training) == ("kept", False, True)
    assert "0.count" in model.state_dict()
    assert layer.weight.grad is None
    handle.remove()
    assert not layer._forward_hooks


def test_state_dict_hooks_survive(device):
    model = mlp(device)
    model[0].register_state_dict_post_hook(lambda _, state, *__: state.update(extra=1))
    assert torchfp8.convert_to_float8(model).state_dict()["extra"] == 1


def test_a_root_linear_converts(device):
    layer, x = nn.Linear(32, 16, device=device), torch.randn(4, 32, device=device)
    assert torchfp8.convert_to_float8(layer) is layer
    assert type(layer) is torchfp8.Float8Linear
    assert_identical(layer(x), fp8_linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
@pytest.mark.parametrize("assign", [False, True])
def test_meta_initialisation(device, recipe, assign):
    source, x = mlp(device), torch.randn(4, 32, device=device)
    with torch.device("meta"):
        model = torchfp8.convert_to_float8(mlp("meta"), recipe)
        assert model(torch.empty(4, 32)).shape == (4, 32)
    assert torchfp8.summary(model)[0].route == "none"
    if not assign:
        model.to_empty(device=device)
    model.load_state_dict(source.state_dict(), assign=assign)
    assert_identical(model(x), converted_copy(source, recipe)(x))


def test_converting_again_keeps_delayed_state_unless_the_recipe_changes(device):
    model, x = converted_copy(mlp(device), "delayed"), torch.randn(8, 32, device=device)
    fresh = copy.deepcopy(model)
    model(x / 8).sum().backward()
    clipped = model(x)
    assert not torch.equal(clipped, fresh(x))
    assert_identical(torchfp8.convert_to_float8(model, "delayed")(x), clipped)
    torchfp8.convert_to_float8(model, "rowwise")
    assert model[0].recipe.name == "rowwise"
    assert_identical(torchfp8.convert_to_float8(model, "delayed")(x), fresh(x))


def test_a_second_filtered_call_mixes_recipes():
    model = converted_copy(mlp("cpu"))
    torchfp8.convert_to_float8(model, "mxfp8", filter_fn=lambda _, name: name == "2")
    assert [record.recipe for record in torchfp8.summary(model)] == ["tensorwise", "mxfp8"]


@pytest.mark.parametrize("recipe", PRESETS)
def test_converting_back_restores_the_original(device, recipe):
    model, x = mlp(device), torch.randn(4, 32, device=device)
    expected, text = model(x), repr(model)
    attributes = [set(vars(module)) for module in model.modules()]
    torchfp8.convert_to_float8(torchfp8.convert_to_float8(model, recipe), recipe)
    assert_fp8_rounding_of(model(x), expected)
    assert torchfp8.convert_from_float8(torchfp8.convert_from_float8(model)) is model
    assert_identical(model(x), expected)
    assert repr(model) == text
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_conversion_leaves_torch_settings_and_random_state_alone():
    def settings():
        return (
            torch.backends.mha.get_fastpath_enabled(),
            torch.get_float32_matmul_precision(),
            torch.get_default_dtype(),
            torch.__future__.get_swap_module_params_on_conversion(),
            torch._dynamo.config.get_config_copy(),
            torch.get_rng_state().tolist(),
        )

    model = nn.TransformerEncoderLayer(32, 2, 48)
    before = settings()
    torchfp8.convert_to_float8(model)
    assert settings() == before


def test_conversion_imports_no_model_library():
    code = (
        "import sys, torch, torchfp8, torchfp8.compat.torchao\n"
        "torchfp8.summary(torchfp8.convert_to_float8(torch.nn.Linear(16, 16)))\n"
        "assert not {'transformers', 'peft', 'accelerate', 'torchao'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("recipe", PRESETS)
def test_checkpoints_are_plain_and_load_both_ways(device, recipe):
    plain, model = mlp(device), converted_copy(mlp(device), recipe)
    model(torch.randn(4, 32, device=device)).sum().backward()
    state = model.state_dict()
    assert list(state) == list(plain.state_dict())
    assert {type(value) for value in state.values()} == {torch.Tensor}
    file = io.BytesIO()
    torch.save(state, file)
    assert b"torchfp8" not in file.getvalue()
    file.seek(0)
    plain.load_state_dict(torch.load(file, weights_only=True), strict=True)
    assert_identical(plain.state_dict(), state)
    other = mlp(device).state_dict()
    model.load_state_dict(other, strict=True)
    assert_identical(model.state_dict(), other)


def test_safetensors_round_trip(device):
    safetensors = pytest.importorskip("safetensors.torch")
    state = converted_copy(mlp(device), "delayed").state_dict()
    assert_identical(
        safetensors.load(safetensors.save(state)), {k: v.cpu() for k, v in state.items()}
    )


def test_small_layers_are_skipped_unless_a_filter_takes_them():
    model = nn.Sequential(nn.Linear(15, 16), nn.Linear(16, 16), nn.Linear(16, 15))
    small = "a dimension is under 16"
    assert reasons(converted_copy(model)) == {"0": small, "1": None, "2": small}
    assert converted_names(converted_copy(model, filter_fn=lambda *_: True)) == ["0", "1", "2"]


def test_large_enough():
    with torch.device("meta"):
        shapes = {"at": (2048, 2048), "under": (2048, 2047), "thin": (1024, 1 << 20)}
        shapes |= {"wide": (4096, 14336), "lora_A": (4096, 4096)}
        model = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
    torchfp8.convert_to_float8(model, filter_fn=torchfp8.large_enough)
    assert converted_names(model) == ["at", "wide"]
    assert not torchfp8.large_enough(nn.ReLU(), "relu")


def with_weight(weight):
    layer = nn.Linear(32, 32)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Linear(32, 32).double(), "torch.float64"),
        (lambda: nn.LazyLinear(32), "not initialised"),
        (lambda: with_weight(torch.ones(32, 32, dtype=torch.int8)), "torch.int8"),
        (lambda: with_weight(torch.eye(32).to_sparse()), "sparse"),
        (lambda: with_weight(torch.ones(2, 32, 32)), "not a matrix"),
    ],
)
def test_converting_nothing_warns_and_summary_says_why(build, reason):
    layer = build()
    cls = type(layer)
    with pytest.warns(UserWarning, match="No layer .*summary"):
        torchfp8.convert_to_float8(layer, filter_fn=lambda *_: True)
    assert type(layer) is cls
    assert reason in reasons(layer)[""]


def test_bad_arguments_change_nothing():
    model = mlp("cpu")
    with pytest.raises(ValueError, match="unknown recipe 'rows'"):
        torchfp8.convert_to_float8(model, "rows")
    with pytest.raises(TypeError, match="filter_fn is"):
        torchfp8.convert_to_float8(model, filter_fn=["0"])
    with pytest.raises(KeyError):
        torchfp8.convert_to_float8(model, filter_fn=lambda _, name: {"0": True}[name])
    with pytest.raises(TypeError, match="model is a list"):
        torchfp8.convert_to_float8([model])
    assert converted_names(model) == []
