"""Which layers the default, `large_enough` and `skip` leave in high precision."""

import copy
import pickle

import pytest
import torch
from support import assert_identical, converted_copy, converted_names, mlp, reasons
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchfp8
from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import sites
from torchfp8.compat.torchao import convert_to_float8_training

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}


def llama(layers=1):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, num_hidden_layers=layers)
    )


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=16, **options))


def with_role(model, role):
    return [site.name for site in sites(model) if site.role is role]


def named(width=32, **shapes):
    return nn.ModuleDict({name: nn.Linear(width, rows) for name, rows in shapes.items()})


def test_a_head_is_known_by_the_models_word_a_tie_or_its_name_and_shape():
    bert = transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, num_hidden_layers=1, tie_word_embeddings=False)
    )
    bert.bert.embeddings = nn.Identity()
    assert with_role(bert, Role.HEAD) == ["cls.predictions.decoder"]
    model = named(tied=64, up=64, output=64, head=48, lm_head=80)
    model["table"] = nn.Embedding(64, 32)
    model.tied.weight = model.table.weight
    assert with_role(model, Role.HEAD) == ["tied", "output", "lm_head"]
    assert converted_names(converted_copy(model)) == ["up", "head"]
    assert "vocabulary head" in reasons(converted_copy(model))["tied"]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("options", "heads"),
    [
        ({"target_modules": ["q_proj"]}, [""]),
        ({"target_modules": ["lm_head"]}, [".base_layer"]),
        (
            {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
            [".original_module", ".modules_to_save.default"],
        ),
    ],
)
def test_a_head_under_peft(options, heads):
    model = torchfp8.convert_to_float8(lora(llama(), **options))
    assert with_role(model, Role.HEAD) == [f"base_model.model.lm_head{each}" for each in heads]
    assert len(converted_names(model)) == 7


def test_routers_are_known_by_class_or_by_their_place_beside_experts():
    class TokenChoiceRouter(nn.ModuleDict):
        pass

    moe = named(gate=16, shared=16)
    moe["experts"] = nn.ModuleList([named(gate=16)])
    moe["gate"] = checkpoint_wrapper(moe["gate"])
    model = nn.ModuleDict({"moe": moe, "picks": TokenChoiceRouter(named(w=16))})
    model.update(named(gate=16, router=16))
    torchfp8.convert_to_float8(model)
    assert converted_names(model) == ["moe.shared", "moe.experts.0.gate", "gate"]
    assert "router" in reasons(model)["picks.w"]
    adapted = lora(nn.Sequential(nn.Sequential(), copy.deepcopy(moe)), target_modules=["shared"])
    assert len(with_role(adapted, Role.ROUTER)) == 1


def test_a_head_or_a_router_is_known_inside_a_wrapper():
    moe = nn.ModuleDict({"gate": named(linear=16), "router": named(a=32, b=16)})
    moe["experts"] = nn.ModuleList([nn.ModuleDict({"gate": named(linear=16)})])
    model = nn.ModuleDict(
        {"table": nn.Embedding(64, 32), "positions": nn.Embedding(32, 32), "moe": moe}
    )
    model.update({"lm_head": named(dense=32, linear=80), "output": named(dense=32, linear=64)})
    # A block may be called a router for choosing among the experts that it holds.
    model["router"] = nn.ModuleDict({"experts": named(a=16)})
    assert converted_names(converted_copy(model)) == [
        "moe.experts.0.gate.linear",
        "lm_head.dense",
        "output.dense",
        "router.experts.a",
    ]


@pytest.mark.parametrize("name", ["lm_head", "output", "head"])
def test_a_head_is_known_at_any_depth_beside_a_wider_transform_and_a_longer_table(name):
    model = nn.ModuleDict({"table": nn.Embedding(64, 32), "positions": nn.Embedding(128, 32)})
    model["blocks"] = nn.ModuleList([nn.ModuleDict({"output": named(dense=128)})])
    model[name] = nn.Sequential(nn.Linear(32, 96), nn.Linear(96, 32), named(linear=64))
    converted = ["blocks.0.output.dense", f"{name}.0", f"{name}.1"]
    assert converted_names(converted_copy(model)) == converted


@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
@pytest.mark.parametrize("filter_fn", [None, torchfp8.large_enough])
def test_what_a_model_keeps_in_fp32_stays_in_high_precision(attribute, filter_fn):
    with torch.device("meta"):
        inner = named(2048, wo=2048, two=2048, gate=2048)
        inner["embedder"] = named(2048, a=2048)
        model = nn.ModuleDict({"inner": inner, "wo": nn.Linear(2048, 2048)})
    setattr(inner, attribute, ["wo", "embedder", "gate.weight"])
    model = lora(model, target_modules=["a"])
    names = converted_names(converted_copy(model, filter_fn=filter_fn))
    assert [name.removeprefix("base_model.model.") for name in names] == ["inner.two", "wo"]
    assert "keep in fp32" in reasons(model)["base_model.model.inner.wo"]
    assert "base_model.model.inner.wo" in converted_names(
        converted_copy(model, filter_fn=lambda *_: True)
    )


def test_a_filter_and_torchaos_name_take_the_head():
    seen = []
    model = converted_copy(llama(), filter_fn=lambda module, name: seen.append(name) or True)
    assert "lm_head" in converted_names(model)
    assert type(pickle.loads(pickle.dumps(seen[-1]))) is str
    assert "lm_head" in converted_names(convert_to_float8_training(llama()))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda module, name: f(module, name)])
def test_large_enough_leaves_a_head(wrap):
    with torch.device("meta"):
        model = named(2048, up=4096, tied=4096)
        model["table"] = nn.Embedding(4096, 2048)
    model.tied.weight = model.table.weight
    torchfp8.convert_to_float8(model, filter_fn=wrap(torchfp8.large_enough))
    assert converted_names(model) == ["up"]
    assert torchfp8.large_enough(model.up, "up")
    assert not torchfp8.large_enough(model.up, "lm_head")


@pytest.mark.parametrize("wrapped", [False, True])
def test_skip_takes_parts_and_globs_whatever_wrappers_add(wrapped):
    model = llama(11)
    if wrapped:
        layers = model.model.layers
        model = lora(model, target_modules="all-linear")
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
    torchfp8.convert_to_float8(
        model, skip=["k_proj", "layers.0.*", "layers.1.mlp", "2.*.[qv]_proj"]
    )
    assert len(converted_names(model)) == 11 * 6 - 6 - 3 - 2
    assert sum("layers.10." in name for name in converted_names(model)) == 6


def test_skip_adds_to_a_filter_and_takes_one_name():
    model = converted_copy(named(a=16, b=16, c=16), filter_fn=lambda _, x: x != "a", skip="b")
    assert converted_names(model) == ["c"]


def test_skip_returns_a_converted_layer_to_high_precision():
    plain, x = mlp("cpu"), torch.randn(4, 32)
    model = torchfp8.convert_to_float8(converted_copy(plain, "delayed"), "delayed", skip=["0"])
    assert type(model[0]) is nn.Linear
    assert_identical(model(x), converted_copy(plain, "delayed", skip=["0"])(x))


@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [
        (["q_proj", "kproj"], ValueError, "'kproj', which matches no layer.*mean 'k_proj'"),
        (["proj"], ValueError, "matches no layer"),
        (["layers.1.*"], ValueError, "matches no layer"),
        ([""], ValueError, "matches no layer"),
        ([nn.Linear], TypeError, "Pass names or globs"),
        (None, TypeError, "Pass names or globs"),
    ],
)
def test_a_bad_pattern_converts_nothing(skip, error, message):
    model = llama()
    with pytest.raises(error, match=message):
        torchfp8.convert_to_float8(model, skip=skip)
    assert converted_names(model) == []


def test_only_a_head_or_router_may_have_a_history_that_it_does_not_use():
    plain = named(up=16, down=16, router=16)
    state = torchfp8.scaling_state_dict(converted_copy(plain, "delayed", filter_fn=lambda *_: True))
    with pytest.raises(ValueError, match=r"down.amax_history matches no layer"):
        torchfp8.load_scaling_state_dict(converted_copy(plain, "delayed", skip="down"), state)
    model, bad = converted_copy(plain, "delayed"), state["router.amax_history"] - 1
    with pytest.raises(ValueError, match=r"router.amax_history holds a negative"):
        torchfp8.load_scaling_state_dict(model, state | {"router.amax_history": bad})
    with pytest.warns(UserWarning, match="such as router"):
        torchfp8.load_scaling_state_dict(model, state)
    assert_identical(torchfp8.scaling_state_dict(model), state)
    assert b"float8" not in pickle.dumps(torchfp8.convert_from_float8(model))


def test_attention_may_lack_all_of_its_histories_but_not_some():
    model = named(up=16)
    model["attention"] = nn.MultiheadAttention(16, 2)
    model.attention.first, model.attention.second = nn.Linear(16, 16), nn.Linear(16, 16)
    state = torchfp8.scaling_state_dict(torchfp8.convert_to_float8(model, "delayed"))
    del state["attention.first.amax_history"]
    with pytest.raises(ValueError, match=r"first.amax_history is missing"):
        torchfp8.load_scaling_state_dict(model, state)
    state = {key: value for key, value in state.items() if "attention" not in key}
    with pytest.warns(UserWarning, match="no history for .* such as attention"):
        torchfp8.load_scaling_state_dict(model, state)
    del state["up.amax_history"]
    with pytest.raises(ValueError, match=r"up.amax_history is missing"):
        torchfp8.load_scaling_state_dict(model, state)


def with_packed_layers(count):
    """Ten layers and a head. compressed-tensors replaces the forward on each instance."""
    model = named(**{f"layer{index}": 32 for index in range(10)}, lm_head=1024)
    for layer in list(model.values())[:count]:
        layer.forward = torch.sin
    return model


def test_one_warning_when_over_a_fifth_cannot_convert():
    model = with_packed_layers(3)
    with pytest.warns(UserWarning, match="30% of .* layer0: its forward is replaced") as caught:
        torchfp8.convert_to_float8(torchfp8.convert_to_float8(model), "rowwise")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_no_warning_for_a_fifth_or_for_what_the_user_chose():
    torchfp8.convert_to_float8(with_packed_layers(2))
    torchfp8.convert_to_float8(with_packed_layers(5), skip="layer[0-4]")
    torchfp8.convert_to_float8(with_packed_layers(0), filter_fn=lambda _, name: name == "layer9")


def test_stacked_weights_count_towards_the_warning(recwarn):
    model = named(up=32)
    model.stack = nn.Parameter(torch.empty(3, 32, 32))
    converted_copy(model, skip="stack")
    assert not recwarn
    with pytest.warns(UserWarning, match="75% of .* stack: stacks of weights"):
        converted_copy(model)
