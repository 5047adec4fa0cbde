import copy
import dataclasses
import importlib
import pkgutil

import pytest
import torch
from support import converted_names, mlp, relative_error
from torch import nn

import torchfp8
from torchfp8.compat import torchao as compat

PRESETS = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("torchao.float8")


def custom_configs(names):
    """The same configs, from the names of either library."""
    cast, config = names.CastConfig, names.Float8LinearConfig
    axiswise = names.ScalingGranularity.AXISWISE

    def off():
        return cast(scaling_type=names.ScalingType.DISABLED)

    return {
        **{name: config.from_recipe_name(name) for name in PRESETS},
        "pow2": config(round_scales_to_power_of_2=True, pad_inner_dim=True),
        "e4m3 gradients": config(cast_config_grad_output=cast(target_dtype=torch.float8_e4m3fn)),
        "plain forward": config(
            cast_config_input=off(),
            cast_config_weight=off(),
            cast_config_input_for_grad_weight=cast(),
            cast_config_weight_for_grad_input=cast(),
        ),
        "axiswise grad_weight": config(
            cast_config_input_for_grad_weight=cast(scaling_granularity=axiswise),
            cast_config_grad_output_for_grad_weight=cast(scaling_granularity=axiswise),
        ),
    }


def recipe_of(config):
    return compat.convert_to_float8_training(nn.Linear(16, 16), config=config).recipe


@pytest.mark.parametrize("name", custom_configs(compat))
def test_results_equal_torchaos(peer, device, name):
    ours = nn.Sequential(nn.Linear(64, 48, device=device))
    theirs = copy.deepcopy(ours)
    compat.convert_to_float8_training(ours, config=custom_configs(compat)[name])
    emulated = dataclasses.replace(custom_configs(peer)[name], emulate=True)
    peer.convert_to_float8_training(theirs, config=emulated)
    x = torch.randn(32, 64, device=device, requires_grad=True)
    grad = torch.randn(32, 48, device=device)

    def results(model):
        output = model(x)
        return output, *torch.autograd.grad(output, [x, *model.parameters()], grad)

    for actual, expected in zip(results(ours), results(theirs), strict=True):
        assert relative_error(actual, expected) < (1e-6 if device == "cpu" else 2e-3)


@pytest.mark.parametrize("name", custom_configs(compat))
def test_torchaos_own_configs_are_accepted(peer, name):
    assert recipe_of(custom_configs(peer)[name]) == recipe_of(custom_configs(compat)[name])


def test_fields_and_members_are_torchaos(peer):
    for name in ("CastConfig", "Float8GemmConfig", "Float8LinearConfig"):
        ours, theirs = (dataclasses.fields(getattr(names, name)) for names in (compat, peer))
        assert [field.name for field in ours] == [field.name for field in theirs]
    for name in ("ScalingType", "ScalingGranularity", "Float8LinearRecipeName"):
        ours, theirs = (getattr(names, name) for names in (compat, peer))
        assert {m.name: m.value for m in ours} == {m.name: m.value for m in theirs}


@pytest.mark.parametrize("name", compat.Float8LinearRecipeName)
def test_recipe_names_give_the_presets(name):
    config = compat.Float8LinearConfig.from_recipe_name(name)
    assert recipe_of(config) == torchfp8.Recipe.preset(name.value)


def test_gemm_configs_set_fast_accum():
    recipe = recipe_of(
        compat.Float8LinearConfig(
            gemm_config_output=compat.Float8GemmConfig(),
            gemm_config_grad_weight=compat.Float8GemmConfig(use_fast_accum=True),
        )
    )
    gemms = (recipe.output, recipe.grad_input, recipe.grad_weight)
    assert [gemm.fast_accum for gemm in gemms] == [False, False, True]


def test_the_filter_chooses_among_all_linears():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 32), nn.Linear(32, 8))
    compat.convert_to_float8_training(
        model, module_filter_fn=lambda layer, name: layer.in_features < 32 and name != "2"
    )
    assert converted_names(model) == ["0"]


def test_the_fsdp_option_and_precompute_reach_torchfp8(monkeypatch):
    calls, model = [], mlp("cpu")
    monkeypatch.setattr(torchfp8, "precompute_scales", calls.append)
    config = compat.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    compat.convert_to_float8_training(model, config=config)
    compat.precompute_float8_dynamic_scale_for_fsdp(model)
    assert calls == [model]
    assert all(record.gather for record in torchfp8.summary(model))


def test_bad_configs_name_the_fix():
    with pytest.raises(ValueError, match="only one of cast_config_input and cast_config_weight"):
        compat.Float8LinearConfig(cast_config_input=compat.CastConfig(compat.ScalingType.DISABLED))
    with pytest.raises(ValueError, match=r"float8_e4m3fnuz\. Use"):
        compat.Float8LinearConfig(compat.CastConfig(target_dtype=torch.float8_e4m3fnuz))
    with pytest.raises(TypeError, match="cast_config_input is 'dynamic'"):
        compat.Float8LinearConfig("dynamic")
    with pytest.raises(ValueError, match="recipe_name is 'mxfp8'"):
        compat.Float8LinearConfig.from_recipe_name("mxfp8")
    with pytest.raises(TypeError, match="config is 'rowwise'"):
        recipe_of("rowwise")


def test_float8_linear_takes_a_config_and_can_be_subclassed(device):
    class Scaled(compat.Float8Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    plain, x = nn.Linear(32, 16, device=device), torch.randn(4, 32, device=device)
    config = compat.Float8LinearConfig.from_recipe_name("rowwise")
    converted = compat.convert_to_float8_training(copy.deepcopy(plain), config=config)
    layer = Scaled.from_float(plain, config)
    assert (type(layer), layer.config) == (Scaled, config)
    assert layer.weight is plain.weight
    assert torch.equal(layer(x), 2 * converted(x))
    assert isinstance(converted, compat.Float8Linear)
    assert not isinstance(converted, Scaled)
    assert not isinstance(plain, compat.Float8Linear)


def test_float8_linear_gathers_as_configured_and_converts_back():
    config = compat.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    layer = compat.Float8Linear(32, 16, bias=False, config=config)
    expected = compat.convert_to_float8_training(nn.Linear(32, 16), config=config)
    assert torchfp8.summary(layer)[0].gather is not None
    assert list(torchfp8.summary(layer)) == list(torchfp8.summary(expected))
    assert type(torchfp8.convert_from_float8(layer)) is nn.Linear
    with pytest.raises(TypeError, match="Pass a Float8LinearConfig"):
        compat.Float8Linear(32, 16, config="rowwise")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_automatic_filter_chooses_as_torchaos_does(peer, recipe):
    sides = [size + step for size in (1024, 2048, 4096) for step in (0, 8, 16)]
    layers = [nn.ReLU(), *(nn.Linear(k, n, device="meta") for k in sides for n in sides)]
    ours, theirs = (each._auto_filter_for_recipe(recipe, ["out"]) for each in (compat, peer))
    for name in ("layers.0.up", "output"):
        assert [ours(x, name) for x in layers] == [theirs(x, name) for x in layers]
    with pytest.raises(NotImplementedError, match="large_enough"):
        compat._auto_filter_for_recipe("rowwise_with_gw_hp", [])


def test_each_name_is_also_in_the_submodule_where_torchao_has_it(peer):
    unplaced = set(compat.__all__)
    for submodule in pkgutil.iter_modules(compat.__path__):
        ours, theirs = (
            importlib.import_module(f"{each.__name__}.{submodule.name}") for each in (compat, peer)
        )
        for name in compat.__all__:
            if getattr(vars(theirs).get(name), "__module__", None) == theirs.__name__:
                assert getattr(ours, name) is getattr(compat, name)
                unplaced.remove(name)
    assert unplaced == set()
