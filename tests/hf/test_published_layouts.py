"""`hf.load` on the layouts that others publish. Each is written here without torchfp8."""

import json
import pickle
import re

import pytest
import torch
from support import assert_identical, relative_error

import torchfp8
from torchfp8 import Float8Tensor, convert_from_float8

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
from safetensors.torch import load_file, save_file  # noqa: E402
from tiny_models import auto_class, tiny, tokens  # noqa: E402

from torchfp8.hf import export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:torchfp8. .* were dequantized")
E4M3 = torch.float8_e4m3fn
TENSOR, ROW, BLOCK, MX = (2**20, 2**20), (1, 2**20), (128, 128), (1, 32)


def compressed(strategy, format="float-quantized", ignore=(), **more):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*router", *ignore],
    }


def fp8(**more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **more}


def quantized(weight, tile, dtype):
    """Codes, scales of `dtype`, and the values that they stand for."""
    rows, columns = map(min, tile, weight.shape)
    amax = torch.nn.functional.max_pool2d(
        weight.float().abs()[None], (rows, columns), ceil_mode=True
    )
    scale = amax[0] / 448
    scale = scale.log2().ceil().exp2() if dtype.itemsize == 1 else scale.to(dtype).float()
    each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    codes = (weight / each).clamp(-448, 448).to(E4M3)
    scale = scale.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scale.to(dtype)
    if tile == TENSOR:  # compressed-tensors, whose scales are bf16, keeps one dimension.
        scale = scale.view(1) if dtype == torch.bfloat16 else scale.squeeze()
    return codes, scale, (codes.float() * each).to(weight.dtype)


def publish(model, directory, config, tile, suffix, dtype=torch.float32, change=dict):
    """Gives the file's tensors, and the same with each FP8 weight's values and no scales."""
    model.save_pretrained(directory)
    values = change({k: x.clone() for k, x in load_file(directory / "model.safetensors").items()})
    tensors = dict(values)
    for key, weight in values.items():
        if not re.search(r"_proj(_with_mqa)?(\.weight)?$", key) or "visual" in key:
            continue
        matrices = [quantized(x, tile, dtype) for x in weight.view(-1, *weight.shape[-2:])]
        parts = [torch.stack(x) if weight.dim() == 3 else x[0] for x in zip(*matrices, strict=True)]
        tensors[key], tensors[key + suffix], values[key] = parts
        if config.get("quant_algo") == "fp8_pb_wo":
            tensors[key + suffix] = parts[1][:, None, :, None]
    save_file({k: x.contiguous() for k, x in tensors.items()}, directory / "model.safetensors")
    settings = json.loads((directory / "config.json").read_text())
    if "producer" in config:
        (directory / "hf_quant_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    else:
        (directory / "config.json").write_text(
            json.dumps(settings | {"quantization_config": config})
        )
    return tensors, values


def holding(model, values):
    """transformers joins the experts, as it does those of a checkpoint in high precision."""
    return type(model).from_pretrained(None, config=model.config, state_dict=values)


def assert_runs_stored(loaded, expected):
    assert_identical(loaded.state_dict(), expected.state_dict())
    stacks = [x for x in loaded.parameters() if x.dim() == 3]
    assert stacks
    assert all(type(x) is Float8Tensor for x in stacks)
    results = []
    for model in (loaded, expected):
        inputs = model.get_input_embeddings()(tokens()).detach().requires_grad_()
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Float8Tensor, "decoded")  # No step dequantizes a weight.
            logits = model(inputs_embeds=inputs).logits
            results.append((logits, *torch.autograd.grad(logits.square().sum(), inputs)))
    assert max(map(relative_error, *results)) < 0.25
    assert all(x.recipe for x in torchfp8.summary(loaded) if ".experts." in x.name)


def assert_exports_the_same(loaded, tensors, directory, scheme, but="^$"):
    export(loaded, directory, scheme=scheme)
    written = {k: x for path in directory.glob("*.safetensors") for k, x in load_file(path).items()}
    for key, x in tensors.items():
        if not re.search(but, key):
            got = written[key].float()
            assert torch.equal(got, x.float().expand_as(got)), key


MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
MXFP8 = compressed("group", "mxfp8-quantized", group_size=32, scale_dtype="torch.uint8")
# The settings, the tile, the scales' suffix and dtype, the scheme that holds the same tensors, and
# whether transformers reads a mixture in that layout without a GPU.
LAYOUTS = {
    "qwen3": (
        fp8(weight_block_size=BLOCK, fmt="e4m3"),
        BLOCK,
        "_scale_inv",
        torch.bfloat16,
        "block",
        True,
    ),
    "minimax": (
        fp8(weight_block_size=BLOCK, fmt="float8_e4m3fn"),
        BLOCK,
        "_scale_inv",
        torch.float32,
        "block",
        True,
    ),
    "e8m0": (fp8(scale_fmt="ue8m0"), BLOCK, "_scale_inv", torch.float8_e8m0fnu, "block", True),
    "mistral": (fp8(weight_block_size=None), TENSOR, "_scale_inv", torch.float32, None, True),
    "static": (
        compressed("tensor", "naive-quantized"),
        TENSOR,
        "_scale",
        torch.bfloat16,
        "row",
        True,
    ),
    "channel": (compressed("channel"), ROW, "_scale", torch.bfloat16, "row", True),
    "mxfp8": (MXFP8, MX, "_scale", torch.uint8, "mx", False),
    "fbgemm": ({"quant_method": "FBGEMM_FP8"}, ROW, "_scale", torch.float32, "row", False),
    "modelopt": (MODELOPT, TENSOR, "_scale", torch.float32, "row", False),
    "modelopt rows": (
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        ROW,
        "_scale",
        torch.float32,
        "row",
        False,
    ),
    "modelopt blocks": ({"quant_algo": "fp8_pb_wo"}, BLOCK, "_scale", torch.float32, None, False),
    "modelopt mx": ({"quant_algo": "MXFP8"}, MX, "_scale", torch.uint8, "mx", False),
    "inline": ({"quant_algo": "FP8"}, TENSOR, "_scale", torch.float32, None, False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixture_keeps_its_bytes_from_file_to_file(layout, tmp_path):
    *written, scheme, transformers_reads = LAYOUTS[layout]
    model = tiny("qwen3_moe", hidden_size=256)
    tensors, values = publish(model, tmp_path, *written)
    assert_runs_stored(loaded := load(tmp_path), holding(model, values))
    if transformers_reads:
        theirs = auto_class("qwen3_moe").from_pretrained(tmp_path)
        theirs(tokens())  # compressed-tensors dequantizes in the first call.
        theirs = {key: x for key, x in theirs.state_dict().items() if "_scale" not in key}
        assert_identical(loaded.state_dict(), theirs)
    if scheme:
        assert_exports_the_same(loaded, tensors, tmp_path / "again", scheme)


def test_load_dequantizes_no_expert_and_saves_them_one_by_one(tmp_path, monkeypatch):
    def with_input_scale(tensors):
        return tensors | {"model.layers.0.mlp.experts.0.up_proj.input_scale": torch.ones(())}

    model = tiny("qwen3_moe")
    _, values = publish(model, tmp_path, *LAYOUTS["modelopt"][:4], change=with_input_scale)
    with monkeypatch.context() as patch:
        patch.delattr(Float8Tensor, "in_high_precision")
        assert not any(load(tmp_path, output_loading_info=True)[1].values())
    load(tmp_path, frozen=False).save_pretrained(tmp_path / "plain")
    saved = load_file(tmp_path / "plain" / "model.safetensors")
    assert with_input_scale(saved).keys() == values.keys()
    assert main(["export", str(tmp_path), str(tmp_path / "again")]) == 1


def test_stacked_transposed_experts(tmp_path):
    def transposed(tensors):
        return {k: x.mT.contiguous() if ".experts." in k else x for k, x in tensors.items()}

    model = tiny("qwen3_vl_moe", hidden_size=384)
    tensors, values = publish(model, tmp_path, *LAYOUTS["minimax"][:4], change=transposed)
    assert_runs_stored(loaded := load(tmp_path), holding(model, values))
    assert_exports_the_same(loaded, tensors, tmp_path / "again", "block")


def test_llama_4s_experts_one_by_one(tmp_path):
    stem = "model.layers.0.feed_forward.experts"

    def one_by_one(tensors):
        stacks = (
            *tensors.pop(f"{stem}.gate_up_proj").mT.chunk(2, 1),
            tensors.pop(f"{stem}.down_proj").mT,
        )
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {
                f"{stem}.{n}.{name}_proj.weight": x.contiguous() for n, x in enumerate(stack)
            }
        return tensors

    model = tiny("llama4_text")
    tensors, _ = publish(model, tmp_path, *LAYOUTS["channel"][:4], change=one_by_one)
    loaded, theirs = load(tmp_path), auto_class("llama4_text").from_pretrained(tmp_path)
    assert relative_error(loaded(tokens()).logits, theirs(tokens()).logits) < 0.2
    theirs = {key: x for key, x in theirs.state_dict().items() if "_scale" not in key}
    assert_identical(one_by_one(dict(loaded.state_dict())), theirs)
    assert type(loaded.get_parameter(f"{stem}.down_proj")) is Float8Tensor
    assert_exports_the_same(loaded, tensors, tmp_path / "again", "row")


def test_deepseeks_half_block_and_draft_layer(tmp_path):
    def with_draft(tensors):
        return tensors | {k.replace("layers.0", "layers.1"): x.clone() for k, x in tensors.items()}

    model = tiny("deepseek_v3")
    tensors, values = publish(model, tmp_path, *LAYOUTS["minimax"][:4], change=with_draft)
    assert_runs_stored(loaded := load(tmp_path), expected := holding(model, values))
    half = loaded.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
    assert (half.shape, half.scale.shape) == ((192, 128), (2, 1))
    # transformers misreads half a block, so that layer and the one fused with it get their values.
    assert_exports_the_same(loaded, tensors, tmp_path / "again", "block", but="(q|kv)_a_proj")
    theirs = auto_class("deepseek_v3").from_pretrained(tmp_path / "again")
    assert_identical(theirs.state_dict(), expected.state_dict())
    assert b"torchfp8" not in pickle.dumps(convert_from_float8(loaded))


def test_blocks_that_would_span_two_matrices_give_values_and_a_warning(tmp_path):
    model = tiny("qwen3_moe", moe_intermediate_size=192)
    _, values = publish(model, tmp_path, *LAYOUTS["minimax"][:4])
    with pytest.warns(UserWarning, match="1 of .* such as model.layers.0.mlp.experts.gate_up_proj"):
        loaded = load(tmp_path)
    expected = holding(model, values)
    assert_identical(loaded.state_dict(), expected.state_dict())
    assert relative_error(loaded(tokens()).logits, expected(tokens()).logits) < 0.2
    assert type(loaded.model.layers[0].mlp.experts.down_proj) is Float8Tensor


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"1.up_proj.weight_scale": torch.zeros(())}, "1.up_proj.weight_scale is not finite"),
        ({"2.up_proj.weight_scale": None}, "2.up_proj.weight_scale or .* is missing"),
        ({"1.up_proj.weight": None}, "expert 1 of model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_load_names_the_expert_that_is_wrong(changes, message, tmp_path):
    tensors, _ = publish(tiny("qwen3_moe"), tmp_path, *LAYOUTS["modelopt"][:4])
    tensors |= {f"model.layers.0.mlp.experts.{key}": x for key, x in changes.items()}
    save_file({k: x for k, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
