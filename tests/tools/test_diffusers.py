"""diffusers' models: which layers convert, and attention's shared casts."""

import copy
import pickle

import pytest
import torch
from support import Reads, assert_identical, converted_copy, reasons, relative_error
from torch import nn

import torchfp8

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
        **HEADS,
    )
    return model, {
        "pooled_projections": torch.randn(2, 32),
        "img_ids": torch.rand(36, 3),
        "txt_ids": torch.zeros(7, 3),
        **conditions(torch.randn(2, 36, 16)),
    }


def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=12,
        num_layers=2,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        **HEADS,
    )
    return model, {
        "pooled_projections": torch.randn(2, 32),
        **conditions(torch.randn(2, 16, 12, 12)),
    }


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2, joint_attention_dim=32, axes_dims_rope=(8, 12, 12), **HEADS
    )
    return model, {"img_shapes": [(1, 6, 6)] * 2, **conditions(torch.randn(2, 36, 64))}


def wan():
    model = diffusers.WanTransformer3DModel(text_dim=32, ffn_dim=128, num_layers=2, **HEADS)
    return model, conditions(torch.randn(2, 16, 1, 12, 12))


def pixart():
    model = diffusers.PixArtTransformer2DModel(
        sample_size=12, num_layers=2, cross_attention_dim=64, caption_channels=32, **HEADS
    )
    return model, conditions(torch.randn(2, 4, 12, 12))


def conditions(latents):
    text, timestep = torch.randn(2, 7, 32), torch.tensor([0.3, 0.8])
    return {"hidden_states": latents, "encoder_hidden_states": text, "timestep": timestep}


def layers_that_see_tokens_in_blocks(model, inputs):
    """Found by running it: a modulation layer gets one row for each sample."""
    found, layers = set(), [x for x in model.named_modules() if isinstance(x[1], nn.Linear)]
    for name, layer in layers:
        layer.register_forward_pre_hook(
            lambda _, args, name=name: found.add(name) if args[0].dim() == 3 else None
        )
    model(**inputs)
    return {name for name in found if name.split(".")[0].endswith("blocks")}


@pytest.mark.parametrize("build", [flux, sd3, qwen_image, wan, pixart])
def test_only_the_blocks_layers_for_tokens_convert(build):
    plain, inputs = build()
    model, whole = converted_copy(plain), converted_copy(plain, filter_fn=lambda *_: True)
    expected, output = plain(**inputs).sample, model(**inputs).sample
    output.square().mean().backward()
    ran = {record.name for record in torchfp8.summary(model) if record.ran}
    assert ran == layers_that_see_tokens_in_blocks(plain, inputs)
    assert (
        0
        < relative_error(output, expected)
        < 0.5 * relative_error(whole(**inputs).sample, expected)
    )


def test_summary_says_why_also_in_a_wrapper_with_lora():
    peft = pytest.importorskip("peft")
    model = flux()[0]
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "linear", "x_embedder"]))
    why = reasons(torchfp8.convert_to_float8(nn.ModuleDict({"normalizing_flow": model})))
    why = {name.removeprefix("normalizing_flow."): reason for name, reason in why.items()}
    assert why["transformer_blocks.0.attn.to_q.base_layer"] is None
    assert "modulates" in why["transformer_blocks.0.norm1.linear.base_layer"]
    assert "embeds" in why["x_embedder.base_layer"]
    assert "output" in why["proj_out"]


def test_blocks_that_are_converted_alone_keep_their_modulation():
    why = reasons(torchfp8.convert_to_float8(flux()[0].single_transformer_blocks))
    assert [name for name, reason in why.items() if reason] == ["0.norm.linear", "1.norm.linear"]


def casts_and_results(model, inputs):
    with Reads() as reads:
        output = model(**inputs).sample
    output.square().mean().backward()
    return reads.casts.total(), [output, *(x.grad for x in model.parameters())]


class OwnProcessor:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, attn, *args, **kwargs):
        return self.inner(attn, *args, **kwargs)


@pytest.mark.parametrize("build", [flux, pixart])
def test_attention_casts_each_input_once_unless_its_processor_is_unknown(build):
    plain, inputs = build()
    model = pickle.loads(pickle.dumps(converted_copy(plain, "rowwise")))
    alone = copy.deepcopy(model)
    alone.set_attn_processor({key: OwnProcessor(x) for key, x in alone.attn_processors.items()})
    shared, results = casts_and_results(model, inputs)
    unshared, expected = casts_and_results(alone, inputs)
    # Flux has six sets of q, k and v. PixArt has two, and two of k and v.
    assert unshared - shared == {flux: 6 * 2, pixart: 2 * 2 + 2}[build]
    assert_identical(results, expected)
    assert any(record.shares_in for record in torchfp8.summary(model))
    assert not any(record.shares_in for record in torchfp8.summary(alone))
