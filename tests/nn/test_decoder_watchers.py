"""What watches a fused decoder block sees what the block did."""

import contextlib

import pytest
import torch
from torch import nn

import torchfp8

transformers = pytest.importorskip("transformers")

from family_models import hidden_states, tiny_model, token_ids  # noqa: E402
from support import HIGH_PRECISION, assert_identical, gradients, relative_error  # noqa: E402
from transformers.utils.output_capturing import install_output_capuring_hook  # noqa: E402


def test_a_recorder_of_attentions_output_gets_it_without_the_residual():
    models = torchfp8.convert_to_float8(tiny_model("llama"), HIGH_PRECISION), tiny_model("llama")
    for model in models:
        install_output_capuring_hook(model.layers[0].self_attn, "attentions", index=0)
    recorded = (x(token_ids(), output_attentions=True).attentions[0] for x in models)
    assert relative_error(*recorded) < 1e-5


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_monitor_may_end_or_begin_before_a_checkpoint_recomputes(watched):
    results = []
    for checkpoints in (True, False):
        model = torchfp8.convert_to_float8(tiny_model("qwen2_moe"))
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with torchfp8.monitor(model) if watched == "forward" else contextlib.nullcontext():
            loss = hidden_states(model).sin().sum()
        with torchfp8.monitor(model) if watched == "backward" else contextlib.nullcontext():
            loss.backward()
        results.append(gradients(model))
    assert_identical(*results)


def test_summary_says_that_dropout_keeps_a_layer_from_fusing():
    model = torchfp8.convert_to_float8(tiny_model("phi3", resid_pdrop=0.1))
    for training, reason in ((True, "resid_attn_dropout is active, or has a hook"), (False, None)):
        fusions = torchfp8.summary(model.train(training)).fusions
        assert {x.reason for x in fusions if x.kind.endswith("DecoderLayer")} == {reason}


def test_a_method_may_hook_compiled_attention():
    class Watcher(list):
        def note(self, module, inputs, output):
            self.append(None)

    model, seen = torchfp8.convert_to_float8(tiny_model("llama")), Watcher()
    model.layers[0].self_attn.register_forward_hook(seen.note)
    torch.compiler.reset()
    hidden_states(torch.compile(model, backend="eager"))
    assert len(seen) == 1


def test_a_patch_of_linear_runs_in_fp8_or_is_warned_of(monkeypatch):
    layer = torchfp8.convert_to_float8(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)))
    expected, stock = layer(x := torch.randn(4, 32)), nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * stock(self, x))
    torch.compiler.reset()
    for each in (layer, torch.compile(layer, backend="eager", fullgraph=True)):
        assert_identical(each(x), 2 * expected)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    with pytest.warns(UserWarning, match="run in high precision"):
        layer(x)


def test_a_weight_that_shadows_a_norms_own_is_the_one_that_applies():
    models = torchfp8.convert_to_float8(tiny_model("llama"), HIGH_PRECISION), tiny_model("llama")
    for norm in (model.layers[0].input_layernorm for model in models):
        vars(norm)["weight"] = 2 * norm.weight.detach()
    assert relative_error(*map(hidden_states, models)) < 1e-5


def test_a_norms_weight_may_be_a_property():
    models = torchfp8.convert_to_float8(tiny_model("llama"), HIGH_PRECISION), tiny_model("llama")
    doubled = property(lambda norm: 2 * norm._parameters["weight"])
    for norm in (model.layers[0].input_layernorm for model in models):
        norm.__class__ = type("Doubled", (type(norm),), {"weight": doubled})
    assert relative_error(*map(hidden_states, models)) < 1e-5


@pytest.mark.parametrize("targets", [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]])
@pytest.mark.parametrize("has_hook", [False, True])
def test_adapters_share_an_fp32_copy_of_their_input_unless_it_may_be_written(
    targets, has_hook, monkeypatch
):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny_model("llama").bfloat16(), peft.LoraConfig(target_modules=targets)
    )
    modules = torchfp8.convert_to_float8(model).named_modules()
    own = [x for name, x in modules if "layers.0." in name and name.endswith("lora_A.default")]
    if has_hook:
        own[0].register_forward_pre_hook(lambda _, args: args[0].zero_())
    seen, linear = {}, nn.functional.linear

    def recording(x, weight, bias):
        seen[id(weight)] = x
        return linear(x, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", recording)
    hidden_states(model)
    inputs = [seen[id(x.weight)] for x in own]
    assert [x.dtype for x in inputs] == [torch.float32] * len(targets)
    assert [bool(x.any()) for x in inputs] == [not has_hook] + [True] * (len(targets) - 1)
    assert len({x.data_ptr() for x in inputs}) == 1 + has_hook
