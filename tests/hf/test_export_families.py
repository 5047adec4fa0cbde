"""What others read of an export, on mixtures and multimodal models."""

import json

import pytest
import torch
from support import assert_identical, relative_error

import torchfp8

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
from compressed_tensors.quantization import disable_quantization  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from tiny_models import auto_class, tiny, tokens, with_lora  # noqa: E402

from torchfp8.hf import export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402
from torchfp8.hf._keys import Keys  # noqa: E402
from torchfp8.hf._layouts import left_out_in  # noqa: E402

RECIPES = {"block": "blockwise", "row": "rowwise", "mx": "mxfp8"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
JOINED = "encoder.layers.0.attn.Wqkv.weight"
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|the scheme)")


def tensors_in(directory, index="model.safetensors.index.json"):
    """All that the index's files hold, as vLLM reads them."""
    names = set(json.loads((directory / index).read_text())["weight_map"].values())
    return {key: x for name in names for key, x in load_file(directory / name).items()}


def as_bytes(directory):
    return {key: x.flatten().view(torch.uint8) for key, x in tensors_in(directory).items()}


def expert_dtypes(directory):
    tensors = tensors_in(directory).items()
    return {x.dtype for k, x in tensors if ".experts." in k and k.endswith(("weight", "proj"))}


def even_gpt_oss(**settings):
    """Its experts have no rows as small as `tiny` gives them."""
    model = tiny("gpt_oss", **settings)
    for name in STACKS:
        stack = model.model.layers[0].mlp.get_parameter(name)
        stack.data.copy_(torch.randn(stack.shape) * 0.024)  # Drawn as bf16, they would crowd.
    return model


def nomic_bert():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(**sizes, num_hidden_layers=1, vocab_size=128)
    return transformers.AutoModel.from_config(config).eval()


def served_logits(auto, directory):
    model, info = auto.from_pretrained(directory, output_loading_info=True)
    assert not info["missing_keys"]
    assert not [key for key in info["unexpected_keys"] if "visual" not in key]
    model.apply(disable_quantization)  # Else compressed-tensors rounds the activations.
    return model(input_ids=tokens()).logits


@pytest.mark.parametrize("scheme", RECIPES)
@pytest.mark.parametrize(
    "family", ["gemma3", "llava", "qwen2_5_vl", "qwen3_5", "llama4_text", "gpt_oss"]
)
def test_transformers_runs_an_export(family, scheme, tmp_path):
    model = even_gpt_oss() if family == "gpt_oss" else tiny(family)
    export(model, tmp_path, scheme=scheme)
    expected = load(tmp_path, frozen=False)(input_ids=tokens()).logits
    assert 0 < relative_error(expected, model(input_ids=tokens()).logits) < 0.2
    assert relative_error(served_logits(auto_class(family), tmp_path), expected) < 0.002
    if family == "qwen3_5":
        assert_identical(served_logits(transformers.AutoModelForCausalLM, tmp_path), expected)


@pytest.mark.parametrize("scheme", RECIPES)
def test_layers_that_a_checkpoint_joins_are_fp8_only_where_scales_are_split_too(scheme, tmp_path):
    export(model := nomic_bert(), tmp_path, scheme=scheme)
    tensors = tensors_in(tmp_path)
    assert tensors[JOINED].itemsize == (1 if scheme == "row" else 4)
    assert tensors["encoder.layers.0.attn.out_proj.weight"].dtype == torch.float8_e4m3fn
    are_listed = {f"layers.0.self_attn.{x}_proj" in left_out_in(tmp_path) for x in "qkv"}
    assert are_listed == {scheme != "row"}
    expected = model(tokens()).last_hidden_state
    for loaded in (load(tmp_path, frozen=False), transformers.AutoModel.from_pretrained(tmp_path)):
        assert relative_error(loaded(tokens()).last_hidden_state, expected) < 0.1


@pytest.mark.filterwarnings("error:torchfp8.*dequantized")
def test_a_joined_tensor_keeps_its_bytes_through_export_and_load(tmp_path):
    """Each part has a scale of its own that is no power of two, so a second cast would show."""
    model = torchfp8.convert_to_float8(nomic_bert().requires_grad_(False), store_frozen=True)
    export(model, tmp_path / "a", scheme="row")
    export(loaded := load(tmp_path / "a"), tmp_path / "b", scheme="row")
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))
    assert tensors_in(tmp_path / "b")[JOINED].dtype == torch.float8_e4m3fn
    assert isinstance(loaded.layers[0].self_attn.k_proj.weight, torchfp8.Float8Tensor)
    expected = torchfp8.convert_from_float8(model).state_dict()
    assert_identical(load(tmp_path / "b", frozen=False).state_dict(), expected)
    torchfp8.convert_from_float8(loaded).save_pretrained(tmp_path / "wide")
    assert JOINED in load_file(tmp_path / "wide" / "model.safetensors")


def test_a_joined_tensor_is_not_fp8_if_a_part_is_skipped(tmp_path):
    export(torchfp8.convert_to_float8(nomic_bert(), skip="v_proj"), tmp_path, scheme="row")
    assert tensors_in(tmp_path)[JOINED].dtype == torch.float32


def test_an_adapter_on_one_part_of_a_joined_tensor_leaves_the_others_bytes(tmp_path):
    peft = pytest.importorskip("peft")
    base = torchfp8.convert_to_float8(nomic_bert().requires_grad_(False), store_frozen=True)
    export(base, tmp_path / "a", scheme="row")
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    export(peft.get_peft_model(base, config), tmp_path / "b", scheme="row")
    before, after = (as_bytes(tmp_path / x)[JOINED].chunk(3) for x in "ab")
    assert list(map(torch.equal, before, after)) == [True, False, True]


@pytest.mark.filterwarnings("ignore:torchfp8")
@pytest.mark.parametrize("scheme", RECIPES)
def test_tensors_of_different_modules_may_share_keys(scheme, tmp_path):
    """ERNIE's text and vision experts are one list in a checkpoint."""
    text = {"hidden_size": 256, "intermediate_size": 32, "vocab_size": 128, "pad_token_id": 0}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"mlp_layer_types": ["sparse"], "moe_intermediate_size": [256, 128]}
    text |= {"moe_num_experts": 2, "moe_k": 1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "ernie4_5_vl_moe", text_config=text, vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    export(model, tmp_path / "a", scheme=scheme)
    loaded = load(tmp_path / "a", frozen=False)
    stacks = {name: x for name, x in model.named_parameters() if x.dim() == 3}
    errors = [relative_error(loaded.get_parameter(name), x) for name, x in stacks.items()]
    assert len(errors) == 4
    assert 0 < min(errors) <= max(errors) < 0.04
    model.save_pretrained(tmp_path / "source")
    main(["export", str(tmp_path / "source"), str(tmp_path / "b"), "--scheme", scheme])
    export(frozen := load(tmp_path / "a"), tmp_path / "c", scheme=scheme)
    assert all(isinstance(frozen.get_parameter(name), torchfp8.Float8Tensor) for name in stacks)
    for other in "bc":
        assert_identical(as_bytes(tmp_path / other), as_bytes(tmp_path / "a"))


def test_a_stored_weight_that_is_rounded_again_is_warned_of(tmp_path, monkeypatch):
    """As when a checkpoint interleaves the rows of a stack's blocks."""
    monkeypatch.setattr("torchfp8.hf._formats.regrouped", lambda *_: None)
    model = torchfp8.convert_to_float8(nomic_bert().requires_grad_(False), store_frozen=True)
    with pytest.warns(UserWarning, match="a second time"):
        export(model, tmp_path, scheme="row")


def test_keys_whose_renaming_depends_on_other_keys(tmp_path):
    """Kimi's vision layers have fc1 and fc2, which a checkpoint calls fc0 and fc1."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=sizes | {"model_type": "llama", "vocab_size": 128},
        vision_config=sizes | {"pos_emb_height": 4, "pos_emb_width": 4},
        projection_hidden_size=64,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    export(model, tmp_path / "a", scheme="row")
    model.save_pretrained(tmp_path / "source")
    saved = load_file(tmp_path / "source" / "model.safetensors")
    assert {key.removesuffix("_scale") for key in tensors_in(tmp_path / "a")} == saved.keys()
    shapes = {key: tuple(saved[key].shape) for key in sorted(saved, reverse=True)}
    names = Keys(model, shapes).names
    assert names["vision_tower.encoder.blocks.0.mlp.fc1.weight"].endswith("fc2.weight")
    export(load(tmp_path / "a"), tmp_path / "b", scheme="row")
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_multimodal_model_with_scales_that_its_dtype_cannot_hold_runs(dtype, tmp_path):
    model = tiny("llava", dtype).requires_grad_(False)
    torchfp8.convert_to_float8(model, store_frozen=True)
    export(model, tmp_path / "a", scheme="row")
    expected = torchfp8.convert_from_float8(model)(input_ids=tokens()).logits
    assert relative_error(served_logits(auto_class("llava"), tmp_path / "a"), expected) < 0.02
    assert_identical(load(tmp_path / "a", frozen=False)(input_ids=tokens()).logits, expected)
    export(load(tmp_path / "a"), tmp_path / "b", scheme="row")
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))


@pytest.mark.parametrize("scheme", RECIPES)
def test_whole_stacks_have_scales_on_request_and_then_keep_them(scheme, tmp_path):
    model = tiny("gpt_oss")
    with pytest.warns(UserWarning, match="stacked_experts=True"):
        export(model, tmp_path / "wide", scheme=scheme, stacked_experts=False)
    export(model, tmp_path / "a", scheme=scheme, stacked_experts=True)
    assert expert_dtypes(tmp_path / "wide") == {torch.bfloat16}
    assert expert_dtypes(tmp_path / "a") == {torch.float8_e4m3fn}
    loaded = load(tmp_path / "a")
    torchfp8.convert_to_float8(
        model.requires_grad_(False), RECIPES[scheme], experts=True, store_frozen=True
    )
    assert_identical(loaded(tokens()).logits, model(tokens()).logits)
    with pytest.warns(UserWarning, match="stacked_experts=False"):
        export(loaded, tmp_path / "b", scheme=scheme)
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))


@pytest.mark.filterwarnings("error:torchfp8.*(dequantized|stacks)")
@pytest.mark.parametrize(
    ("scheme", "width"), [("block", 128), ("block", 72), ("row", 96), ("mx", 128)]
)
def test_gpt_osss_stacks_are_fp8_that_needs_no_scales(scheme, width, tmp_path):
    (model := even_gpt_oss(intermediate_size=width)).save_pretrained(tmp_path / "source")
    export(model, tmp_path / "a", scheme=scheme)
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "b"), "--scheme", scheme]) == 0
    assert expert_dtypes(tmp_path / "a") == {torch.float8_e4m3fn}
    assert not [key for key in tensors_in(tmp_path / "a") if ".experts." in key and "scale" in key]
    loaded, served = load(tmp_path / "a"), auto_class("gpt_oss").from_pretrained(tmp_path / "a")
    rows = [row for row in torchfp8.summary(loaded) if row.recipe]
    recipes = {("experts" in row.name, row.recipe) for row in rows}
    assert recipes == {(True, "rowwise"), (False, RECIPES[scheme])}
    for name in (name for name, _ in model.named_parameters() if name.endswith(tuple(STACKS))):
        expected = model.get_parameter(name).detach().to(torch.float8_e4m3fn).bfloat16()
        stored = loaded.get_parameter(name)
        assert isinstance(stored, torchfp8.Float8Tensor)
        assert_identical([stored.dequantize(), served.get_parameter(name)], [expected] * 2)
    logits = (each(input_ids=tokens()).logits for each in (loaded, model))
    assert relative_error(*logits) < 0.25
    export(loaded, tmp_path / "c", scheme=scheme)
    assert_identical([as_bytes(tmp_path / x) for x in "bc"], [as_bytes(tmp_path / "a")] * 2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.mul_(0.55),
        lambda x: x[0, 0].fill_(450),
        lambda x: x[3].mul_(0.1),
        lambda x: x[:, 3].mul_(0.1),
    ],
)
def test_a_stack_with_an_expert_that_needs_scales_stays_in_high_precision(spoil, tmp_path):
    experts = (model := even_gpt_oss()).model.layers[0].mlp.experts
    spoil(experts.down_proj.data[2])
    with pytest.warns(UserWarning, match="too small or too large"):
        export(model, tmp_path)
    assert expert_dtypes(tmp_path) == {torch.float8_e4m3fn, torch.bfloat16}
    loaded = load(tmp_path)
    assert_identical(loaded.model.layers[0].mlp.experts.down_proj.data, experts.down_proj.data)
    assert loaded(tokens()).logits.isfinite().all()


def test_a_stack_that_has_lost_its_scales_is_refused(tmp_path):
    export(tiny("gpt_oss"), tmp_path / "scaled", stacked_experts=True)
    export(even_gpt_oss(), tmp_path / "a")
    (tmp_path / "scaled" / "config.json").replace(tmp_path / "a" / "config.json")
    with pytest.raises(ValueError, match="down_proj, but its scales are not there"):
        load(tmp_path / "a")


@pytest.mark.parametrize("family", ["llama4_text", "qwen3_5_moe"])
def test_the_command_parts_whole_stacks_as_export_does(family, tmp_path):
    (model := tiny(family)).save_pretrained(tmp_path / "source", save_original_format=False)
    export(model, tmp_path / "a", scheme="row")
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "b"), "--scheme", "row"]) == 0
    assert expert_dtypes(tmp_path / "b") == {torch.float8_e4m3fn}
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))


@pytest.mark.parametrize(
    ("family", "scheme", "choice"),
    [
        ("mixtral", "block", {"experts": True, "skip": "experts"}),
        ("qwen3_moe", "row", {"experts": False}),
        ("llama4_text", "row", {"experts": False}),
    ],
)
def test_skipped_experts_stay_in_high_precision(family, scheme, choice, tmp_path):
    model = torchfp8.convert_to_float8(tiny(family), RECIPES[scheme], **choice)
    export(model, tmp_path / "a", scheme=scheme)
    assert expert_dtypes(tmp_path / "a") == {torch.bfloat16}
    assert_identical((loaded := load(tmp_path / "a"))(tokens()).logits, model(tokens()).logits)
    export(loaded, tmp_path / "b", scheme=scheme)
    assert_identical(as_bytes(tmp_path / "b"), as_bytes(tmp_path / "a"))
    expected = torchfp8.convert_from_float8(loaded)(tokens()).logits
    assert relative_error(served_logits(auto_class(family), tmp_path / "a"), expected) < 0.002


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_moe", "block"), ("llama4_text", "row"), ("mixtral", "mx"), ("gpt_oss", "block")],
)
def test_lora_on_stored_experts_reaches_the_export_whole(family, scheme, tmp_path):
    pytest.importorskip("peft")
    export(
        even_gpt_oss() if family == "gpt_oss" else tiny(family), tmp_path / "base", scheme=scheme
    )
    adapted = []
    for frozen in (True, False):
        base = load(tmp_path / "base", frozen=frozen)
        torch.manual_seed(0)
        adapted.append(with_lora(base, target_modules=[], target_parameters=STACKS, lora_alpha=2))
    export(adapted[0], tmp_path / "tuned", scheme=scheme)
    assert expert_dtypes(tmp_path / "tuned") == {torch.float8_e4m3fn}
    before, got = (load(tmp_path / name).state_dict() for name in ("base", "tuned"))
    merged = adapted[1].merge_and_unload().state_dict()
    for key in [key for key in merged if key.endswith(tuple(STACKS))]:
        change, seen = ((x[key].float() - before[key].float()).flatten() for x in (merged, got))
        assert 0 < change.norm() < 0.05 * before[key].float().norm()  # Under a step of FP8.
        assert (seen @ change / (change @ change)).item() == pytest.approx(1, abs=0.05)


def test_mx_has_the_keys_that_vllm_registers(tmp_path):
    for _ in range(2):
        export(tiny("llava"), tmp_path, scheme="mx", overwrite=True)
    tensors, settings = tensors_in(tmp_path), json.loads((tmp_path / "config.json").read_text())
    expected = load(tmp_path).state_dict()
    weights = [key for key, x in tensors.items() if x.dtype == torch.float8_e4m3fn]
    assert {key for key in tensors if "_scale" in key} == {f"{key}_scale" for key in weights}
    theirs = tensors_in(tmp_path, settings["transformers_weights"])
    assert_identical(
        [tensors[f"{x}_scale"] for x in weights], [theirs[f"{x}_scale_inv"] for x in weights]
    )
    assert not [key for key in weights if "vision_tower" in key]
    assert "lm_head" in settings["quantization_config"]["ignored_layers"]
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(KeyError):  # It has forgotten its index, and must not drop the scales.
        auto_class("llava").from_pretrained(tmp_path)
    assert_identical(load(tmp_path).state_dict(), expected)
    export(tiny(), tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 4
