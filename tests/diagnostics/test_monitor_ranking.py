"""`monitor`'s effect on the loss, and the table, advice and picture that come from it."""

import ast

import pytest
import torch
import torch.nn.functional as F
from support import PRESETS, converted_copy, converted_names, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfp8


def watch(model, step):
    with torchfp8.monitor(model) as report:
        step()
    return report


def effect_of(report):
    (effect,) = {record.effect for record in report}
    return effect


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_effect_is_the_gradient_dotted_with_the_outputs_error(device, recipe):
    plain = nn.Linear(33, 17, device=device)
    layer, squares = converted_copy(plain, recipe), 0
    with torchfp8.monitor(layer) as report:
        for size in (1, 3):  # The second call outgrows a delayed scale.
            x, grad = size * torch.randn(3, 7, 33).to(device), torch.randn(3, 7, 17).to(device)
            output = layer(x)
            output.backward(grad)
            squares += ((output - plain(x)) * grad).sum(-1).square().sum().item()
    assert effect_of(report) == pytest.approx(squares**0.5, rel=0.02)
    assert report.as_dict()["fp8/effect"] == effect_of(report)


def test_many_tokens_are_sampled_to_the_same_figure(device):
    plain = nn.Linear(16, 16, device=device)
    layer, (x, grad) = converted_copy(plain), torch.randn(2, 8192, 16, device=device)
    expected = ((layer(x) - plain(x)) * grad).sum(-1).norm().item()
    report = watch(layer, lambda: layer(x).backward(grad))
    assert effect_of(report) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_does_not_count_twice(device, reentrant):
    layer = converted_copy(nn.Linear(16, 16, device=device))
    x = torch.randn(8, 16, device=device, requires_grad=True)
    once = watch(layer, lambda: layer(x).tanh().sum().backward())
    twice = watch(
        layer,
        lambda: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=reentrant).sum().backward(),
    )
    assert effect_of(twice) == effect_of(once)


@pytest.fixture
def language_model(device):
    """As in GPT-2, the head's rows share a large mean, which softmax ignores and FP8 does not."""
    layers = {f"body{index}": nn.Linear(32, 32) for index in range(12)}
    model = nn.ModuleDict({**layers, "lm_head": nn.Linear(32, 256)}).to(device)
    model.lm_head.weight.data += 4
    torchfp8.convert_to_float8(model, filter_fn=lambda module, name: True)

    def step():
        x = torch.randn(64, 32, device=device)
        for name in layers:
            x = x + 0.1 * model[name](x)
        F.cross_entropy(model.lm_head(x), torch.arange(64, device=device)).backward()

    return model, watch(model, step)


def test_the_head_leads_though_its_operands_are_no_noisier(language_model):
    _, report = language_model
    records = list(report)
    assert [record.name for record in records[:3]] == ["lm_head"] * 3
    assert min(records, key=lambda record: record.snr_db).name != "lm_head"
    effects = [record.effect for record in records]
    assert effects == sorted(effects, reverse=True)


def test_ten_layers_are_printed_with_advice_to_paste(language_model):
    model, report = language_model
    _, *rows, count, advice = str(report).splitlines()
    layers = list(dict.fromkeys(record.name for record in report))
    assert [row.split()[0] for row in rows] == layers[:10]
    assert "10 of 39" in count
    assert advice.endswith('skip=["lm_head"]')
    torchfp8.convert_to_float8(model, skip=ast.literal_eval(advice.partition("skip=")[2]))
    assert len(converted_names(model)) == 12


def test_advice_for_other_troubles():
    layer, x = converted_copy(nn.Linear(16, 16), "delayed"), torch.randn(8, 16)
    report = watch(layer, lambda: layer(x))
    assert "Run backward" in report.advice
    assert effect_of(report) is None
    assert "no measurable" in watch(layer, lambda: (layer(x) * 0).sum().backward()).advice
    assert "margin=2" in watch(layer, lambda: layer(8 * x).sum().backward()).advice
    assert "began in the input" in watch(layer, lambda: layer(x / 0).sum().backward()).advice


def test_the_spread_of_scales_leaves_out_empty_tiles(device):
    x = torch.ones(4, 32, device=device) * torch.tensor([[0], [0.5], [1], [32]], device=device)
    for recipe, expected in (("rowwise", 64), ("mxfp8", 64), ("tensorwise", None)):
        layer = converted_copy(nn.Linear(32, 16, device=device), recipe)
        with torchfp8.monitor(layer) as report, torch.no_grad():
            layer(x)
        assert report.as_dict().get("fp8/input/scale_spread") == expected
        assert ("scale spread" in str(report)) == (expected is not None)


def test_the_picture_takes_any_name_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    model = converted_copy(nn.ModuleDict({"_$\\frac$": mlp("cpu")}))
    (inner,), x = model.values(), torch.randn(4, 32)
    with pytest.raises(ValueError, match="Run backward"):
        watch(model, lambda: inner(x)).save_plot(tmp_path / "effect.png")
    watch(model, lambda: inner(x).sum().backward()).save_plot(tmp_path / "effect.png")
    assert (tmp_path / "effect.png").read_bytes().startswith(b"\x89PNG")
