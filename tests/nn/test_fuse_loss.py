"""fuse_loss=True against the same transformers model without it."""

import ast
import contextlib
import copy
import functools
import inspect
import json
import operator
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torchfp8
from torchfp8._conversion import families

transformers = pytest.importorskip("transformers")

CLASSES = 99
SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
# One for each way in which the known forwards differ.
VARIANTS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},  # Tied.
    "phi": {},  # A bias.
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "dropout": 0.0},  # contiguous().
    "bloom": {},  # It builds its own tuples.
}


def build(kind="llama", device="cpu"):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **VARIANTS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        nn.init.normal_(model.lm_head.bias)
    return model.to(device).train()


def fuse_only(model):
    """Fuses the loss and converts no layer, so that results can be compared closely."""
    with pytest.warns(UserWarning, match="No layer"):
        return torchfp8.convert_to_float8(
            model, filter_fn=lambda *_: False, fuse_loss=True, experts=False
        )


def batch(device="cpu", length=9):
    tokens = torch.randint(2, CLASSES, (2, length), device=device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def loss_and_gradients(model, **inputs):
    loss = model(**inputs)[0]
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_same_training(model, reference, **inputs):
    actual, expected = (loss_and_gradients(each, **inputs) for each in (model, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", VARIANTS)
def test_training_gives_the_models_own_loss_and_no_logits(device, kind):
    reference, inputs = build(kind, device), batch(device)
    model = fuse_only(copy.deepcopy(reference))
    assert_same_training(model, reference, **inputs)
    assert_same_training(model, reference, **inputs, num_items_in_batch=torch.tensor(40))
    output, expected = model(**inputs), reference(**inputs)
    assert output.logits is None
    assert type(output) is type(expected)
    assert list(output) == [name for name in expected if name != "logits"]
    as_tuple = model(**inputs, return_dict=False)
    assert len(as_tuple) == len(output)
    assert as_tuple[0] == output.loss


def test_a_multimodal_model_gives_its_own_loss():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 16},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2},
        mm_tokens_per_image=1,
        image_token_index=1,
    )
    reference, inputs = transformers.Gemma3ForConditionalGeneration(config).train(), batch()
    model = fuse_only(copy.deepcopy(reference))
    inputs["input_ids"][:, 0] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    inputs["pixel_values"] = torch.randn(2, 3, 4, 4)
    output = model(**inputs)
    assert output.logits is None
    torch.testing.assert_close(output.loss, reference(**inputs).loss)


def test_each_argument_of_the_loss_is_honoured():
    reference, inputs = build(), batch()
    model, labels = fuse_only(copy.deepcopy(reference)), inputs["input_ids"]
    for options in (
        {"num_items_in_batch": 7},
        {"shift_labels": labels.flip(1)},
        {"labels": labels, "ignore_index": int(labels[0, 3])},
        {"labels": labels[:, -4:], "logits_to_keep": 4},
        {"labels": labels[:, :2], "logits_to_keep": torch.tensor([5, 1])},
    ):
        assert_same_training(model, reference, **inputs | options)
    assert model(labels, None, None, None, None, labels).logits is None


def test_evaluation_and_generation_keep_their_logits():
    reference, inputs = build(), batch()
    model, tokens = fuse_only(copy.deepcopy(reference)), inputs["input_ids"]
    assert torch.equal(model(tokens).logits, reference(tokens).logits)
    assert torch.equal(model.eval()(**inputs).logits, reference(**inputs).logits)
    assert torch.equal(*(each.generate(tokens, max_new_tokens=2) for each in (model, reference)))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed"])
def test_the_head_is_fp8_only_if_it_was_converted(device, recipe):
    model, inputs = build(device=device), batch(device)
    hidden = model.model(inputs["input_ids"])[0]
    labels = nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    high, low = (
        torchfp8.linear_cross_entropy(hidden, model.lm_head.weight, labels, recipe=each)
        for each in (None, recipe)
    )
    assert fuse_only(model)(**inputs).loss == high != low
    torchfp8.convert_to_float8(model, recipe, filter_fn=lambda _, x: x == "lm_head", fuse_loss=True)
    assert model(**inputs).loss == low
    assert model.lm_head.recipe.history is None
    with torchfp8.autocast(enabled=False):
        assert model(**inputs).loss == high


def test_the_model_keeps_its_name_and_signature_and_can_be_copied_and_restored(tmp_path):
    model, inputs = build(), batch()
    original, head = type(model), type(model.lm_head)
    torchfp8.convert_to_float8(model, filter_fn=lambda *_: True, fuse=True, fuse_loss=True)
    assert str(type(model)) == str(original)
    assert inspect.signature(type(model).forward) == inspect.signature(original.forward)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        original.__name__
    ]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output = twin(**inputs)
        assert output.logits is None
        assert output.loss == model(**inputs).loss
        assert torchfp8.convert_from_float8(twin)(**inputs).logits is not None
    torchfp8.convert_from_float8(model)
    assert type(model) is original
    assert type(model.lm_head) is head


@pytest.mark.parametrize("kind", ["gemma2", "llama"])
def test_a_compiled_model_is_one_graph_with_the_fused_loss(kind):
    model, inputs = build(kind), batch()
    torchfp8.convert_to_float8(model, filter_fn=lambda *_: True, fuse_loss=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(**inputs, use_cache=False).logits is None
    assert_same_training(compiled, model, **inputs, use_cache=False)


@pytest.mark.parametrize("convert_first", [False, True])
def test_peft_wraps_a_fused_model_either_way_round(convert_first):
    peft = pytest.importorskip("peft")
    config = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False}
    base, inputs = build(), batch()
    reference = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
    model = peft.get_peft_model(
        fuse_only(base) if convert_first else base, peft.LoraConfig(**config)
    )
    model.load_state_dict(reference.state_dict())
    assert (model if convert_first else fuse_only(model))(**inputs).logits is None
    assert_same_training(model, reference, **inputs)


def add_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def patch_forward(model):
    model.lm_head.forward = lambda x: 2 * x @ model.lm_head.weight.t()


@pytest.mark.filterwarnings("ignore:No layer")
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_lora, "its head is a peft"),
        (patch_forward, "replaced on the instance"),
        (lambda m: m.lm_head.register_forward_hook(lambda _, x, y: 2 * y), "has a hook"),
        (
            lambda m: setattr(m, "loss_function", lambda logits, **_: logits.std()),
            "own loss_function",
        ),
    ],
)
def test_a_changed_head_or_loss_runs_its_own_code_with_a_warning(change, reason, convert_first):
    reference = build()
    model = fuse_only(copy.deepcopy(reference)) if convert_first else copy.deepcopy(reference)
    change(model)
    change(reference)
    warns = pytest.warns(UserWarning, match=f"fuse_loss leaves LlamaForCausalLM.*{reason}")
    if not convert_first:
        with warns:
            torchfp8.convert_to_float8(model, filter_fn=lambda *_: False, fuse_loss=True)
    with warns if convert_first else contextlib.nullcontext():
        assert_same_training(model, reference, **batch())


def test_a_compiled_model_warns_too():
    model = fuse_only(build())
    model.lm_head.register_forward_hook(lambda _, x, y: 2 * y)
    torch.compiler.reset()
    compiled, inputs = torch.compile(model, backend="eager", fullgraph=True), batch()
    with pytest.warns(UserWarning, match="has a hook"):
        logits = compiled(**inputs, use_cache=False).logits
    torch.testing.assert_close(logits, model(inputs["input_ids"]).logits)


def test_an_unknown_model_is_left_alone_with_a_warning():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            return output.loss + output.logits.square().mean()

    class Renamed(transformers.LlamaForCausalLM):
        pass

    model = Penalised(build().config)
    with pytest.warns(UserWarning, match="leaves Penalised.*does not know"):
        assert type(torchfp8.convert_to_float8(model, fuse_loss=True)) is Penalised
    with pytest.warns(UserWarning, match="no transformers model.*linear_cross_entropy"):
        torchfp8.convert_to_float8(nn.Linear(16, 16), fuse_loss=True)
    inherits = torchfp8.convert_to_float8(Renamed(model.config), fuse_loss=True)
    assert inherits(**batch()).logits is None


def installed_forwards():
    """Parsed, since importing them all would take half a minute."""
    for name in (name for name, row in families.FAMILIES.items() if row.fuses_loss):
        path = Path(transformers.__file__).parent / f"models/{name}/modeling_{name}.py"
        sources = re.findall(
            r"^class (\w+)(\(.*?)(?=^[a-z@_]|\Z)", path.read_text("utf-8"), re.M | re.S
        )
        found = [x for x in sources if families.is_language_model(type(x[0], (), {}))]
        assert found, name
        for cls, source in found:
            body = ast.parse(f"class {cls}{source}").body[0].body
            yield cls, next(x for x in body if getattr(x, "name", "") == "forward")


def test_the_known_forwards_do_only_what_can_be_deferred():
    allowed = re.compile(
        r"logits = self\.lm_head\(.*\)(\.contiguous\(\)| \* [\w.]+)?"
        r"|logits = (logits [*/] [\w.]+|torch\.tanh\(logits\))"
        r"|loss = self\.loss_function\((logits=)?logits, (labels=)?labels, .*\)"
        r"|output = \(logits,\) \+ \w+\[1:\]"
        r"|return \w+\(loss=loss, (aux_loss=aux_loss, )?logits=logits, .*\)"
    )
    forwards = dict(installed_forwards())
    assert len(forwards) > 60
    for name, forward in forwards.items():
        decorators = {ast.unparse(x).partition("(")[0] for x in forward.decorator_list}
        assert decorators <= {
            "can_return_tuple",
            "auto_docstring",
            "merge_with_config_defaults",
            "deprecate_kwarg",
        }
        code = "\n".join(map(ast.unparse, forward.body[bool(ast.get_docstring(forward)) :]))
        assert "self.loss_function(" in code
        assert not re.search(r"\bself\b(?!\.)|super\(", code), name
        for line in code.replace("lm_logits", "logits").splitlines():
            if re.search(r"\b(logits|lm_head)\b", line):
                assert allowed.fullmatch(line.strip()), (name, line)


def test_a_later_conversion_leaves_the_loss_fused():
    model = torchfp8.convert_to_float8(build(), fuse_loss=True)
    torchfp8.convert_to_float8(model, "rowwise", filter_fn=lambda _, name: "mlp" in name)
    assert model(**batch()).logits is None


@pytest.mark.parametrize("when", ["before", "after", "after compiling"])
@pytest.mark.parametrize(
    "name", ["ForCausalLMLoss", "fixed_cross_entropy", "nn.functional.cross_entropy"]
)
def test_a_patched_loss_is_the_one_that_runs(monkeypatch, name, when):
    losses, model, inputs = transformers.loss.loss_utils, build(), batch() | {"use_cache": False}
    stock = operator.attrgetter(name)(losses)
    patched = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs).clamp(min=50))
    if when != "before":
        fuse_only(model)
    if when == "after compiling":
        torch.compiler.reset()
        model = torch.compile(model, backend="eager")
        assert model(**inputs).logits is None
    monkeypatch.setattr(f"{losses.__name__}.{name}", patched)
    monkeypatch.setitem(losses.LOSS_MAPPING, "ForCausalLM", losses.ForCausalLMLoss)
    with pytest.warns(UserWarning, match="is patched"):
        loss = (fuse_only(model) if when == "before" else model)(**inputs).loss
    assert loss == 50


def test_a_forward_that_is_patched_later_gets_its_logits(monkeypatch):
    cls = type(model := build())
    stock = cls.forward
    fuse_only(model)
    monkeypatch.setattr(cls, "forward", lambda *args, **kw: stock(*args, **kw).logits.logsumexp(-1))
    with pytest.warns(UserWarning, match="forward is patched"):
        assert model(**batch()).shape == batch()["labels"].shape


@pytest.mark.parametrize("compiles", [False, True])
def test_summary_says_whether_the_fused_loss_ran(compiles):
    model, inputs = torchfp8.convert_to_float8(build(), fuse_loss=True), batch()
    torch.compiler.reset()
    forward = torch.compile(model, backend="eager") if compiles else model
    forward(inputs["input_ids"], use_cache=False).logits.sum().backward()
    assert "other code computed the loss" in torchfp8.summary(model)[-1].notes[0]
    forward(**inputs, use_cache=False).loss.backward()
    assert torchfp8.summary(model)[-1].notes == ("fused with the loss",)
