"""A later conversion changes only what it names, and one that raises changes nothing."""

import copy
import random
import warnings
from dataclasses import replace

import pytest
import torch
from support import assert_identical, converted_names, reasons
from tiny_models import tiny, tokens
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchfp8
from torchfp8 import convert_to_float8
from torchfp8._conversion.sites import sites

FEATURES = ("fsdp_all_gather", "fuse", "fuse_loss", "experts", "store_frozen")
ALL_ON = dict.fromkeys(FEATURES, True)


def mixture():
    """Attention is frozen, so that some weights can be stored."""
    model = tiny("mixtral", torch.float32).train()
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    return model


def settings_of(model):
    """All that conversion sets, but for the values of stored weights."""
    return (
        [type(module) for module in model.modules()],
        [
            sorted(name for name in vars(module) if name.startswith("_float8"))
            for module in model.modules()
        ],
        [type(parameter) for parameter in model.parameters()],
        [
            site.state and (site.state.recipe, site.state.parallel.fp8_gather)
            for site in sites(model)
        ],
        # How a weight is rounded follows from its values, which storing changes.
        [
            replace(row, notes=[note for note in row.notes if "stochastically" not in note])
            for row in torchfp8.summary(model)
        ],
    )


def loss_of(model):
    loss = model(tokens(), labels=tokens(), use_cache=False).loss
    loss.backward()
    return loss.detach()


def test_a_call_without_arguments_keeps_everything():
    model = convert_to_float8(mixture(), "delayed", skip="q_proj", **ALL_ON)
    convert_to_float8(model, "mxfp8", filter_fn=lambda _, name: name.endswith("o_proj"))
    loss_of(model)
    before, histories, twin = (
        settings_of(model),
        torchfp8.scaling_state_dict(model),
        copy.deepcopy(model),
    )
    convert_to_float8(model)
    assert settings_of(model) == before
    assert histories["model.layers.0.self_attn.v_proj.amax_history"].any()
    assert_identical(torchfp8.scaling_state_dict(model), histories)
    assert_identical(loss_of(model), loss_of(twin))


@pytest.mark.parametrize("feature", FEATURES)
def test_false_turns_one_feature_off_and_true_turns_it_on(feature):
    model, never = mixture(), convert_to_float8(mixture(), "rowwise", **ALL_ON | {feature: False})
    with_all = settings_of(convert_to_float8(model, "rowwise", **ALL_ON))
    assert (
        settings_of(convert_to_float8(model, **{feature: False})) == settings_of(never) != with_all
    )
    # Storing loses precision, so newly converted layers are not stored unasked.
    again = {feature: True} | ({"store_frozen": True} if feature == "experts" else {})
    assert settings_of(convert_to_float8(model, **again)) == with_all


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_a_sequence_of_calls_gives_what_one_call_with_the_latest_arguments_gives(seed):
    rng, model, latest, skips = random.Random(seed), mixture(), {}, []
    choices = dict.fromkeys(FEATURES, (True, False)) | {
        "recipe": ("tensorwise", "delayed", "rowwise")
    }
    for _ in range(5):
        given = {name: rng.choice(choices[name]) for name in rng.sample(sorted(choices), 2)}
        skip = rng.choice([(), (), False, ["q_proj"], ["down_proj"]])
        skips = [] if skip is False else [*skips, *skip]
        latest |= given
        convert_to_float8(model, skip=skip, **given)
        expected = convert_to_float8(mixture(), skip=skips, **latest)
        for ours, theirs in zip(*map(torchfp8.summary, (model, expected)), strict=True):
            assert (ours.reason, ours.recipe, ours.gather) == (
                theirs.reason,
                theirs.recipe,
                theirs.gather,
            )
        assert settings_of(model)[::2][:2] == settings_of(expected)[::2][:2]


def test_a_later_call_keeps_a_filters_choice_and_takes_new_layers():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "b", "c", "lm_head")})
    convert_to_float8(model, "rowwise", filter_fn=lambda _, name: name != "b", skip="c")
    model["new"] = nn.Linear(32, 32)
    assert converted_names(convert_to_float8(model)) == ["a", "lm_head", "new"]
    assert (reasons(model)["b"], reasons(model)["c"]) == ("filter_fn rejected it", "skip= names it")
    assert model["new"].recipe.name == "rowwise"
    assert {x.recipe for x in torchfp8.summary(convert_to_float8(model, "mxfp8"))} == {
        "mxfp8",
        None,
    }
    convert_to_float8(model, filter_fn=lambda *_: True)
    assert converted_names(model) == ["a", "b", "lm_head", "new"]
    assert "c" in converted_names(convert_to_float8(model, skip=False))


class Final(nn.Linear):
    def __init_subclass__(cls):
        raise TypeError("this class takes no subclass")


def add_final_layer(model):
    model.last = Final(32, 32)
    return {}, TypeError


def add_odd_norm(model):
    model.last = nn.LayerNorm(7)
    return {"fuse": True}, UserWarning


def patch_a_skipped_layer(model):
    layer = model.model.layers[0].self_attn.v_proj
    layer.forward = lambda x: x
    return {"skip": ["o_proj", "v_proj"]}, ValueError


def unfreeze(model):
    model.requires_grad_()
    return {"store_frozen": True}, UserWarning


def replace_the_loss(model):
    model.loss_function = lambda logits, **_: logits.sum()
    return {"fuse_loss": True}, UserWarning


@pytest.mark.parametrize(
    "spoil",
    [
        add_final_layer,
        add_odd_norm,
        patch_a_skipped_layer,
        unfreeze,
        replace_the_loss,
        lambda model: (
            {"filter_fn": lambda _, name: 1 / ("o_proj" not in name)},
            ZeroDivisionError,
        ),
        lambda model: ({"fuse": "yes"}, TypeError),
    ],
)
def test_a_conversion_that_raises_changes_nothing(spoil):
    model = convert_to_float8(mixture(), "delayed", experts=True)
    options, error = spoil(model)
    before = settings_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(error):
            convert_to_float8(model, "mxfp8", **{"skip": "q_proj", "experts": False, **options})
    assert settings_of(model) == before


class ShortOfMemory(TorchDispatchMode):
    """Refuses to make a tensor of more than `limit` bytes."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not func.is_view]
        if any(x.nbytes > self.limit for x in made):
            raise torch.OutOfMemoryError
        return result


@pytest.mark.parametrize("stores", [True, False])
def test_a_conversion_that_runs_out_of_memory_changes_nothing(stores):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 512)).requires_grad_(False)
    convert_to_float8(model, store_frozen=not stores)
    before = settings_of(model), [type(layer.weight) for layer in model]
    with ShortOfMemory(4096), pytest.raises(torch.OutOfMemoryError):
        convert_to_float8(model, "rowwise", store_frozen=stores)
    assert (settings_of(model), [type(layer.weight) for layer in model]) == before


def test_fuse_loss_turns_off_under_a_wrapper_that_holds_the_fused_forward():
    model = convert_to_float8(tiny().train(), fuse_loss=True)
    inner = model.forward
    model.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    assert convert_to_float8(model, "rowwise")(tokens(), labels=tokens()).logits is None
    assert convert_to_float8(model, fuse_loss=False)(tokens(), labels=tokens()).logits is not None


def test_a_part_that_was_unfused_stays_so():
    model = convert_to_float8(tiny(num_hidden_layers=2))
    convert_to_float8(model.model.layers[0], fuse=False)
    for _ in range(2):
        convert_to_float8(model, skip="k_proj")
        unfused = {x.name for x in torchfp8.summary(model).fusions if x.reason}
        assert len(unfused) == 5
        assert all(name.startswith("model.layers.0") for name in unfused)
