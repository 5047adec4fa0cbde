"""What users stored in format version 2 still opens, and gives the results that it gave then."""

import copy
import pickle
import shutil
from importlib.metadata import version

import pytest
import released_models as models
import torch
from released_models import FILES_2, batch, step
from test_released_files import DELAYED, assert_close, pickled

import torchfp8

MODELS = sorted(path.stem.removeprefix("model_") for path in FILES_2.glob("model_*.pt"))


def load(name):
    loaded = torch.load(FILES_2 / name, weights_only=False)
    modules = loaded.modules() if isinstance(loaded, torch.nn.Module) else ()
    is_theirs = any(type(x).__module__.startswith("transformers.models.") for x in modules)
    if is_theirs and not version("transformers").startswith("5.17."):
        pytest.skip("transformers cannot run its modules from another release's pickle")
    return loaded


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, pickled], ids=["", "copy", "pickle"]
)
def test_a_model_computes_what_it_did_and_converts_back(name, copied):
    model, expected = copied(load(f"model_{name}.pt")), load("results.pt")[name]
    assert_close(torchfp8.scaling_state_dict(model), expected["scaling_state"])
    assert_close(step(model), expected["step"])
    gradients = {key: x.grad for key, x in model.named_parameters()}
    if name == "experts":  # Their fused gate now saves FP8, and applies the routing weights.
        for key, old in expected["gradients"].items():
            assert old is None or (gradients[key] - old).norm() < 0.1 * old.norm() + 1e-9
    else:
        assert_close(gradients, expected["gradients"])
    summary = torchfp8.summary(model)
    assert [(each.name, each.kind, each.recipe) for each in summary] == expected["summary"]
    assert all(set(old) <= set(x.notes) for old, x in zip(expected["notes"], summary, strict=True))
    torchfp8.convert_from_float8(model)
    assert b"torchfp8" not in pickle.dumps(model)
    assert_close(model(batch()), expected["high_precision"])


@pytest.mark.parametrize("name", MODELS)
def test_converting_a_loaded_model_again_keeps_all_that_it_has(name):
    model = torchfp8.convert_to_float8(load(f"model_{name}.pt"))
    assert_close(step(model), load("results.pt")[name]["step"])


@pytest.mark.filterwarnings("error:This checkpoint holds no delayed histories")
def test_a_trainers_checkpoint_resumes(tmp_path):
    checkpoint = shutil.copytree(FILES_2 / "trainer", tmp_path / "moved")
    losses = models.train(torchfp8.hf.Float8Callback(DELAYED), tmp_path, str(checkpoint))
    assert_close(losses, load("trainer_losses.pt"))


def test_a_plugins_state_keeps_the_histories_of_layers_that_it_no_longer_converts():
    from torchfp8.lightning import Float8Precision

    stored, plugin = load("plugin.pt"), Float8Precision(weights_dtype=torch.float32, recipe=DELAYED)
    model = plugin.convert_module(models.with_every_role())
    model.load_state_dict(stored["weights"])
    with pytest.warns(UserWarning, match="4 layer.* now in high precision"):
        plugin.load_state_dict(stored["plugin"])
    assert_close(plugin.state_dict(), stored["plugin"])


@pytest.mark.parametrize("scheme", ["block", "row", "mx"])
def test_an_export_loads(scheme):
    results, folder = load("export_results.pt"), FILES_2 / f"export_{scheme}"
    assert_close(torchfp8.hf.load(folder)(results["tokens"]).logits, results[scheme])
    dequantized = torchfp8.hf.load(folder, frozen=False)
    assert_close(dequantized(results["tokens"]).logits, results[f"{scheme}, dequantized"])
