"""What a fused decoder block runs, and that users' hooks and patches run with it."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import torchfp8
from examples.saved_bytes import saved_bytes

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from family_models import hidden_states, step, tiny_model, token_ids  # noqa: E402
from support import (  # noqa: E402
    HIGH_PRECISION,
    PRESETS,
    Operators,
    assert_identical,
    largest_error,
)
from transformers.models.qwen3 import modeling_qwen3 as qwen3  # noqa: E402

from torchfp8._conversion import families  # noqa: E402
from torchfp8._conversion.fusion import swap  # noqa: E402

# Whole tiles for every recipe.
WIDE = {"hidden_size": 128, "num_key_value_heads": 4}


def fused(recipe="tensorwise", family="qwen3", device="cpu", **options):
    return torchfp8.convert_to_float8(tiny_model(family, device, **WIDE), recipe, **options)


def operators_of_a_layer(model):
    x = torch.randn(2, 16, 128, device=model.device, requires_grad=True)
    tables = model.rotary_emb(x, torch.arange(16, device=x.device)[None])
    with Operators() as seen:
        output = model.layers[0](x, position_embeddings=tables)
        torch.autograd.grad(output, [x, *model.layers[0].parameters()], x)
    return seen.names


@pytest.mark.parametrize("recipe", [x for x in PRESETS if "hp" not in x])
def test_qkv_are_one_gemm_and_nothing_is_added_in_a_pass_of_its_own(device, recipe):
    names = operators_of_a_layer(fused(recipe, device=device))
    assert names.count("scaled_mm") + names.count("_scaled_addmm") == 5 * 3
    assert names.count("_rope_forward") == names.count("_rope_backward") == 1
    assert not {"add", "add_", "mul", "cat", "clone"} & set(names)


def test_delayed_histories_of_a_stack_merge_by_maximum(device):
    model = fused("delayed", device=device)
    step(model)
    state = torchfp8.scaling_state_dict(model)
    q, k, v = (state[f"layers.0.self_attn.{x}_proj.amax_history"] for x in "qkv")
    assert_identical([k, v], [q, q])
    outcomes = []
    for raised in ([k], [q, v]):
        for history in raised:
            history[0] = 1000.0
        torchfp8.load_scaling_state_dict(model, state)
        outcomes.append(step(model))
    assert_identical(*outcomes)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_reuse_gives_the_same_bits_and_sees_a_write_to_any_of_the_stack(device, recipe):
    model = fused(recipe, device=device)
    with torchfp8.reuse_weights(model):
        step(model)
        assert "_stack_quantize" not in operators_of_a_layer(model)
        model.layers[0].self_attn.v_proj.weight.data.mul_(3)
        reused = step(model)
    assert_identical(reused, step(model))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_stored_weights_are_stacked_unless_each_has_its_own_one_scale(device, recipe):
    model = fused(recipe, device=device).requires_grad_(False)
    expected = hidden_states(model)
    torchfp8.convert_to_float8(model, store_frozen=True)
    with Operators() as seen:
        error = largest_error([hidden_states(model)], [expected])
    assert seen.names.count("scaled_mm") == (5 if recipe == "tensorwise" else 3)
    assert error < (0.2 if recipe == "tensorwise" else 1e-6)


def modules_of_a_layer():
    return [name for name, _ in tiny_model("qwen3").layers[0].named_modules()]


@pytest.mark.parametrize("how", ["hook", "forward"])
@pytest.mark.parametrize("name", modules_of_a_layer())
def test_users_code_on_any_module_sees_and_changes_what_it_did(name, how):
    def change(seen, module, args, kwargs, output):
        first = output[0] if isinstance(output, tuple) else output
        seen.append([(*args, *kwargs.values())[0].detach(), first.detach()])
        return (first * 2, *output[1:]) if isinstance(output, tuple) else first * 2

    def install(model, seen):
        module = model.layers[0].get_submodule(name)
        if how == "hook":
            module.register_forward_hook(functools.partial(change, seen), with_kwargs=True)
        else:
            inner = module.forward
            module.forward = lambda *x, **named: change(seen, module, x, named, inner(*x, **named))
        return model

    expected_seen = []
    expected = step(install(tiny_model("qwen3", **WIDE), expected_seen))
    before, after = [], []
    for seen, model in (
        (after, install(fused(HIGH_PRECISION), after)),
        (
            before,
            torchfp8.convert_to_float8(
                install(tiny_model("qwen3", **WIDE), before), HIGH_PRECISION
            ),
        ),
    ):
        assert largest_error(step(model), expected) < 2e-5
        torch.testing.assert_close(seen, expected_seen, rtol=1e-4, atol=1e-4)


PATCHED = [
    *(
        (getattr(qwen3, f"Qwen3{x}"), "forward")
        for x in ("DecoderLayer", "Attention", "MLP", "RMSNorm")
    ),
    *((getattr(qwen3, f"Qwen3{x}"), "__call__") for x in ("Attention", "MLP", "RMSNorm")),
    (nn.Linear, "forward"),
    (qwen3, "apply_rotary_pos_emb"),
    (qwen3, "rotate_half"),
]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_a_patch_of_a_class_or_a_function_runs(owner, name, when, monkeypatch):
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def counting(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs)

    model = fused(HIGH_PRECISION) if when == "after" else None
    monkeypatch.setattr(owner, name, counting)
    model = model or fused(HIGH_PRECISION)
    calls.clear()  # Conversion may have run the probe.
    expected, count = step(tiny_model("qwen3", **WIDE)), len(calls)
    assert largest_error(step(model), expected) < 2e-5
    assert len(calls) == 2 * count > 0


def test_a_registered_attention_function_can_use_the_module_as_itself(monkeypatch):
    def attend(module, *args, **kwargs):
        module.noted = seen.setdefault(module, isinstance(module, qwen3.Qwen3Attention))
        return qwen3.eager_attention_forward(module, *args, **kwargs)

    seen, model = {}, fused()
    monkeypatch.setitem(qwen3.ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    hidden_states(model)
    assert seen[model.layers[0].self_attn] is model.layers[0].self_attn.noted is True


def doubled(output):
    return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2


class Wrapper(nn.Module):
    """It passes on attributes, as those of FSDP1, checkpointing, PEFT and torch.compile do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        inner = self._modules["inner"]
        return inner if name == "inner" else getattr(inner, name)

    def forward(self, *args, **kwargs):
        return doubled(self.inner(*args, **kwargs))


@pytest.mark.parametrize("how", ["wrapper", "new class", "patch of its type"])
@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.q_norm", "mlp"])
def test_code_put_around_a_fused_module_runs(name, how):
    original = type(tiny_model("qwen3").layers[0].get_submodule(name))
    own, outcomes = original.forward, []

    def forward(*args, **kwargs):
        return doubled(own(*args, **kwargs))

    for model in (fused(HIGH_PRECISION), tiny_model("qwen3", **WIDE)):
        module = model.layers[0].get_submodule(name)
        with pytest.MonkeyPatch.context() as patch:
            if how == "wrapper":
                model.layers[0].set_submodule(name, Wrapper(module))
            elif how == "new class":
                module.__class__ = type("Own", (original,), {"forward": forward})
            else:
                patch.setattr(type(module), "forward", forward)
            outcomes.append(step(model))
    assert largest_error(*outcomes) < 2e-5


def test_a_patch_of_a_method_of_a_fused_norms_type_runs(monkeypatch):
    outcomes = []
    for model in (fused(HIGH_PRECISION, "gemma3"), tiny_model("gemma3", **WIDE)):
        monkeypatch.setattr(type(model.norm), "_norm", lambda _, x: x.tanh())
        outcomes.append(step(model))
    assert largest_error(*outcomes) < 2e-5


def test_a_part_that_was_compiled_alone_runs_compiled():
    torch._dynamo.reset()
    model, graphs = fused(HIGH_PRECISION), []
    model.layers[0].mlp.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert largest_error(step(model), step(tiny_model("qwen3", **WIDE))) < 2e-5
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_gives_what_it_gives_unfused():
    def mapped(model):
        return torch.vmap(lambda x: model(x[None], use_cache=False).last_hidden_state)(token_ids())

    assert_identical(step(fused(), mapped), step(fused(fuse=False), mapped))


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_registered_attention_function_can_use_the_modules_layers(family, monkeypatch):
    def attend(module, query, key, *args, **kwargs):
        query = module.q_norm(query) * module.o_proj.weight.std()
        key = key + module.k_proj(torch.ones(128))[:32]
        return qwen3.eager_attention_forward(module, query, key, *args, **kwargs)

    def with_norms(model):  # Llama's own forward applies none.
        for name in ("q_norm", "k_norm") if family == "llama" else ():
            model.layers[0].self_attn.add_module(name, qwen3.Qwen3RMSNorm(32, eps=1.0))
        return model

    monkeypatch.setitem(qwen3.ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    plain = with_norms(tiny_model(family, **WIDE))
    model = torchfp8.convert_to_float8(copy.deepcopy(plain), HIGH_PRECISION)
    assert largest_error(step(model), step(plain)) < 2e-5


def test_an_attention_function_that_calls_o_proj_is_refused(monkeypatch):
    def attend(module, query, *args, **kwargs):
        return module.o_proj(query.transpose(1, 2).flatten(2)), None

    model = fused()
    monkeypatch.setitem(qwen3.ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    with pytest.raises(RuntimeError, match=r"calls o_proj.*fuse=False"):
        hidden_states(model)


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp.act_fn"])
def test_a_hook_may_come_or_go_before_a_checkpoint_recomputes(name):
    def forward(model):
        module = model.layers[0].get_submodule(name)
        with module.register_forward_hook(lambda *_: None):
            hooked = hidden_states(model)
        return hooked + hidden_states(model)

    def hooked_late(model):
        output = hidden_states(model)
        model.layers[0].get_submodule(name).register_forward_hook(lambda *_: None)
        return output

    for use in (forward, hooked_late):
        model = fused()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_identical(step(model, use), step(fused(), use))


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.up_proj", "mlp.act_fn"])
def test_a_part_whose_hook_holds_the_model_can_be_copied(name):
    model = fused()
    part, x = model.layers[0].get_submodule(name), torch.randn(2, 128)
    part.register_forward_hook(functools.partial(lambda *_: None, model))
    assert_identical(copy.deepcopy(part)(x), part(x))


def test_a_class_that_no_longer_fits_its_row_is_left_unfused(monkeypatch):
    monkeypatch.setattr(swap, "_verdicts", {})
    row = families.FAMILIES["qwen3"]
    wrong = row._replace(norm=row.norm._replace(adds_one=True))
    monkeypatch.setitem(families.FAMILIES, "qwen3", wrong)
    random_state, model = torch.get_rng_state(), fused(HIGH_PRECISION)
    assert torch.equal(random_state, torch.get_rng_state())
    assert largest_error(step(model), step(tiny_model("qwen3", **WIDE))) < 2e-5
    assert "Qwen3RMSNorm, such as layers.0.self_attn.q_norm: its results" in str(
        torchfp8.summary(model)
    )


@pytest.mark.parametrize("skip", ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "mlp"])
def test_a_skipped_layer_stays_exact(device, skip):
    expected = step(tiny_model("qwen3", device, **WIDE))
    assert largest_error(step(fused(HIGH_PRECISION, device=device, skip=skip)), expected) < 2e-5


@pytest.mark.parametrize("case", ["LoRA", "stored LoRA", "skips", "delayed"])
def test_nothing_breaks_the_graph_and_layers_share_one(case):
    torch._dynamo.reset()
    model = tiny_model("qwen3", num_hidden_layers=2)
    if "LoRA" in case:
        config = peft.LoraConfig(target_modules=r".*_proj", init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    options = {"stored LoRA": {"store_frozen": True}, "skips": {"skip": ["k_proj", "up_proj"]}}
    torchfp8.convert_to_float8(
        model, "delayed" if case == "delayed" else "rowwise", **options.get(case, {})
    )
    model.embed_tokens.requires_grad_()
    twin = copy.deepcopy(model)
    for layer in twin.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            assert largest_error(step(twin), step(model)) < 1e-5


@pytest.mark.parametrize("trained", ["input_layernorm", "k_proj", "q_norm", "o_proj", "down_proj"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_any_part_may_be_all_that_trains(family, trained):
    outcomes = []
    for model in (fused(HIGH_PRECISION, family), tiny_model(family, **WIDE)):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        outcomes.append(step(model))
    assert largest_error(*outcomes) < 2e-5


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3", "olmo2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_under_autocast_results_keep_their_dtypes(device, family, weights):
    def forward(model):
        with torch.autocast(device, torch.bfloat16):
            return hidden_states(model)

    plain = tiny_model(family, device, **WIDE).to(weights)
    actual = step(fused(HIGH_PRECISION, family, device).to(weights), forward)
    expected = step(plain, forward)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert largest_error(actual, expected) < 0.05


def test_a_dry_run_saves_the_bytes_of_a_real_one():
    def saved(device):
        with torch.device(device):
            model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
            x, table = torch.ones(2, 16, 128).bfloat16(), torch.ones(1, 16, 32).bfloat16()
        layer = torchfp8.convert_to_float8(model).layers[0]
        return saved_bytes(layer, x.requires_grad_(), position_embeddings=(table, table))

    config = tiny_model("qwen3", **WIDE).config
    config._attn_implementation = "eager"  # Meta has no fused attention.
    with FakeTensorMode():
        fake = saved("cpu")
    assert saved("meta") == fake == saved("cpu")


def test_copies_inference_fp8_off_export_and_converting_back():
    model, plain = fused(), tiny_model("qwen3", **WIDE)
    expected = step(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(step(twin), expected)
    with torch.inference_mode():
        assert_identical(hidden_states(model), expected[0])
    with torchfp8.autocast(enabled=False):
        assert_identical(step(model), step(plain))
    program = torch.export.export(model, (token_ids(),), {"use_cache": False})
    assert "torchfp8._linear" in program.graph_module.code
    assert "torchfp8._block" not in program.graph_module.code
    torchfp8.convert_from_float8(model)
    assert [type(x) for x in model.modules()] == [type(x) for x in plain.modules()]
    assert not [key for x in model.modules() for key in vars(x) if "float8" in key]


def test_backward_counts_the_originals_flops():
    counts = []
    for model in (fused(), tiny_model("qwen3", **WIDE)):
        loss = hidden_states(model).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("form", ["square", "power", "module"])
def test_a_squared_relu_mlp_of_ones_own_is_fused(device, form):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)
            self.act = transformers.activations.ACT2FN["relu2"]

        def forward(self, x):
            x = self.up(x)
            if form == "module":
                return self.down(self.act(x))
            return self.down(
                torch.relu(x).square() if form == "square" else nn.functional.relu(x) ** 2
            )

    plain, x = Own().to(device), torch.randn(5, 32, device=device)
    model = torchfp8.convert_to_float8(copy.deepcopy(plain), HIGH_PRECISION, fuse=True)
    with Operators() as seen:
        actual = step(model, lambda each: each(x))
    assert "_activation_backward" in seen.names
    assert largest_error(actual, step(plain, lambda each: each(x))) < 1e-5


@pytest.mark.parametrize("shares", [False, True])
def test_a_swapped_layer_is_still_checkpointed(shares):
    class Layer(transformers.modeling_layers.GradientCheckpointingLayer):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x, **_):
            return self.a(x) * self.b(x)

    model = tiny_model("qwen3", "cpu", **WIDE)
    if shares:
        model.layers[0] = torchfp8.allow_shared_casts(Layer)()
    torchfp8.convert_to_float8(model).train()
    plain = operators_of_a_layer(model).count("scaled_mm")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert operators_of_a_layer(model).count("scaled_mm") > plain


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_that_is_passed_as_past_key_values_is_filled():
    model, x = fused(), torch.randn(2, 16, 128)
    cache, tables = transformers.DynamicCache(), model.rotary_emb(x, torch.arange(16)[None])
    model.layers[0](x, position_embeddings=tables, past_key_values=cache)
    assert cache.get_seq_length() == 16
