"""Models that were written elsewhere, built from small configs."""

import copy
import pickle

import pytest
import torch
from support import (
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    converted_names,
    fp8_linear,
    reasons,
)
from torch import nn

import torchfp8

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
MLP = {"intermediate_size": 48}
# Each family's class, its config, and how many of its layers convert.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**TEXT, **MLP}, 7),
    "gpt2": ("GPT2LMHeadModel", {**TEXT, "n_positions": 32}, 4),
    "bert": ("BertForMaskedLM", {**TEXT, **MLP}, 7),
    "falcon": ("FalconForCausalLM", {**TEXT, "bias": True}, 4),
    "vit": ("ViTForImageClassification", {**SIZES, **MLP, "image_size": 8, "patch_size": 4}, 6),
    "mixtral": ("MixtralForCausalLM", {**TEXT, **MLP, "num_key_value_heads": 2}, 6),
}


def build(family, device):
    name, options, _ = FAMILIES[family]
    cls = getattr(transformers, name)
    return cls(cls.config_class(**options)).to(device).eval()


def batch(family, device):
    if family == "vit":
        labels = torch.tensor([0, 1], device=device)
        return {"pixel_values": torch.randn(2, 3, 8, 8, device=device), "labels": labels}
    tokens = torch.randint(3, 64, (2, 12), device=device)
    return {"input_ids": tokens, "labels": tokens}


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_shown_as_converted_runs_in_fp8(device, family):
    plain, inputs = build(family, device), batch(family, device)
    model = converted_copy(plain)
    with torchfp8.monitor(model) as report:
        output = model(**inputs)
        output.loss.backward()
    expected = plain(**inputs)
    expected.loss.backward()
    assert len(converted_names(model)) == FAMILIES[family][2]
    assert len(report) == 3 * len(converted_names(model))
    assert_fp8_rounding_of(output.logits, expected.logits)
    assert_fp8_rounding_of(flat_gradient(model), flat_gradient(plain), limit=0.2)
    torchfp8.convert_to_float8(model, filter_fn=lambda module, name: True)
    model(**inputs)
    assert (torchfp8.summary(model).fp8_share == 1) == (family != "mixtral")


@pytest.mark.parametrize("family", FAMILIES)
def test_saving_and_restoring(device, family, tmp_path):
    plain, inputs = build(family, device), batch(family, device)
    model = converted_copy(plain, "delayed")
    plain.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "converted")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "converted" / file.name).read_bytes() == file.read_bytes()
    assert_identical(pickle.loads(pickle.dumps(model))(**inputs).logits, model(**inputs).logits)
    torchfp8.convert_from_float8(model)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert_identical(model(**inputs).logits, plain(**inputs).logits)


def test_conv1d_is_a_linear_with_a_transposed_weight(device):
    layer = transformers.pytorch_utils.Conv1D(48, 32).to(device)
    nn.init.normal_(layer.bias)
    torchfp8.convert_to_float8(layer, "rowwise")
    x = torch.randn(2, 5, 32, device=device)
    output = layer(x=x)
    expected = fp8_linear(x, layer.weight.t().contiguous(), layer.bias, "rowwise")
    assert_identical(output, expected)
    assert_identical(
        *(torch.autograd.grad(y.square().sum(), layer.weight) for y in (output, expected))
    )
    assert torchfp8.summary(layer)[0].shape == (48, 32)
    assert repr(layer) == "Float8Conv1D(nf=48, nx=32, recipe=rowwise)"


def test_falcon_keeps_its_dtype_under_autocast(device):
    plain = build("falcon", device).transformer.h[0].mlp.dense_h_to_4h
    x = torch.randn(4, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_fp8_rounding_of(converted_copy(plain)(x), plain(x))


@pytest.mark.parametrize("converts", [None, False])
def test_mixtrals_experts_count_in_the_share(converts):
    summary = torchfp8.summary(converted_copy(build("mixtral", "cpu"), experts=converts))
    attention_and_head, experts, router = 4 * 32 * 32 + 64 * 32, 8 * 3 * 32 * 48, 8 * 32
    assert summary.fp8_weights == attention_and_head - 64 * 32 + experts * (converts is None)
    assert summary.matrix_weights == attention_and_head + experts + router


def test_a_router_keeps_its_forward(device):
    llama4 = pytest.importorskip("transformers.models.llama4.modeling_llama4")
    config = transformers.Llama4TextConfig(hidden_size=32, num_local_experts=16)
    router = torchfp8.convert_to_float8(
        llama4.Llama4Router(config).to(device), filter_fn=lambda module, name: True
    )
    x = torch.randn(4, 32, device=device)
    scores, logits = router(x)
    assert_identical(logits, fp8_linear(x, router.weight))
    assert scores.count_nonzero() == 4


def test_mambas_uncalled_projection_is_skipped(device):
    config = transformers.MambaConfig(**TEXT, time_step_rank=16)
    model = converted_copy(transformers.MambaModel(config).to(device))
    with torchfp8.monitor(model) as report:
        model(torch.tensor([[5, 6]], device=device))
    assert report.uncalled == []
    assert "reads its weight" in reasons(model)["layers.0.mixer.dt_proj"]


def test_generate(device):
    model, prompt = converted_copy(build("gpt2", device)), torch.tensor([[5, 6]], device=device)
    tokens = model.generate(prompt, max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
    assert tokens.shape == (1, 5)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_the_trainer_learns_and_saves_a_plain_model(device, recipe, tmp_path):
    pytest.importorskip("accelerate")
    model, inputs = converted_copy(build("llama", device), recipe), batch("llama", device)
    before = model(**inputs).loss
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=8,
        learning_rate=1e-2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=True,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in inputs["input_ids"].tolist()]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    reloaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-8").to(device)
    assert_identical(reloaded.state_dict(), model.state_dict())
    assert reloaded(**inputs).loss < before - 0.5
    assert len(converted_names(model)) == 7


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("convert_first", [False, True])
def test_lora(device, family, convert_first):
    peft = pytest.importorskip("peft")
    base, inputs = build(family, device), batch(family, device)
    if convert_first:
        torchfp8.convert_to_float8(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    if not convert_first:
        torchfp8.convert_to_float8(model)
    assert len(converted_names(model)) == FAMILIES[family][2]
    left = {reason for name, reason in reasons(model).items() if "lm_head" not in name}
    assert left == {None, "it is a PEFT adapter matrix"}

    start = copy.deepcopy(model.state_dict())
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(5):
        losses.append(model(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1
    for name, value in model.state_dict().items():
        assert torch.equal(value, start[name]) == ("lora_" not in name)
    adapted = model(**inputs).logits
    assert_fp8_rounding_of(model.merge_and_unload()(**inputs).logits, adapted)


def test_other_adapters_are_skipped_but_saved_modules_convert():
    peft = pytest.importorskip("peft")
    config = peft.PeanutConfig(r=16, target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = torchfp8.convert_to_float8(peft.get_peft_model(build("llama", "cpu"), config))
    adapters = [reason for name, reason in reasons(model).items() if "peanut" in name]
    assert adapters
    assert all(adapters)
    assert any(name.endswith("o_proj.modules_to_save.default") for name in converted_names(model))


def test_a_head_that_the_fused_loss_multiplies_has_run():
    model = converted_copy(build("llama", "cpu").train(), filter_fn=lambda *_: True, fuse_loss=True)
    model(**batch("llama", "cpu"))
    summary = torchfp8.summary(model)
    assert (summary.fp8_share, summary[-1].notes) == (1, ("fused with the loss",))
