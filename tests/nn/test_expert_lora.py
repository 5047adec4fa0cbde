"""PEFT's LoRA on experts adds its product beside the FP8 GEMM."""

import copy
import io

import pytest
import torch
from support import OperatorLog, assert_identical, relative_error

import torchfp8

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")

BOTH = ("experts.gate_up_proj", "experts.down_proj")
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
}


def mixture(device, family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **heads, **FAMILIES[family], num_experts_per_tok=2, initializer_range=0.1
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(device).requires_grad_(False)


def adapted(model, targets=BOTH, size=0.1):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=list(targets))
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    return model


def stored(model, **options):
    """Only the experts, so that FP8 changes no routing."""
    options = {"filter_fn": lambda *_: False, "store_frozen": True} | options
    return torchfp8.convert_to_float8(model, "rowwise", **options)


def step(model, forward=None):
    """The logits, then the adapter's gradients."""
    tokens = torch.arange(64, device=model.device).view(2, 32)
    output = (forward or model)(input_ids=tokens, labels=tokens, use_cache=False)
    trained = [x for x in model.parameters() if x.requires_grad]
    return [output.logits.detach(), *torch.autograd.grad(output.loss, trained)]


@pytest.mark.parametrize("adapts_first", [False, True])
@pytest.mark.parametrize("targets", [BOTH, BOTH[:1], BOTH[1:]], ids=["both", "first", "down"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_as_on_an_unconverted_model(device, family, targets, adapts_first):
    plain = mixture(device, family)
    model = copy.deepcopy(plain)
    model = stored(adapted(model, targets)) if adapts_first else adapted(stored(model), targets)
    with OperatorLog() as log:
        actual = step(model)
    assert "torchfp8._dequantize" not in log.names
    for ours, theirs in zip(actual, step(adapted(plain, targets)), strict=True):
        assert relative_error(ours, theirs) < 0.15


def test_a_change_far_under_fp8s_step_is_seen_whole(device):
    def effect(model):
        with model.disable_adapter():
            before = model(torch.arange(64, device=device)[None]).logits
        return model(torch.arange(64, device=device)[None]).logits - before

    plain = mixture(device, "qwen3_moe")
    actual = effect(adapted(stored(copy.deepcopy(plain)), BOTH[1:], 1e-4))
    assert relative_error(actual, effect(adapted(plain, BOTH[1:], 1e-4))) < 0.15


@pytest.mark.parametrize("is_stored", [False, True])
def test_it_compiles_whole(device, is_stored, fresh_compiler):
    model = adapted(stored(mixture(device, "qwen3_moe"), store_frozen=is_stored))
    experts = model.get_base_model().model.layers[0].mlp.experts
    expected = step(model)
    experts.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(model), expected)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs oneDNN's bf16")
def test_a_cpu_makes_no_onednn_kernel_for_an_experts_rows(capfd):
    """oneDNN would keep one for each count of rows that an expert gets."""
    model = adapted(stored(mixture("cpu", "qwen3_moe").bfloat16()))
    experts = model.get_base_model().model.layers[0].mlp.experts
    x = torch.randn(24, 32, dtype=torch.bfloat16, requires_grad=True)
    chosen = torch.arange(48).view(24, 2) % 4
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        experts(x, chosen, torch.ones(24, 2, dtype=x.dtype)).sum().backward()
    assert ",matmul," not in capfd.readouterr().out


def test_copies_and_conversion_back_keep_the_adapter(device):
    model, file = adapted(stored(mixture(device, "qwen3_moe"), store_frozen=False)), io.BytesIO()
    torch.save(model.get_base_model(), file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_identical(step(twin), step(model))
    torchfp8.convert_from_float8(model)
    assert type(model.get_base_model().model.layers[0].mlp.experts) is peft.tuners.lora.ParamWrapper
    assert_identical(step(model), step(adapted(mixture(device, "qwen3_moe"))))


def test_another_parametrization_of_a_stored_stack_is_not_rounded_away(device):
    class Grown(torch.nn.Module):
        def forward(self, weight):
            return weight + 0.01 * weight.flip(0)

    def effect(model):
        tokens, experts = torch.arange(64, device=device)[None], model.model.layers[0].mlp.experts
        torch.nn.utils.parametrize.register_parametrization(
            experts, "down_proj", torch.nn.Identity()
        )
        before = model(tokens).logits
        torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", Grown())
        return model(tokens).logits - before

    plain = mixture(device, "qwen3_moe")
    assert relative_error(effect(stored(copy.deepcopy(plain))), effect(plain)) < 0.15
