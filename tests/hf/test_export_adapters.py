"""An export holds what PEFT would merge, and takes little memory to get it."""

import copy

import pytest
import torch
from support import assert_identical, relative_error
from torch import nn

from benchmarks.measure import peak_bytes
from torchfp8 import convert_to_float8

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
from tiny_models import tiny, tokens, with_lora  # noqa: E402

from torchfp8.hf import _publish, export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402
from torchfp8.hf._export import Export  # noqa: E402
from torchfp8.hf._merging import formula  # noqa: E402
from torchfp8.hf._merging.adapted import merged  # noqa: E402
from torchfp8.hf._tensors import merged_tensors, state_of  # noqa: E402

HEAD = {"target_modules": ["lm_head"], "init_lora_weights": False}  # It is exported unrounded.


class Tripled(peft.tuners.lora.Linear):
    def get_delta_weight(self, adapter):
        return 3 * super().get_delta_weight(adapter)


@pytest.mark.parametrize("kind", ["plain", "two", "dora", "two doras", "subclass"])
def test_an_adapter_is_merged_as_by_peft_also_under_autocast(kind, tmp_path):
    config = peft.LoraConfig(**HEAD, use_dora="dora" in kind, use_rslora=True)
    if kind == "subclass":
        config._register_custom_module({nn.Linear: Tripled})
    model = peft.get_peft_model(tiny(dtype=torch.float32, vocab_size=300), config)
    if "two" in kind:
        model.add_adapter("other", peft.LoraConfig(**HEAD, r=3, use_dora="dora" in kind))
        model.base_model.set_adapter(["default", "other"])
    for magnitudes in model.lm_head.lora_magnitude_vector.parameters():
        magnitudes.data *= torch.rand_like(magnitudes) + 0.5
    before = copy.deepcopy(model.state_dict())
    with torch.autocast("cpu"):
        export(model, tmp_path)
    assert_identical(model.state_dict(), before)
    expected = model.merge_and_unload().lm_head.weight
    assert relative_error(load(tmp_path).lm_head.weight, expected) < 1e-6


KINDS = {
    "LORA": {"lora_bias": True},
    "ADALORA": {"total_step": 10},
    "C3A": {"block_size": 16},
    "GRALORA": {"r": 4},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "MISS": {"r": 16},
    "OFT": {"oft_block_size": 8},
    "ROAD": {"group_size": 16},
    "VBLORA": {"vector_length": 16},
    "VERA": {"r": 16},
}
KINDS |= {
    name: {}
    for name in ["DEFT", "DELORA", "GLORA", "HIRA", "HRA", "LOHA", "LOKR", "OSF", "PACA", "PEANUT"]
}
KINDS |= {name: {} for name in ["PSOFT", "PVERA", "RANDLORA", "TINYLORA", "UNILORA"]}
KINDS |= {name: {} for name in ["FOURIERFT", "FROD", "SHIRA", "SUPERTUNING", "WAVEFT"]}
KINDS |= {
    "BOFT": {},
    "LORA dora": {"use_dora": True},
    "MISS bat": {"r": 16, "init_weights": "bat"},
    "MISS with a remainder": {"r": 24},
    "WAVEFT with overlaps": {"wavelet_family": "db4"},
}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(formula, "SMALL", 2**11)
    monkeypatch.setattr("peft.tuners.boft.layer._FBD_CUDA", False)  # Or it compiles a kernel.


def config_of(kind, targets=("up_proj", "down_proj")):
    if (name := kind.split()[0]) not in peft.PeftType.__members__:
        pytest.skip(f"this PEFT has no {name}")
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType[name]]
    return config(target_modules=list(targets), **KINDS[kind])


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_adapter_is_exported_as_peft_merges_it(kind, tmp_path):
    model = trained(peft.get_peft_model(tiny(dtype=torch.float32, mlp_bias=True), config_of(kind)))
    # Skipped layers are exported unrounded.
    convert_to_float8(model, skip=["*.mlp.*"])
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        export(model, tmp_path)
    assert_identical(model.state_dict(), before)
    base = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.clone()
    got, expected = (x.model.layers[0].mlp for x in (load(tmp_path), model.merge_and_unload()))
    assert relative_error(base, expected.up_proj.weight) > 1e-5
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "is_stored"),
    [("IA3", True), ("LOHA", False), ("LOKR", True), ("OFT", False), ("VERA", True)],
)
def test_an_export_with_any_adapter_holds_less_than_a_layer(kind, is_stored, tmp_path, monkeypatch):
    monkeypatch.setattr(formula, "SMALL", 2**15)
    model = tiny(hidden_size=512, intermediate_size=1792, num_attention_heads=4)
    layer = sum(x.nbytes for x in model.model.layers[0].parameters())
    monkeypatch.setattr(_publish, "SHARD_BYTES", layer // 8)
    if is_stored:
        export(model, tmp_path / "base")
        model = load(tmp_path / "base")
    model = trained(peft.get_peft_model(model, config_of(kind)))
    assert peak_bytes(lambda _: export(model, tmp_path / "tuned"), torch.device("cpu")) < layer


def stacked(config, count, shape, dtype=torch.bfloat16):
    """A layer named `up_proj`, with `count` active adapters."""
    base = nn.ModuleDict({"up_proj": nn.Linear(*shape, bias=False, dtype=dtype)})
    model = peft.get_peft_model(base, config, "0")
    for name in (names := list(map(str, range(count))))[1:]:
        model.add_adapter(name, copy.deepcopy(config))
    model.base_model.set_adapter(names)
    return trained(model)


def exported_weight(model):
    base = model.get_base_model()
    return merged(dict(merged_tensors(base, state_of(base)))["up_proj.weight"])


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("kind", "count"),
    [(kind, 1) for kind in ["BOFT", "FOURIERFT", "FROD", "MISS bat", "SUPERTUNING"]]
    + [("WAVEFT with overlaps", 1), ("SHIRA", 1), ("OFT", 3), ("MISS bat", 3)],
)
def test_a_merge_holds_under_three_copies_of_a_weight(kind, count, monkeypatch):
    monkeypatch.setattr(formula, "SMALL", 2**13)
    model, got = stacked(config_of(kind, ["up_proj"]), count, (768, 768)), []
    peak = peak_bytes(lambda _: got.append(exported_weight(model)), torch.device("cpu"))
    expected = model.merge_and_unload().up_proj.weight
    assert relative_error(got[0], expected) < 1e-3
    assert peak < 3 * expected.nbytes


def test_each_of_many_doras_is_merged_once(monkeypatch):
    config = peft.LoraConfig(target_modules=["up_proj"], use_dora=True)
    model, calls = stacked(config, 6, (128, 96), torch.float32), []
    delta = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(
        "peft.tuners.lora.Linear.get_delta_weight", lambda *args: calls.append(0) or delta(*args)
    )
    x, weight = torch.randn(8, 128), exported_weight(model)
    assert len(calls) == 6
    assert relative_error(x @ weight.T, model.get_base_model().up_proj(x)) < 1e-5


@pytest.mark.parametrize("scheme", ["block", "row", "mx"])
@pytest.mark.parametrize("state", ["untrained", "merged, then disabled"])
def test_an_adapter_that_changes_nothing_leaves_the_bytes(state, scheme, tmp_path):
    export(tiny(), tmp_path / "base", scheme=scheme)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=state == "untrained")
    model = peft.get_peft_model(load(tmp_path / "base"), config)
    if state != "untrained":
        for name, factor in model.named_parameters():
            if "lora_B" in name:
                factor.data *= 0.01
        with pytest.warns(UserWarning, match="stored in FP8 was changed"):
            model.merge_adapter()
        model.base_model.disable_adapter_layers()
    export(model, tmp_path / "again", scheme=scheme)
    assert_identical(*(load(tmp_path / x).state_dict() for x in ("base", "again")))


def test_a_second_adapter_on_a_merged_stored_base_holds_less_than_a_layer(tmp_path, monkeypatch):
    model = tiny(hidden_size=512, intermediate_size=1792, num_attention_heads=4)
    layer = sum(x.nbytes for x in model.model.layers[0].parameters())
    monkeypatch.setattr(_publish, "SHARD_BYTES", layer // 8)
    export(model, tmp_path / "base")
    with pytest.warns(UserWarning, match="stored in FP8 was changed"):
        model = with_lora(load(tmp_path / "base"), target_modules=["up_proj"]).merge_and_unload()
    model = with_lora(model, target_modules=["up_proj"])
    assert peak_bytes(lambda _: export(model, tmp_path / "tuned"), torch.device("cpu")) < layer


def test_a_stored_weight_that_an_adapter_replaces_is_rounded_to_nearest(tmp_path):
    export(tiny(), tmp_path / "base")
    model = with_lora(load(tmp_path / "base"), target_modules=["up_proj"], lora_alpha=4000)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    expected = layer.base_layer.weight.dequantize() + layer.get_delta_weight("default")
    export(model, tmp_path / "tuned")
    got = load(tmp_path / "tuned").model.layers[0].mlp.up_proj.weight.dequantize()
    assert relative_error(got, expected) < 0.03  # Stochastic rounding gives 0.037.


@pytest.mark.parametrize("kinds", [("OFT", "LOHA"), ("LOHA", "OFT"), ("LOKR", "LORA dora")])
def test_mixed_adapters_are_merged_in_the_order_of_the_forward(kinds, tmp_path):
    inner, outer = (config_of(kind, ["lm_head"]) for kind in kinds)
    model = peft.get_peft_model(tiny(dtype=torch.float32), inner, mixed=True)
    model.add_adapter("outer", outer)
    model.set_adapter(["default", "outer"])
    export(trained(model), tmp_path)
    x, head = torch.randn(8, 128), model.base_model.model.lm_head
    assert relative_error(load(tmp_path).lm_head(x), head(x)) < 1e-5


def test_tokens_that_were_merged_and_then_disabled_are_not_exported(tmp_path):
    base = tiny(dtype=torch.float32)
    before = base.get_input_embeddings().weight.clone()
    model = trained(with_lora(base, target_modules=["q_proj"], trainable_token_indices=[3, 4]))
    model.merge_adapter()
    with model.disable_adapter():
        export(model, tmp_path)
    assert_identical(load(tmp_path).get_input_embeddings().weight, before)


def test_x_lora_is_refused_also_without_its_wrapper(tmp_path):
    with_lora(tiny()).save_pretrained(tmp_path / "lora")
    adapters = dict.fromkeys("01", str(tmp_path / "lora"))
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=128, adapters=adapters)
    model = peft.get_peft_model(tiny(use_cache=False), config)
    with pytest.raises(TypeError, match="cannot be merged"):
        export(model.get_base_model(), tmp_path / "out")


def test_a_bias_that_a_dora_would_scale_is_refused(tmp_path):
    base = tiny(dtype=torch.float32, mlp_bias=True)
    model = peft.get_peft_model(base, config_of("LORA"), "biased")
    model.add_adapter("dora", config_of("LORA dora"))
    model.base_model.set_adapter(["biased", "dora"])
    with pytest.raises(ValueError, match="'dora' scales the lora_bias of 'biased'"):
        export(model, tmp_path)
    model.base_model.set_adapter(["dora", "biased"])
    export(convert_to_float8(trained(model), skip=["*.mlp.*"]), tmp_path)
    x, got = torch.randn(8, 128), load(tmp_path).model.layers[0].mlp.up_proj
    assert relative_error(got(x), base.model.layers[0].mlp.up_proj(x)) < 1e-5


def test_ranks_whose_adapters_differ_only_in_scaling_have_other_digests():
    model = with_lora(tiny())
    digests = [Export(model.get_base_model(), "row", None).digest() for _ in range(2)]
    model.get_base_model().model.layers[0].mlp.up_proj.scale_layer(2)
    assert digests[0] == digests[1] != Export(model.get_base_model(), "row", None).digest()


@pytest.mark.parametrize("head", [nn.Linear(128, 1), nn.Softmax(-1)])
def test_a_wrapper_with_a_head_of_its_own_is_refused(head, tmp_path):
    with pytest.raises(TypeError, match="Pass a transformers model"):
        export(nn.Sequential(tiny(), head), tmp_path)


def test_a_factor_that_is_not_finite_is_refused_though_the_other_is_zero(tmp_path):
    model = with_lora(tiny())
    for name, factor in model.named_parameters():
        if "lora_" in name:
            factor.data.fill_(0 if "lora_B" in name else torch.inf)
    with pytest.raises(ValueError, match="holds Inf or NaN"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    "copies",
    [
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [3, 4]},
        {"use_dora": True},
    ],
)
def test_a_directorys_adapter_brings_the_modules_that_it_trained(copies, tmp_path):
    def saved(base, directory):
        model = with_lora(base, target_modules=["q_proj"], **copies)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.data *= -2
        model.save_pretrained(directory)
        return model

    export(base := tiny(dtype=torch.float32), tmp_path / "fp8")
    model = saved(load(tmp_path / "fp8"), tmp_path / "fp8")
    assert_identical(load(tmp_path / "fp8")(tokens()).logits, model(tokens()).logits)

    base.save_pretrained(tmp_path / "source")
    export(saved(base, tmp_path / "source"), tmp_path / "a")
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "b")]) == 0
    assert_identical(*(load(tmp_path / name)(tokens()).logits for name in "ab"))
