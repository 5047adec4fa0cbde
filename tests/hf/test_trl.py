"""In TRL's trainers, an unchanged policy agrees with its reference and with itself."""

import importlib
import json
import math
import pickle

import pytest
import torch

import torchfp8

transformers, accelerate, datasets, tokenizers, peft, trl = map(
    pytest.importorskip, ("transformers", "accelerate", "datasets", "tokenizers", "peft", "trl")
)
_trl = pytest.importorskip("torchfp8._trl")
pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

PAIRS = [
    {"prompt": "22 33 44", "chosen": " 55 26 27 28", "rejected": " 39 38 37"},
    {"prompt": "5 6", "chosen": " 7", "rejected": " 8 9 10 11 12"},
] * 2
PROMPTS = [{"prompt": row["prompt"], "privileged_context": "4 4"} for row in PAIRS]


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("model"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0"
    )
    tokenizer.save_pretrained(path)
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.fixture
def make(folder, tmp_path, device):
    def build(name, rows, *, model=folder, callback=None, package="trl", given=None, **options):
        module = importlib.import_module(package)
        usual = {
            "max_steps": 1,
            "logging_steps": 1,
            "per_device_train_batch_size": 2,
            "bf16": False,
        }
        usual |= {"report_to": [], "save_strategy": "no", "use_cpu": device == "cpu"}
        return getattr(module, f"{name}Trainer")(
            model,
            args=getattr(module, f"{name}Config")(str(tmp_path), **usual | options),
            train_dataset=datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows,
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            callbacks=[fp8()] if callback is None else callback,
            **given or {},
        )

    return build


def fp8(*recipe, **options):
    return torchfp8.hf.Float8Callback(*recipe, log_summary=False, **options)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def first_step(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def recipes(model):
    return [record.recipe for record in torchfp8.summary(model)]


def pairs():
    return datasets.Dataset.from_list(PAIRS)


def reward(completions, **_):
    return [float(len(each)) for each in completions]


@pytest.mark.parametrize("stores", [False, True])
def test_a_reference_rounds_tuned_fp8_weights_as_its_policy_does(make, folder, tmp_path, stores):
    tuned = torchfp8.convert_to_float8(load(folder).requires_grad_(False), store_frozen=True)
    for weight in torchfp8.convert_from_float8(tuned).parameters():
        weight += 0.002 * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path / "tuned")
    model = load(tmp_path / "tuned")
    model.model.layers[0].mlp.requires_grad_(False)
    callback = [fp8(store_frozen=stores)]
    trainer = make("DPO", PAIRS, model=model, callback=callback, sync_ref_model=True)
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "stochastically" in str(torchfp8.summary(trainer.ref_model))


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("reference", ["made", "given", "adapter off"])
def test_dpos_first_loss_is_ln_2(make, folder, reference, precompute):
    given = {
        "made": {},
        "given": {"ref_model": load(folder)},
        "adapter off": {"peft_config": peft.LoraConfig(target_modules="all-linear")},
    }
    callback = [fp8(fuse=True, skip="k_proj")]
    trainer = make(
        "DPO", PAIRS, given=given[reference], callback=callback, precompute_ref_log_probs=precompute
    )
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert set(recipes(trainer.model)) == {"rowwise", None}
    assert type(trainer) is trl.DPOTrainer


def test_a_reference_follows_a_policy_that_was_converted_beforehand(make, folder):
    policy = torchfp8.convert_to_float8(load(folder), "blockwise", skip="q_proj")
    torchfp8.convert_to_float8(policy, "mxfp8", filter_fn=lambda _, name: "mlp" in name)
    trainer = make("DPO", PAIRS, model=policy)
    assert recipes(trainer.ref_model) == [None, *["blockwise"] * 3, *["mxfp8"] * 3, None]
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("precompute", [False, True])
def test_converting_the_policy_is_all_that_dpo_needs(make, folder, precompute):
    policy = torchfp8.convert_to_float8(load(folder))
    options = {"precompute_ref_log_probs": precompute, "given": {"eval_dataset": pairs()}}
    trainer = make("DPO", PAIRS, model=policy, callback=[], **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert set(recipes(policy)) == {"rowwise", None}


def forget_conversions():
    """As in a process that has converted nothing."""
    callbacks = transformers.trainer.DEFAULT_CALLBACKS
    callbacks[:] = [each for each in callbacks if each is not _trl.Float8References]
    _trl.watch_trainers.cache_clear()


def test_a_reference_follows_a_policy_that_another_process_converted(make, folder):
    pickled = pickle.dumps(torchfp8.convert_to_float8(load(folder)))
    forget_conversions()
    trainer = make("DPO", PAIRS, model=pickle.loads(pickled), callback=[])
    assert recipes(trainer.ref_model) == [*["rowwise"] * 7, None]
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("is_first_conversion", [False, True])
def test_a_policy_may_be_converted_after_the_constructor(make, is_first_conversion):
    if is_first_conversion:
        forget_conversions()
    trainer = make("DPO", PAIRS, callback=[], given={"eval_dataset": pairs()})
    torchfp8.convert_to_float8(trainer.model, skip="k_proj")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert recipes(trainer.ref_model) == ["rowwise", None, *["rowwise"] * 5, None]


def test_a_policy_that_has_only_the_default_recipe_takes_rowwise(make, folder):
    trainer = make("DPO", PAIRS, model=torchfp8.convert_to_float8(load(folder)))
    assert set(recipes(trainer.model)) == set(recipes(trainer.ref_model)) == {"rowwise", None}


def test_every_tensorwise_layer_takes_rowwise(make, folder):
    policy = torchfp8.convert_to_float8(load(folder), "blockwise")
    torchfp8.convert_to_float8(policy, "tensorwise", filter_fn=lambda _, name: "k_proj" in name)
    make("DPO", PAIRS, model=policy, callback=[fp8(filter_fn=lambda _, name: "mlp" in name)])
    assert recipes(policy) == ["blockwise", "rowwise", *["blockwise"] * 5, None]


def test_one_callback_serves_sft_and_then_dpo(make, folder):
    policy, callback = load(folder), [fp8()]
    make("SFT", [{"text": "22 33 44 55"}] * 2, model=policy, callback=callback).train()
    trainer = make("DPO", PAIRS, model=policy, callback=callback)
    assert set(recipes(policy)) == set(recipes(trainer.ref_model)) == {"rowwise", None}


def test_a_converted_reference_keeps_its_stored_weights_and_follows_the_policy(make, folder):
    reference = load(folder).requires_grad_(False)
    torchfp8.convert_to_float8(reference, "rowwise", store_frozen=True, skip="v_proj")
    stored = reference.model.layers[0].mlp.up_proj.weight
    trainer = make("DPO", PAIRS, given={"ref_model": reference}, callback=[fp8(skip="k_proj")])
    assert recipes(reference) == recipes(trainer.model)
    assert (
        type(reference.model.layers[0].mlp.up_proj.weight) is type(stored) is not torch.nn.Parameter
    )


def test_a_recipe_that_shares_scales_is_taken_if_asked_for_with_a_warning(make):
    trainer = make("DPO", PAIRS, callback=[fp8("tensorwise")])
    with pytest.warns(UserWarning, match="depends on its batch"):
        trainer.train()
    assert set(recipes(trainer.ref_model)) == {"tensorwise", None}


def test_cached_log_probabilities_of_other_arithmetic_are_not_taken(make, tmp_path):
    datasets.Dataset.from_list(PAIRS).save_to_disk(tmp_path / "rows")
    for callback in ([], [fp8()], [fp8("mxfp8")]):
        rows = datasets.load_from_disk(tmp_path / "rows")
        trainer = make("DPO", rows, callback=callback, precompute_ref_log_probs=True)
        assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_callback_that_is_added_later_converts_the_reference_or_refuses(make):
    trainer = make("DPO", PAIRS, callback=[])
    trainer.add_callback(fp8())
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "rowwise" in recipes(trainer.ref_model)
    trainer = make("DPO", PAIRS, callback=[], precompute_ref_log_probs=True)
    trainer.add_callback(fp8())
    with pytest.raises(ValueError, match="constructor"):
        trainer.train()


@pytest.mark.parametrize("difference", ["adapters", "stored weights", "a hook", "monitor"])
def test_dpos_first_loss_is_ln_2_in_bf16_whatever_only_the_policy_has(make, folder, difference):
    policy, given, options = load(folder).bfloat16(), {"ref_model": load(folder).bfloat16()}, {}
    if difference == "a hook":
        policy.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    elif difference == "monitor":
        options = {"monitor_every": 1}
    else:
        given["peft_config"] = peft.LoraConfig(target_modules="all-linear")
        options = {"store_frozen": difference == "stored weights"}
    trainer = make("DPO", PAIRS, model=policy, given=given, callback=[fp8(**options)])
    trainer.train()
    [loss] = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert loss == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("policy_is", ["plain", "converted", "stored"])
def test_the_reference_of_a_loaded_checkpoint_is_loaded_too(make, folder, tmp_path, policy_is):
    torchfp8.hf.export(load(folder), source := tmp_path / "modelopt", scheme="row")
    settings = json.loads((source / "config.json").read_text())
    del settings["quantization_config"]  # from_pretrained then drops the scales.
    (source / "config.json").write_text(json.dumps(settings))
    (source / "hf_quant_config.json").write_text('{"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}')
    forget_conversions()
    policy = torchfp8.hf.load(source, frozen=policy_is == "stored")
    policy.lm_head.requires_grad_()
    trainer = make("DPO", PAIRS, model=policy, callback=[fp8()] * (policy_is == "converted"))
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_users_own_reference_for_a_loaded_checkpoint_stays(make, folder, tmp_path):
    torchfp8.hf.export(load(folder), tmp_path / "fp8", scheme="row")
    policy = torchfp8.hf.load(tmp_path / "fp8", frozen=False)
    policy.lm_head.weight.data *= 2
    reference = transformers.AutoModelForCausalLM.from_config(policy.config)
    reference.load_state_dict(policy.state_dict())
    trainer = make("DPO", PAIRS, model=policy, given={"ref_model": reference})
    assert trainer.ref_model is reference
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.filterwarnings("error:torchfp8. a weight that is stored")
def test_a_reference_that_trl_moves_is_not_stored(make, folder, tmp_path):
    torchfp8.hf.export(load(folder), tmp_path / "fp8", scheme="row")
    (policy := torchfp8.hf.load(tmp_path / "fp8")).lm_head.requires_grad_()
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.0}
    trainer = make("DPO", PAIRS, model=policy, max_steps=2, **options)
    trainer.train()
    assert trainer.state.log_history[1]["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_policy_is_stored_by_rows_for_a_reference_that_trl_moves(make, folder):
    def partly_frozen():
        (policy := load(folder)).model.layers.requires_grad_(False)
        return policy

    options = {"sync_ref_model": True, "callback": [fp8(store_frozen=True)]}
    trainer = make("DPO", PAIRS, model=partly_frozen(), **options)
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    stored = torchfp8.convert_to_float8(partly_frozen(), store_frozen=True)
    with pytest.warns(UserWarning, match="Store them under 'rowwise'"):
        make("DPO", PAIRS, model=stored, **options)


def test_a_reference_follows_its_policy_back_to_high_precision(make):
    trainer = make("DPO", PAIRS, callback=[])
    torchfp8.convert_to_float8(trainer.model)
    torchfp8.convert_from_float8(trainer.model)
    assert set(recipes(trainer.ref_model)) == {None}
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_a_later_call_keeps_a_recipe_that_was_named(make):
    trainer = make("DPO", PAIRS, callback=[fp8("tensorwise")])
    torchfp8.convert_to_float8(trainer.model, skip="k_proj")
    assert recipes(trainer.ref_model) == ["tensorwise", None, *["tensorwise"] * 5, None]


def test_ktos_first_loss_is_a_half(make):
    rows = [
        {"prompt": x["prompt"], "completion": x["chosen"], "label": i < 2}
        for i, x in enumerate(PAIRS)
    ]
    assert first_step(make("KTO", rows))["loss"] == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_an_unchanged_policy_has_no_kl_and_no_clipped_token(make, name):
    options = {"beta": 0.1, "num_generations": 2, "steps_per_generation": 2, "epsilon": 1e-3}
    trainer = make(
        name, PROMPTS, given={"reward_funcs": reward}, max_completion_length=6, **options
    )
    logged = first_step(trainer)
    assert logged["kl"] == pytest.approx(0, abs=1e-5)
    assert logged["clip_ratio/region_mean"] == 0
    assert recipes(trainer.ref_model) == recipes(trainer.model) == [*["rowwise"] * 7, None]


def test_online_dpos_first_loss_is_ln_2(make, folder):
    pytest.importorskip("trl.experimental.online_dpo")  # Later releases have dropped it.
    options = {"package": "trl.experimental.online_dpo", "given": {"reward_funcs": reward}}
    trainer = make("OnlineDPO", PROMPTS, model=load(folder), max_new_tokens=4, **options)
    assert first_step(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "rowwise" in recipes(trainer.ref_model)


def test_a_teacher_that_is_the_policys_own_copy_is_a_reference(make):
    options = {"teacher_model_kind": "ema", "num_generations": 2}
    trainer = make("SDFT", PROMPTS, package="trl.experimental.sdft", **options)
    assert trainer.teacher_model is not trainer.model
    assert recipes(trainer.teacher_model) == [*["rowwise"] * 7, None]


def test_a_student_agrees_with_a_teacher_that_is_its_own_model(make, folder):
    given = {"teacher_model": folder}
    trainer = make("Distillation", PROMPTS, given=given, max_completion_length=4)
    assert "rowwise" in recipes(*trainer.teacher_models.values())
    assert first_step(trainer)["loss"] == pytest.approx(0, abs=1e-5)


def test_sft_keeps_the_default_and_says_that_its_own_head_ran(make, folder):
    model, tokens = torchfp8.convert_to_float8(load(folder), fuse_loss=True), torch.tensor([[2, 3]])
    model.train()(tokens, labels=tokens)
    trainer = make("SFT", [{"text": "22 33 44 55"}] * 2, model=model)
    trainer.train()
    assert set(recipes(trainer.model)) == {"tensorwise", None}
    assert "other code computed the loss" in torchfp8.summary(trainer.model)[-1].notes[0]
