"""The fused gate between experts' GEMMs, and what a step saves and casts."""

import pytest
import torch
from expert_models import Calls, experts_of, randomized, routed, step
from functorch.compile import make_boxed_func
from support import (
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    relative_error,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import torchfp8
from examples.saved_bytes import saved_bytes

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_the_gate_writes_the_operands_of_both_gemms(device, family, recipe):
    plain = experts_of(device, family)
    plain.limit = 2.0  # So that gpt-oss's clamps act.
    inputs = routed(device, 200)[: 1 if family == "llama4_text" else 3]
    with Calls() as calls:
        actual = step(converted_copy(plain, recipe), inputs)
    # Only the input and the output's gradient are read to be cast.
    assert (calls.gates, calls.token_casts) == (2, 2)
    unfused, exact = step(converted_copy(plain, recipe, fuse=False), inputs), step(plain, inputs)
    for ours, theirs, right in zip(actual, unfused, exact, strict=True):
        assert relative_error(ours, right) <= 1.5 * relative_error(theirs, right) + 1e-5


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_fused_gate_compiles_whole(device, family, fresh_compiler):
    experts, graphs = converted_copy(experts_of(device, family)), []
    keep = aot_autograd(fw_compiler=lambda x, _: graphs.append(x.code) or make_boxed_func(x))
    compiled = torch.compile(experts, backend=keep, fullgraph=True, dynamic=True)
    for tokens in (24, 50):
        inputs = routed(device, tokens)
        torch.testing.assert_close(step(experts, inputs, compiled), step(experts, inputs))
    assert [("_gate_forward" in x, "_gate_backward" in x) for x in graphs] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_hook_or_a_patch_on_the_gate_still_runs(device, family, monkeypatch):
    experts, inputs = converted_copy(experts_of(device, family)), routed(device)
    nn.init.zeros_(getattr(experts, "down_proj_bias", torch.ones(1)))
    assert experts(*inputs).any()
    with monkeypatch.context() as patch:
        patch.setattr(type(experts).__mro__[-3], "_apply_gate", lambda _, x: 0 * x[:, ::2])
        assert not experts(*inputs).any()
    if family == "mixtral":
        experts.act_fn.register_forward_hook(lambda *arguments: 0 * arguments[-1])
        assert not experts(*inputs).any()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_with_qwen3s_proportions_the_layer_saves_under_six_tenths(device, recipe):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 16}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts_per_tok=8)
    config._experts_implementation = "grouped_mm"
    layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    layer = randomized(layer).to(device, torch.bfloat16)
    x = torch.randn(1, 512, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert saved_bytes(converted_copy(layer, recipe), x) <= 0.6 * saved_bytes(layer, x)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_a_step_never_dequantizes_a_stored_stack(device, recipe, family, compiles, fresh_compiler):
    plain = experts_of(device, family).requires_grad_(False)
    stored = converted_copy(plain, recipe, store_frozen=True)
    assert all(record.notes[0].startswith("stored as") for record in torchfp8.summary(stored))
    run = torch.compile(stored, backend="aot_eager", fullgraph=True) if compiles else stored
    step(stored, routed(device), run)
    with torch.autograd.profiler.profile() as profile:
        actual = step(stored, routed(device), run)
    names = [event.name.removeprefix("torchfp8::") for event in profile.function_events]
    assert "_dequantize" not in names
    assert "_requantize" in names
    expected = step(converted_copy(plain, recipe), routed(device))
    assert_identical(actual[0], expected[0])
    assert_fp8_rounding_of(actual[1], step(plain, routed(device))[1], 0.2)
    torchfp8.convert_from_float8(stored)
    assert_fp8_rounding_of(stored.down_proj, plain.down_proj)
