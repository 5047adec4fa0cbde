"""What users stored with the first release still opens, and gives the results that it gave then."""

import copy
import dataclasses
import pickle

import pytest
import released_models as models
import torch
from released_models import FILES, batch, step

import torchfp8
from torchfp8 import Recipe

MODELS = sorted(path.stem.removeprefix("model_") for path in FILES.glob("model_*.pt"))
DELAYED = Recipe.delayed(amax_history_len=4)


def load(name):
    return torch.load(FILES / name, weights_only=False)


def assert_close(actual, expected):
    # Room for another order of summation, and none for another cast: FP8 rounds by about 3%.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_within_fp8_noise(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() < 0.15 * other.norm()


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=MODELS)
def stored(request):
    return load(f"model_{request.param}.pt"), load("results.pt")[request.param]


@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, pickled], ids=["", "copy", "pickle"]
)
def test_a_model_computes_what_it_did(stored, copied):
    model, expected = copied(stored[0]), stored[1]
    records = [(each.name, each.kind, each.recipe) for each in torchfp8.summary(model)]
    assert records == expected["summary"]
    assert_close(torchfp8.scaling_state_dict(model), expected["scaling_state"])
    # That release's fused MLP saved gate and up in high precision, so its gradients had less noise.
    has_fused_mlp = any(type(each).__name__ == "FusedGatedMlp" for each in model.modules())
    assert_near = assert_within_fp8_noise if has_fused_mlp else assert_close
    output, gradient = step(model)
    assert_close(output, expected["step"][0])
    gradients = [gradient, *(each.grad for each in model.parameters())]
    assert_near(gradients, [expected["step"][1], *expected["gradients"].values()])
    with torchfp8.autocast(recipe=expected["autocast_recipe"]):
        assert_near(step(model), expected["autocast_step"])


def test_a_model_trains_on(stored):
    model, _ = stored
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((model(batch()) - batch().flip(-1)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


def test_a_model_converts_back_and_again(stored):
    model, expected = stored
    torchfp8.convert_from_float8(model)
    assert b"torchfp8" not in pickle.dumps(model)
    assert_close(model(batch()), expected["high_precision"])
    torchfp8.convert_to_float8(model)
    assert not torch.allclose(model(batch()), expected["high_precision"], rtol=1e-4, atol=1e-5)


def test_an_encoder_layer_stays_off_its_fast_path():
    with torch.no_grad():
        output = load("model_encoder_layer.pt").eval()(batch())
    assert_close(output, load("results.pt")["encoder_layer"]["step"][0])


@pytest.mark.parametrize(
    "read",
    [
        lambda: load("tensors.pt"),
        lambda: torch.load(FILES / "tensors.pt", weights_only=True),
        lambda: pickle.loads((FILES / "tensors.pkl").read_bytes()),
    ],
    ids=["torch.load", "weights_only", "pickle"],
)
def test_tensors(read):
    for tensor, scaling, requires_grad, values in read():
        assert isinstance(tensor, torchfp8.Float8Tensor)
        assert (tensor.scaling.text, tensor.requires_grad) == (scaling, requires_grad)
        torch.testing.assert_close(tensor.dequantize(), values, rtol=0, atol=0)


def test_recipes():
    recipes = load("values.pt")["recipes"]
    for recipe, name, text in recipes:
        assert (recipe.name, recipe.text) == (name, text)
    *presets, custom = (recipe for recipe, *_ in recipes)
    assert presets == [Recipe.preset(recipe.name) for recipe in presets]
    assert custom == Recipe.delayed(margin=2, fp8_format="E4M3")


def test_summary_and_monitor_records():
    values = load("values.pt")
    summary, share, summary_fields = values["summary"]
    assert summary.fp8_share == share
    assert "2 of 3 converted" in str(summary)
    for records, fields in ((summary, summary_fields), values["records"]):
        for record, expected in zip(records, fields, strict=True):
            assert dataclasses.asdict(record).items() >= expected.items()
    report, figures = values["report"]
    assert report.as_dict().items() >= figures.items()
    assert "grad_output" in str(report)


def test_an_autocast_and_a_torchao_config():
    from torchfp8.compat.torchao import Float8LinearConfig

    values, model = load("values.pt"), load("model_plain.pt")
    assert values["torchao_config"] == Float8LinearConfig.from_recipe_name("rowwise")
    with values["autocast"]:
        output = model(batch())
    assert torch.equal(output, torchfp8.convert_to_float8(model, "rowwise")(batch()))


def test_a_language_models_scaling_state():
    stored = torch.load(FILES / "language_model.pt", weights_only=True)
    assert "lm_head.amax_history" in stored["scaling_state"]
    model = torchfp8.convert_to_float8(models.language_model(), DELAYED, fuse=False)
    model.load_state_dict(stored["weights"])
    with pytest.warns(UserWarning, match="lm_head, that are now in high precision"):
        torchfp8.load_scaling_state_dict(model, stored["scaling_state"])
    assert_close(torchfp8.scaling_state_dict(model), stored["scaling_state"])
    assert type(model.lm_head) is torch.nn.Linear
    assert torchfp8.summary(model)[-1].notes == ("keeps a loaded amax history",)
    torchfp8.convert_to_float8(model, DELAYED, filter_fn=lambda module, name: True)
    assert_close(torchfp8.scaling_state_dict(model), stored["scaling_state"])
    assert_close(model(stored["tokens"]).logits, stored["logits"])


def test_a_lightning_checkpoint_resumes():
    from torchfp8.lightning import Float8Precision

    plugin = Float8Precision(weights_dtype=torch.float32, recipe=DELAYED)
    _, losses = models.fit(plugin, epochs=2, resume=FILES / "lightning.ckpt")
    assert_close(losses, load("lightning_losses.pt"))


def test_lightning_plugins():
    for plugin in load("plugins.pt"):
        model = plugin.convert_module(models.mlp())
        assert (model[0].recipe.name, model[0].weight.dtype) == ("delayed", torch.float16)
        assert plugin.state_dict().keys() == {"scaler", "scaling"}


@pytest.mark.parametrize("name", ["plain", "fused", "delayed"])
def test_an_exported_program(name):
    program = torch.export.load(FILES / f"program_{name}.pt2")
    assert_close(step(program.module()), load("program_results.pt")[name])


def test_every_name_that_a_pickle_can_hold_resolves():
    lists = [(files / "globals.txt").read_text() for files in (FILES, models.FILES_2)]
    for line in "".join(lists).splitlines():
        module, name = line.split()
        assert callable(pickle.loads(f"c{module}\n{name}\n.".encode())), line
