"""convert_to_float8(experts=True), on transformers' experts and on a user's own."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    converted_names,
    gradients,
    reasons,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchfp8

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")

WIDTH, INNER, EXPERTS = 32, 64, 4
SIZES = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "olmoe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": INNER,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER, "head_dim": 16},
}


def config_of(family):
    return transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])


def language_model(device, family="mixtral"):
    return transformers.AutoModelForCausalLM.from_config(config_of(family)).to(device)


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def experts_of(device, family="mixtral"):
    modules = language_model(device, family).named_modules()
    return randomized(next(module for name, module in modules if name.endswith(".experts")))


def routed(device, tokens=24, seed=0):
    """The last expert is idle."""
    torch.manual_seed(seed)
    scores, index = torch.rand(tokens, EXPERTS - 1, device=device).topk(2)
    return (
        torch.randn(tokens, WIDTH, device=device).requires_grad_(),
        index,
        scores.requires_grad_(),
    )


def step(module, inputs, forward=None):
    """The output, then the gradients of the inputs and of the parameters."""
    output = (module if forward is None else forward)(*inputs)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, output.new_ones(output.shape))]


class Calls(TorchDispatchMode):
    """Counts the FP8 products, the casts of weights and the fused activations."""

    products = weight_casts = activations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name()
        self.products += name == "torchfp8::_grouped_scaled_mm"
        self.weight_casts += name == "torchfp8::_grouped_quantize" and args[0].dim() == 3
        self.activations += name.startswith("torchfp8::_activation")
        return func(*args, **(kwargs or {}))


def check_converts(plain, inputs, products=6):
    converted = converted_copy(plain, experts=True)
    with Calls() as calls:
        actual = step(converted, inputs)
    assert calls.products == products
    expected = step(plain, inputs)
    assert_fp8_rounding_of(actual[0], expected[0])
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert (ours - theirs).norm() <= 0.2 * theirs.norm()
    # What is left with FP8 off is our routing, which must be exactly the original's.
    with torchfp8.autocast(recipe=torchfp8.Recipe(None, None, None)):
        torch.testing.assert_close(step(converted, inputs), expected, rtol=1e-3, atol=1e-3)
    with torchfp8.autocast(enabled=False):
        assert_identical(converted(*inputs), expected[0])


def swiglu_experts(w1, w2, w3, x, counts):
    offsets = counts.cumsum(0, dtype=torch.int32)
    gate = torch._grouped_mm(x.bfloat16(), w1.bfloat16().transpose(-2, -1), offs=offsets)
    up = F.grouped_mm(x.bfloat16(), w3.mT.to(torch.bfloat16), offs=offsets)
    return torch._grouped_mm(F.silu(gate) * up, w2.bfloat16().mT, offsets).type_as(x)


class OwnExperts(nn.Module):
    """In torchtitan's manner: fp32 parameters, and a helper that multiplies their bf16 copies."""

    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (nn.Parameter(torch.empty(EXPERTS, INNER, WIDTH)) for _ in range(2))
        self.w2 = nn.Parameter(torch.empty(EXPERTS, WIDTH, INNER))

    def forward(self, x, counts):
        return swiglu_experts(self.w1, self.w2, self.w3, x, counts)


def sorted_tokens(device, tokens=24, seed=0):
    torch.manual_seed(seed)
    counts = torch.randint(EXPERTS, (tokens,), device=device).bincount(minlength=EXPERTS)
    return torch.randn(tokens, WIDTH, device=device, requires_grad=True), counts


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
    experts = converted_copy(experts_of(device, "gpt_oss"), experts=True)
    x, index, scores = routed(device)
    output, grad_x, grad_scores, *grads = step(
        experts, (x, torch.full_like(index, EXPERTS), scores)
    )
    assert not any(each.any() for each in (output, grad_x, grad_scores, *grads))
    assert not any(each.any() for each in step(experts, routed(device, tokens=0)))


def test_a_users_grouped_gemms_run_in_fp8(device):
    plain, inputs = randomized(OwnExperts().to(device)), sorted_tokens(device)
    converted = converted_copy(plain, experts=True)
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
    torchfp8.convert_to_float8(model, "delayed", experts=True)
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
    converted, file = converted_copy(plain, experts=True), io.BytesIO()
    torch.save(converted, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_identical(step(loaded, inputs(device)), step(converted, inputs(device)))


def test_without_the_option_a_model_of_mostly_experts_warns():
    model, shown = language_model("cpu"), []
    with pytest.warns(UserWarning, match="stay in high precision.*only with experts=True"):
        torchfp8.convert_to_float8(model)
    assert "experts=True" in reasons(model)["model.layers.0.mlp.experts.down_proj"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torchfp8.convert_to_float8(language_model("cpu"), skip="experts")
        torchfp8.convert_to_float8(model, experts=True, filter_fn=lambda x, _: shown.append(x))
        torchfp8.convert_to_float8(model)
    assert {type(module) for module in shown} == {nn.Linear, torchfp8.Float8Linear}
    assert reasons(model)["model.layers.0.mlp.experts.down_proj"] is None
    with pytest.raises(TypeError, match="Pass True or False"):
        torchfp8.convert_to_float8(model, experts="down_proj")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skip_reaches_one_projection(device, case, dtype):
    plain, make = case
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in make(device)]
    name = [name for name, _ in plain.to(dtype).named_parameters()][-1]
    converted = converted_copy(plain, experts=True, skip=name)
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
            return reasons(torchfp8.convert_to_float8(experts, experts=True))["down_proj"]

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
    found = torchfp8.summary(torchfp8.convert_to_float8(model, experts=True))
    assert found.matrix_weights > 30e9
    assert found.fp8_share >= 0.95


def test_reused_weights_are_cast_once_until_they_change(device, case):
    plain, inputs = case
    experts, sites = converted_copy(plain, experts=True), len(list(plain.parameters()))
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
    experts = converted_copy(plain, experts=True)
    with torchfp8.monitor(experts) as report:
        actual = step(experts, inputs(device))
    assert_identical(actual, step(experts, inputs(device)))
    assert len(report) == 3 * len(converted_names(experts))
    assert all(record.snr_db > 20 and record.effect > 0 for record in report)


def test_one_graph_serves_any_routing(device, case):
    plain, inputs = case
    torch.compiler.reset()
    experts = converted_copy(plain, experts=True, fuse=not isinstance(plain, OwnExperts))
    unfused = converted_copy(plain, experts=True)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for seed in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            actual = step(experts, inputs(device, seed=seed), compiled)
        torch.testing.assert_close(actual, step(unfused, inputs(device, seed=seed)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, case, reentrant):
    plain, inputs = case
    experts = converted_copy(plain, experts=True)
    twin = copy.deepcopy(experts)
    with torchfp8.reuse_weights(experts):
        output = checkpoint(experts, *inputs(device), use_reentrant=reentrant)
    output.sum().backward()
    twin(*inputs(device)).sum().backward()
    assert_identical(gradients(experts), gradients(twin))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_fuse_runs_the_swiglu_as_one_kernel(device, family):
    plain = experts_of(device, family)
    inputs = routed(device)[: 1 if family == "llama4_text" else 3]
    fused = converted_copy(plain, experts=True, fuse=True)
    with Calls() as calls:
        actual = step(fused, inputs)
    assert calls.activations == 2
    for ours, unfused in zip(
        actual, step(converted_copy(plain, experts=True), inputs), strict=True
    ):
        assert (ours - unfused).norm() <= 0.02 * unfused.norm()
    fused.act_fn.register_forward_hook(lambda *arguments: 0 * arguments[-1])
    assert not fused(*inputs).any()


def test_fuse_leaves_another_gate_to_its_own_code(device):
    plain = experts_of(device, "gpt_oss")
    with pytest.warns(UserWarning, match="nothing was fused"):
        fused = converted_copy(plain, experts=True, fuse=True)
    assert_identical(fused(*routed(device)), converted_copy(plain, experts=True)(*routed(device)))


@pytest.mark.parametrize(("recipe", "casts"), [("rowwise", 0), ("mxfp8", 1)])
def test_frozen_experts_are_stored_and_multiplied_as_they_are(device, recipe, casts):
    # Under mxfp8, only gate_up_proj's 128 rows keep the stored scales together by expert.
    config = transformers.MixtralConfig(**SIZES, **FAMILIES["mixtral"])
    plain = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    plain = randomized(plain.to(device)).requires_grad_(False)
    stored = converted_copy(plain, recipe, experts=True, store_frozen=True)
    assert all(record.notes[0].startswith("stored as") for record in torchfp8.summary(stored))
    with Calls() as calls:
        output = stored(*routed(device))
    assert calls.weight_casts == casts
    expected = step(converted_copy(plain, recipe, experts=True), routed(device))
    assert_identical(output, expected[0])
    assert_fp8_rounding_of(step(stored, routed(device))[1], step(plain, routed(device))[1])
    torchfp8.convert_from_float8(stored)
    assert_fp8_rounding_of(stored.down_proj, plain.down_proj)


def test_a_users_frozen_experts_are_stored(device):
    plain = randomized(OwnExperts().to(device)).bfloat16().requires_grad_(False)
    stored = converted_copy(plain, experts=True, store_frozen=True)
    inputs = sorted_tokens(device)
    with Calls() as calls:
        output = stored(*inputs)
    assert (calls.products, calls.weight_casts) == (3, 0)
    assert_identical(output, converted_copy(plain, experts=True)(*inputs))


def test_an_export_holds_the_weights_that_the_experts_multiplied(tmp_path):
    model = torchfp8.convert_to_float8(language_model("cpu"), "mxfp8", experts=True)
    torchfp8.hf.export(model, tmp_path, scheme="mx")
    loaded = torchfp8.hf.load(tmp_path, frozen=False)
    before, after = (each.model.layers[0].mlp.experts for each in (model, loaded))
    assert_fp8_rounding_of(after.gate_up_proj, before.gate_up_proj)
    torchfp8.convert_to_float8(after, "mxfp8", experts=True)
    assert_identical(after(*routed("cpu")), before(*routed("cpu")))
