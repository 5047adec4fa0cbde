"""Stored weights under transformers and PEFT."""

import copy

import pytest
import torch
from support import assert_identical, gradients, relative_error

import torchfp8
from torchfp8 import Float8Tensor

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from tiny_models import tiny, tokens, with_lora  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torchfp8")


def stored(model, recipe="rowwise", **options):
    return torchfp8.convert_to_float8(model, recipe, store_frozen=True, **options)


def count_stored(model):
    return sum(type(x) is Float8Tensor for x in model.parameters())


def trained_gradients(model, batch):
    model.zero_grad()
    model(batch, labels=batch, use_cache=False).loss.backward()
    return {name: x for name, x in gradients(model).items() if x is not None}


def test_peft_before_or_after_and_checkpointing_agree(device):
    base, batch = tiny(tie_word_embeddings=True).to(device), tokens(device)
    before = with_lora(copy.deepcopy(base))
    after = with_lora(stored(base.requires_grad_(False), fuse=True))
    peft.set_peft_model_state_dict(after, peft.get_peft_model_state_dict(before))
    reference = trained_gradients(copy.deepcopy(before), batch)
    stored(before, fuse=True)
    assert count_stored(before) == count_stored(after) == 7
    expected = trained_gradients(before, batch)
    assert len(expected) == 14
    assert max(relative_error(expected[name], reference[name]) for name in reference) < 0.35
    assert_identical(trained_gradients(after, batch), expected)
    after.train().gradient_checkpointing_enable()
    assert_identical(trained_gradients(after, batch), expected)


@pytest.mark.parametrize(("safe", "dora"), [(False, False), (True, False), (False, True)])
def test_merging_keeps_the_adapter(device, safe, dora, tmp_path):
    model = stored(with_lora(tiny(dtype=torch.float32).to(device), use_dora=dora))
    name = "model.layers.0.mlp.up_proj.weight"
    base = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.clone()
    exact = torchfp8.convert_from_float8(copy.deepcopy(model)).merge_and_unload()
    merged = model.merge_and_unload(safe_merge=safe)
    assert count_stored(merged) == 7
    wanted, got = (each.get_parameter(name) - base for each in (exact, merged))
    assert ((wanted * got).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.05)

    generated = merged.generate(tokens(device), max_new_tokens=3, do_sample=False)
    assert generated.shape == (2, 19)
    merged.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_identical(reloaded.state_dict(), merged.cpu().state_dict())


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_transposed_weight_is_stored_as_it_is_multiplied(device, recipe):
    config = transformers.GPT2Config(vocab_size=40, n_embd=48, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(device).eval().requires_grad_(False)
    expected = torchfp8.convert_to_float8(copy.deepcopy(model), recipe)(tokens(device)).logits
    original = model.state_dict()["transformer.h.0.mlp.c_fc.weight"].cpu()
    assert count_stored(stored(model, recipe)) == 4
    assert_identical(model(tokens(device)).logits, expected)
    assert relative_error(model.state_dict()["transformer.h.0.mlp.c_fc.weight"], original) < 0.04
    torch._dynamo.reset()
    mlp, x = model.transformer.h[0].mlp, torch.randn(5, 48, device=device)
    assert_identical(torch.compile(mlp, backend="aot_eager", fullgraph=True)(x), mlp(x))


def test_accelerate_can_move_a_stored_weight():
    accelerate = pytest.importorskip("accelerate")
    layer = stored(torch.nn.Linear(32, 32).requires_grad_(False))
    accelerate.utils.set_module_tensor_to_device(layer, "weight", "meta")
    assert (type(layer.weight), layer.weight.is_meta) == (Float8Tensor, True)
