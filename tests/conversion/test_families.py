"""Every row of the family table, against transformers' own code."""

import pytest
import torch

import torchfp8

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from family_models import (  # noqa: E402
    FUSED_FAMILIES,
    ONE_OF_EACH_ROW,
    hidden_states,
    step,
    tiny_model,
    token_ids,
)
from support import HIGH_PRECISION, Operators, assert_identical, largest_error  # noqa: E402

from torchfp8._conversion.families import FAMILIES  # noqa: E402


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, lora_dropout=0.1, target_modules=r".*(attn|mlp)\.(?!kv_b)\w+_proj"
    )
    model = peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def padded(model):
    mask = torch.ones_like(token_ids(model.device))
    mask[0, :3] = mask[1, -5:] = 0
    return hidden_states(model, attention_mask=mask) * mask[..., None]


def packed(model):
    positions = torch.arange(16, device=model.device) % torch.tensor(
        [[6], [9]], device=model.device
    )
    return hidden_states(model, position_ids=positions)


def cached(model):
    tokens = token_ids(model.device)
    first = model(tokens[:, :-1], use_cache=True)
    return model(tokens[:, -1:], past_key_values=first.past_key_values).last_hidden_state


def recorded(model):
    output = model(token_ids(model.device), output_hidden_states=True, use_cache=False)
    return torch.cat(output.hidden_states)


USES = {
    "eager": (None, hidden_states),
    "checkpointed": (checkpointed, hidden_states),
    "padding": (None, padded),
    "packed positions": (None, packed),
    "KV cache": (None, cached),
    "output_hidden_states": (None, recorded),
    "LoRA": (with_lora, hidden_states),
}


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_with_exact_gemms_it_is_the_original_in_every_use(device, family):
    row = FAMILIES[family]
    plain, fused = tiny_model(family, device), tiny_model(family, device)
    torchfp8.convert_to_float8(fused, HIGH_PRECISION)
    assert {x.reason for x in torchfp8.summary(fused).fusions} == {None}
    for use, (prepare, forward) in USES.items():
        if prepare is not None:
            prepare(plain), prepare(fused)
        with Operators() as seen:
            actual = step(fused, forward)
        assert largest_error(actual, step(plain, forward)) < 2e-5, use
        assert ("_rope_backward" in seen.names) == bool(row.attention and row.attention.rotates), (
            use
        )
        assert ("_norm_backward" in seen.names) == (row.norm is not None), use
        if prepare is checkpointed:
            plain.gradient_checkpointing_disable(), fused.gradient_checkpointing_disable()


@pytest.mark.parametrize("family", ONE_OF_EACH_ROW)
def test_it_compiles_whole(device, family):
    torch._dynamo.reset()
    model = torchfp8.convert_to_float8(tiny_model(family, device), experts=True)
    backend = "aot_eager" if family in ("llama", "gemma2") else "eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert largest_error(step(compiled), step(model)) < 0.02


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3", "gemma3", "olmo2", "arcee"])
def test_its_error_is_near_that_of_unfused_fp8(device, family, recipe):
    expected = step(tiny_model(family, device))
    fused, unfused = (
        step(torchfp8.convert_to_float8(tiny_model(family, device), recipe, fuse=fuse))
        for fuse in (None, False)
    )
    for ours, theirs, exact in zip(fused, unfused, expected, strict=True):
        assert 1e-3 < largest_error([ours], [exact]) <= 1.3 * largest_error([theirs], [exact])


def test_the_language_model_inside_a_multimodal_one_is_fused():
    import transformers

    text = tiny_model("gemma3").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = torchfp8.convert_to_float8(transformers.Gemma3Model(config))
    with Operators() as seen:
        hidden_states(model)
    assert seen.names.count("_rope_forward") == 1
    assert "SiglipAttention" in {x.shares_in for x in torchfp8.summary(model)}


def test_fuse_false_keeps_the_layers_own_results_and_is_remembered():
    model = torchfp8.convert_to_float8(torchfp8.convert_to_float8(tiny_model()), fuse=False)
    torchfp8.convert_to_float8(model, "rowwise")
    apart = tiny_model()
    for layer in (x for x in apart.modules() if isinstance(x, torch.nn.Linear)):
        torchfp8.convert_to_float8(layer, "rowwise")
    assert_identical(step(model), step(apart))
    assert torchfp8.summary(model).fusions == ()
