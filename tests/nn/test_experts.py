"""Conversion of transformers' experts, and of a user's own."""

import copy
import io
import warnings

import pytest
import torch
from expert_models import (
    EXPERTS,
    FAMILIES,
    INNER,
    WIDTH,
    Calls,
    OwnExperts,
    check_converts,
    config_of,
    experts_of,
    language_model,
    randomized,
    routed,
    sorted_tokens,
    step,
)
from support import (
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    converted_names,
    gradients,
    reasons,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfp8

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")


@pytest.fixture(params=["transformers", "own"])
def case(request, device):
    """Experts, and what makes their inputs."""
    if request.param == "own":
        return randomized(OwnExperts().to(device)), sorted_tokens
    return experts_of(device), routed


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_results_in_fp8(device, family):
    inputs = routed(device)
    check_converts(experts_of(device, family), inputs[:1] if family == "llama4_text" else inputs)


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_without_a_gate_and_with_biases(device, transposed):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False, has_bias=True, is_transposed=transposed)
    class Ungated(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, nn.GELU()
            sides = (WIDTH, INNER) if transposed else (INNER, WIDTH)
            self.up_proj = nn.Parameter(torch.empty(EXPERTS, *sides))
            self.down_proj = nn.Parameter(torch.empty(EXPERTS, *sides[::-1]))
            self.up_proj_bias = nn.Parameter(torch.empty(EXPERTS, INNER))
            self.down_proj_bias = nn.Parameter(torch.empty(EXPERTS, WIDTH))

    config = config_of("mixtral")
    config._experts_implementation = "grouped_mm"
    check_converts(randomized(Ungated(config).to(device)), routed(device))


def test_slots_of_other_ranks_and_empty_batches_give_nothing(device):
    experts = converted_copy(experts_of(device, "gpt_oss"))
    x, index, scores = routed(device)
    output, grad_x, grad_scores, *grads = step(
        experts, (x, torch.full_like(index, EXPERTS), scores)
    )
    assert not any(each.any() for each in (output, grad_x, grad_scores, *grads))
    assert not any(each.any() for each in step(experts, routed(device, tokens=0)))


def test_a_users_grouped_gemms_run_in_fp8(device):
    plain, inputs = randomized(OwnExperts().to(device)), sorted_tokens(device)
    converted = converted_copy(plain)
    assert converted_names(converted) == ["w1", "w3", "w2"]
    with Calls() as calls:
        actual = step(converted, inputs)
    assert calls.products == 9
    for ours, theirs in zip(actual, step(plain, inputs), strict=True):
        assert_fp8_rounding_of(ours, theirs)
    with torch.inference_mode():
        assert_identical(converted(*inputs), actual[0])


def test_a_whole_model_converts_and_returns(device):
    model = language_model(device)
    twin = transformers.AutoModelForCausalLM.from_config(model.config).to(device)
    config, before = model.config.to_dict(), model.state_dict(keep_vars=True)
    tokens = torch.randint(64, (2, 12), device=device)
    expected, of_twin = model(tokens).logits, twin(tokens).logits
    torchfp8.convert_to_float8(model, "delayed")
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in after)
    assert model.config.to_dict() == config
    assert_identical(twin(tokens).logits, of_twin)
    assert_fp8_rounding_of(model(tokens).logits, expected)

    record = next(x for x in torchfp8.summary(model) if x.name.endswith("experts.down_proj"))
    assert (record.shape, record.recipe) == ((EXPERTS, WIDTH, INNER), "rowwise")
    assert "rowwise, since the grouped GEMM cannot run delayed" in record.notes
    assert record.route == "grouped GEMM" or record.route.endswith(" for each expert")

    torchfp8.convert_from_float8(model)
    assert_identical(model(tokens).logits, expected)
    assert not [key for x in model.modules() for key in vars(x) if key.startswith("_float8")]


def test_a_pickle_keeps_fp8(device, case):
    plain, inputs = case
    converted, file = converted_copy(plain), io.BytesIO()
    torch.save(converted, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_identical(step(loaded, inputs(device)), step(converted, inputs(device)))


def test_experts_convert_unless_they_are_declined():
    name, shown = "model.layers.0.mlp.experts.down_proj", []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = torchfp8.convert_to_float8(language_model("cpu"), experts=False)
        assert reasons(torchfp8.convert_to_float8(model))[name] == "experts=False"
        torchfp8.convert_to_float8(model, experts=True, filter_fn=lambda x, _: shown.append(x))
        assert reasons(torchfp8.convert_to_float8(model))[name] is None
        assert reasons(torchfp8.convert_to_float8(language_model("cpu")))[name] is None
    assert {type(module) for module in shown} == {nn.Linear, torchfp8.Float8Linear}
    with pytest.raises(TypeError, match="Pass True or False"):
        torchfp8.convert_to_float8(model, experts="down_proj")


def test_a_stack_that_nothing_names_as_experts_needs_the_option():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(2, 32, 32), requires_grad=False)
            self.layer = nn.Linear(32, 512).requires_grad_(False)

        def forward(self, x):
            return self.layer(x + self.table)

    model = Positions()
    table = model.table.clone()
    torchfp8.convert_to_float8(model, store_frozen=True)
    assert (type(model), converted_names(model)) == (Positions, ["layer"])
    assert_identical(model.table.data, table)
    assert "table" in converted_names(torchfp8.convert_to_float8(Positions(), experts=True))


class StackedExperts(nn.Module):
    """torchtitan keeps gate and up as [experts, 2, features, width]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, 2, INNER, WIDTH))

    def forward(self, x, counts):
        weight = self.weight.flatten(1, -2).bfloat16().transpose(-2, -1)
        return torch._grouped_mm(x.bfloat16(), weight, counts.cumsum(0, dtype=torch.int32))


@pytest.mark.parametrize("stored", [False, True])
def test_a_stack_of_four_dimensions_converts_and_is_counted(device, stored):
    plain = StackedExperts().to(device).requires_grad_(not stored)
    converted, inputs = converted_copy(plain, store_frozen=stored), sorted_tokens(device)
    with Calls() as calls:
        actual = step(converted, inputs)
    assert (calls.products, calls.weight_casts) == ((2, 0) if stored else (3, 2))
    for ours, theirs in zip(actual, step(plain, inputs), strict=True):
        assert_fp8_rounding_of(ours, theirs)
    found = torchfp8.summary(converted)
    assert found.fp8_weights == found.matrix_weights == plain.weight.numel()


@pytest.mark.parametrize("compiles", [False, True])
def test_summary_says_when_experts_get_too_few_rows(device, compiles, fresh_compiler):
    for tokens, is_few in ((24, True), (1400, False)):
        experts = converted_copy(experts_of(device), "rowwise")
        run = torch.compile(experts, backend="eager", dynamic=False) if compiles else experts
        run(*routed(device, tokens))
        notes = [note for record in torchfp8.summary(experts) for note in record.notes]
        assert len(notes) == 2 * is_few
        assert all("rows an expert" in note for note in notes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skip_reaches_one_projection(device, case, dtype):
    plain, make = case
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in make(device)]
    name = [name for name, _ in plain.to(dtype).named_parameters()][-1]
    converted = converted_copy(plain, skip=name)
    assert name not in converted_names(converted)
    with Calls() as calls:
        actual = step(converted, inputs)
    assert calls.products == 3 * len(converted_names(converted))
    for ours, theirs in zip(actual, step(plain, inputs), strict=True):
        assert_fp8_rounding_of(ours, theirs)


def test_an_unknown_variant_is_skipped_with_the_reason(monkeypatch):
    from transformers.integrations import moe

    experts = experts_of("cpu")

    def reason():
        with pytest.warns(UserWarning, match="No layer"):
            return reasons(torchfp8.convert_to_float8(experts))["down_proj"]

    monkeypatch.setattr(moe, "use_experts_implementation", lambda *, has_shift=False: None)
    experts.has_shift = True
    assert "set has_shift" in reason()
    experts.has_shift, experts.config._experts_implementation = False, "all_to_all"
    assert "run as 'all_to_all'" in reason()
    experts.__class__ = type("Own", (type(experts),), {"forward": lambda self, x: x})
    assert "its own forward" in reason()


REAL_MODELS = {
    # The defaults are Mixtral-8x7B, gpt-oss-120b and DeepSeek-V3.
    "mixtral": {},
    "gpt_oss": {},
    "deepseek_v3": {},
    "qwen3_moe": {"num_hidden_layers": 48, "head_dim": 128},  # Qwen3-30B-A3B
}


@pytest.mark.parametrize("family", REAL_MODELS)
def test_real_models_are_95_percent_fp8(family):
    config = transformers.AutoConfig.for_model(family, **REAL_MODELS[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    found = torchfp8.summary(torchfp8.convert_to_float8(model))
    assert found.matrix_weights > 30e9
    assert found.fp8_share >= 0.95


def test_reused_weights_are_cast_once_until_they_change(device, case):
    plain, inputs = case
    experts, sites = converted_copy(plain), len(list(plain.parameters()))
    expected = [step(experts, inputs(device, seed=seed)) for seed in range(3)]
    with torchfp8.reuse_weights(experts):
        with Calls() as calls:
            assert_identical(
                [step(experts, inputs(device, seed=seed)) for seed in range(3)], expected
            )
        assert calls.weight_casts == sites
        experts(*inputs(device)).sum().backward()
        torch.optim.SGD(experts.parameters(), 0.01, fused=True).step()
        changed = step(experts, inputs(device))
    assert_identical(changed, step(experts, inputs(device)))
    assert not torch.equal(changed[0], expected[0][0])


def test_monitor_sees_experts_and_changes_nothing(device, case):
    plain, inputs = case
    experts = converted_copy(plain, fuse=False)
    with torchfp8.monitor(experts) as report:
        actual = step(experts, inputs(device))
    assert_identical(actual, step(experts, inputs(device)))
    assert len(report) == 3 * len(converted_names(experts))
    assert all(record.snr_db > 20 and record.effect > 0 for record in report)


def test_one_graph_serves_any_routing(device, case):
    plain, inputs = case
    torch.compiler.reset()
    experts = converted_copy(plain)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for seed in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            actual = step(experts, inputs(device, seed=seed), compiled)
        assert_identical(actual, step(experts, inputs(device, seed=seed)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, case, reentrant):
    plain, inputs = case
    experts = converted_copy(plain)
    twin = copy.deepcopy(experts)
    with torchfp8.reuse_weights(experts):
        output = checkpoint(experts, *inputs(device), use_reentrant=reentrant)
    output.sum().backward()
    twin(*inputs(device)).sum().backward()
    assert_identical(gradients(experts), gradients(twin))


def test_a_users_frozen_experts_are_stored(device):
    plain = randomized(OwnExperts().to(device)).bfloat16().requires_grad_(False)
    stored = converted_copy(plain, store_frozen=True)
    inputs = sorted_tokens(device)
    with Calls() as calls:
        output = stored(*inputs)
    assert (calls.products, calls.weight_casts) == (3, 0)
    assert_identical(output, converted_copy(plain)(*inputs))


def test_an_export_holds_the_weights_that_the_experts_multiplied(tmp_path):
    model = torchfp8.convert_to_float8(language_model("cpu"), "mxfp8")
    torchfp8.hf.export(model, tmp_path, scheme="mx")
    loaded = torchfp8.hf.load(tmp_path, frozen=False)
    before, after = (each.model.layers[0].mlp.experts for each in (model, loaded))
    assert_fp8_rounding_of(after.gate_up_proj, before.gate_up_proj)
    torchfp8.convert_to_float8(after, "mxfp8")
    assert_identical(after(*routed("cpu")), before(*routed("cpu")))
