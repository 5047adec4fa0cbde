"""What watches a fused decoder block sees what the block did."""

import contextlib

import pytest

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
