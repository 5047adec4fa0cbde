import copy
import pickle
import subprocess
import sys

import pytest
import torch
from lightning_models import network
from torch import nn
from torch.nn import Linear

import torchfp8
from torchfp8 import Float8Linear, Recipe

pytest.importorskip("lightning")
from torchfp8.lightning import FabricFloat8Precision, Float8Precision


@pytest.fixture(params=[Float8Precision, FabricFloat8Precision])
def make(request):
    return lambda **options: request.param(**{"weights_dtype": torch.bfloat16, **options})


def is_converted_norm(module):
    return isinstance(module, nn.LayerNorm) and type(module) is not nn.LayerNorm


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (None, Recipe.preset("tensorwise")),
        ({}, Recipe.delayed()),
        ("rowwise", Recipe.preset("rowwise")),
        (Recipe.preset("mxfp8"), Recipe.preset("mxfp8")),
        ({"fp8_format": "E4M3", "margin": 1}, Recipe.delayed(fp8_format="E4M3", margin=1)),
        ({"fp8_dpa": False, "interval": 1, "margin": 2}, Recipe.delayed(margin=2)),
    ],
)
def test_each_form_of_recipe_reaches_the_layers(make, given, meant):
    assert make(recipe=given).convert_module(network())[0].recipe == meant


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": {"history": 4}}, ValueError, r"\['history'\].*amax_history_len"),
        ({"recipe": {"fp8_format": "E5M2"}}, ValueError, "E5M2.*HYBRID"),
        ({"recipe": {"fp8_mha": True}}, ValueError, "fp8_mha=True, but attention"),
        ({"recipe": "sideways"}, ValueError, "sideways.*tensorwise"),
        ({"weights_dtype": torch.float64}, ValueError, "weights_dtype is torch.float64"),
        ({"fallback_compute_dtype": "bf16"}, ValueError, "fallback_compute_dtype is 'bf16'"),
        ({"replace_layers": "no"}, TypeError, "replace_layers is 'no'"),
    ],
)
def test_bad_arguments_are_named(make, options, error, message):
    with pytest.raises(error, match=message):
        make(**options)


def test_fp16_without_loss_scaling_warns(make):
    with pytest.warns(UserWarning, match="loss is not scaled"):
        assert make(fallback_compute_dtype=torch.float16).scaler is None


def test_conversion_is_in_place_and_keeps_parameters(make):
    model = network()
    parameters = list(model.parameters())
    assert make().convert_module(model) is model
    assert [type(model[i]) for i in (0, 2, 4)] == [Float8Linear, Float8Linear, nn.Linear]
    assert is_converted_norm(model[1])
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert {p.dtype for p in parameters} == {torch.bfloat16}


def test_converting_again_keeps_the_histories(make):
    plugin = make(weights_dtype=torch.float32, recipe="delayed")
    model = plugin.convert_module(network())
    model(torch.randn(4, 32)).sum().backward()
    before = copy.deepcopy(plugin.state_dict())
    plugin.convert_module(model)
    assert len(before["scaling"]) == 1
    torch.testing.assert_close(plugin.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}])
def test_a_norm_without_weight_or_bias_converts(make, options, device):
    plain = nn.Sequential(nn.LayerNorm(24, **options), nn.Linear(24, 16)).to(device)
    model = make(weights_dtype=torch.float32).convert_module(copy.deepcopy(plain))
    assert is_converted_norm(model[0])
    x = torch.randn(64, 24, device=device)
    assert 0 < (model(x) - plain(x)).norm() < 0.1 * plain(x).norm()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", [nn.Identity(), nn.LayerNorm(17), nn.LayerNorm((5, 17))], ids=str)
def test_no_shape_is_refused(make, norm, device):
    plain = nn.Sequential(nn.Linear(19, 17), copy.deepcopy(norm), nn.Linear(17, 21)).to(device)
    model = make(weights_dtype=torch.float32).convert_module(copy.deepcopy(plain))
    assert [type(model[0]), type(model[2])] == [Float8Linear] * 2
    x = torch.randn(13, 5, 19, device=device)
    assert 0 < (model(x) - plain(x)).norm() < 0.15 * plain(x).norm()


@pytest.mark.parametrize("replace_layers", [None, True])
def test_it_takes_the_layers_that_conversion_takes(make, replace_layers):
    def build():
        return nn.ModuleDict({name: nn.Linear(32, 32) for name in ("body", "router", "lm_head")})

    plugin = make(replace_layers=replace_layers)
    with plugin.module_init_context():
        model = build()
    assert [x.converted for x in torchfp8.summary(plugin.convert_module(model))] == [
        True,
        False,
        False,
    ]


def test_by_default_a_batch_whose_gradient_has_grown_is_not_clipped(make):
    plain = network()
    model = make(weights_dtype=torch.float32).convert_module(copy.deepcopy(plain))
    for weight in (1, 1, 16):  # As when a mean is over a sixteenth of the labels.
        x = torch.randn(64, 32)
        for each in (plain, model):
            each.zero_grad()
            (weight * each(x).square().mean()).backward()
    assert 0.9 < model[0].weight.grad.norm() / plain[0].weight.grad.norm() < 1.1


@pytest.mark.filterwarnings("ignore:No layer")
def test_histories_load_where_every_layer_is_too_narrow_to_convert(make):
    saved = torchfp8.scaling_state_dict(Float8Linear(32, 2, recipe="delayed"))
    plugin = make(recipe="delayed")
    model = plugin.convert_module(nn.Linear(32, 2))
    with pytest.warns(UserWarning, match="histories are kept"):
        plugin.load_state_dict({"scaling": [saved]})
    assert torchfp8.scaling_state_dict(model).keys() == saved.keys()


def test_a_model_that_the_user_converted_is_only_cast(make):
    model = torchfp8.convert_to_float8(network(), "rowwise", filter_fn=lambda _, name: name == "0")
    make().convert_module(model)
    assert (model[0].recipe.name, type(model[2])) == ("rowwise", nn.Linear)
    assert model[2].weight.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="rowwise.*mxfp8"):
        make(recipe="mxfp8").convert_module(model)


def test_replace_layers_false_only_casts(make):
    model = make(replace_layers=False).convert_module(network())
    assert (type(model[0]), model[0].weight.dtype) == (nn.Linear, torch.bfloat16)


@pytest.mark.parametrize("replace_layers", [None, False, True])
def test_module_init_context_converts_only_when_asked(make, replace_layers):
    with make(replace_layers=replace_layers).module_init_context():
        model, alone = network(), Linear(16, 16)
    converted = [isinstance(model[0], Float8Linear), isinstance(alone, Float8Linear)]
    assert [*converted, is_converted_norm(model[1])] == [bool(replace_layers)] * 3
    assert alone.weight.dtype == torch.bfloat16
    assert (type(Linear(4, 4)), torch.get_default_dtype()) == (nn.Linear, torch.float32)


@pytest.mark.parametrize("name", ["tensor_init_context", "module_init_context", "forward_context"])
def test_contexts_set_the_default_dtype_and_restore_it_after_an_error(make, name):
    def fail():
        with getattr(make(replace_layers=True), name)():
            raise KeyError(torch.ones(1).dtype)

    hooks = dict(nn.modules.module._global_module_registration_hooks)
    with pytest.raises(KeyError, match="bfloat16"):
        fail()
    assert torch.get_default_dtype() == torch.float32
    assert nn.modules.module._global_module_registration_hooks == hooks


@pytest.mark.parametrize("fallback", [None, torch.bfloat16, torch.float16])
def test_other_operators_run_in_the_fallback_dtype(make, fallback, device):
    plugin = make(weights_dtype=torch.float32, fallback_compute_dtype=fallback)
    model = plugin.convert_module(network()).to(device)
    x = torch.randn(4, 32, device=device)
    with plugin.forward_context():
        assert (x @ x.t()).dtype == model(x).dtype == (fallback or torch.float32)


def test_inputs_and_outputs_are_cast_where_they_are_floats(make):
    data = make().convert_input({"x": [torch.ones(1)], "ids": torch.arange(2), "name": "a"})
    assert (data["x"][0].dtype, data["ids"].dtype) == (torch.bfloat16, torch.int64)
    assert data["name"] == "a"
    assert make().convert_output(data)["x"][0].dtype == torch.float32


def test_histories_need_a_model_to_load_into(make):
    plugin = make(recipe="delayed")
    model = plugin.convert_module(network())
    with pytest.raises(ValueError, match=r"1 model.*0 are set up"):
        make(recipe="delayed").load_state_dict(plugin.state_dict())
    assert isinstance(model[0], Float8Linear)


def test_a_used_plugin_pickles_for_spawned_processes(make):
    plugin = make(weights_dtype=torch.float16, recipe="rowwise")
    plugin.convert_module(network())
    assert pickle.loads(pickle.dumps(plugin)).convert_module(network())[0].recipe.name == "rowwise"


def test_lightning_is_imported_only_on_demand():
    program = """
import sys, torchfp8
assert not [name for name in sys.modules if "lightning" in name]
sys.modules.update(lightning=None, lightning_fabric=None, pytorch_lightning=None)
try:
    torchfp8.lightning
except ModuleNotFoundError as error:
    print(error)
del sys.modules["lightning_fabric"]
import lightning_fabric
plugin = torchfp8.lightning.FabricFloat8Precision(weights_dtype=sys.modules["torch"].bfloat16)
assert isinstance(plugin, lightning_fabric.plugins.Precision)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "pip install lightning" in output
