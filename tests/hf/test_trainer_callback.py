"""Float8Callback and ScalingState, in the real Trainer, SFTTrainer and Accelerate."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

DELAYED = torchfp8.Recipe.delayed(amax_history_len=4)
TOKENS = torch.randint(3, 64, (8, 12), generator=torch.Generator().manual_seed(0)).tolist()
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Its state is one for the process, and refuses another precision."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


def settings(folder, device, **options):
    usual = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "report_to": []}
    usual |= {"per_device_train_batch_size": 4, "use_cpu": device == "cpu", "disable_tqdm": True}
    return {"output_dir": folder, **usual, **options}


def trainer(folder, device, *callbacks, **options):
    arguments = transformers.TrainingArguments(**settings(folder, device, **options))
    return transformers.Trainer(llama(), arguments, train_dataset=ROWS, callbacks=list(callbacks))


def fp8(recipe=DELAYED, **options):
    return torchfp8.hf.Float8Callback(recipe, **options)


def are_same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def ran(model):
    return [record.name for record in torchfp8.summary(model) if record.ran]


class SavesUnannounced(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 2


@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({"bf16": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}, []),
        ({"save_strategy": "epoch", "restore_callback_states_from_checkpoint": True}, []),
        ({"save_strategy": "no"}, [SavesUnannounced]),
    ],
)
def test_a_run_resumed_from_a_moved_checkpoint_is_identical(device, tmp_path, options, later):
    whole = trainer(tmp_path / "whole", device, fp8(), *later, **options)
    whole.train()
    moved = shutil.move(tmp_path / "whole/checkpoint-2", tmp_path / "moved")
    resumed = trainer(tmp_path / "resumed", device, fp8(), **options)
    resumed.train(resume_from_checkpoint=str(moved))
    assert are_same(resumed.model, whole.model)


def test_a_checkpoint_without_histories_warns_and_drifts(device, tmp_path):
    whole = trainer(tmp_path, device, fp8())
    whole.train()
    path = tmp_path / "checkpoint-2/trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["torchfp8.scaling"]
    path.write_text(json.dumps(state))
    resumed = trainer(tmp_path, device, fp8())
    with pytest.warns(UserWarning, match="no delayed histories"):
        resumed.train(resume_from_checkpoint=str(path.parent))
    assert not are_same(resumed.model, whole.model)


def test_it_converts_before_training_and_reports(device, tmp_path, capsys):
    # A monitored step runs a fused block's layers one by one, which rounds differently.
    callback = fp8("rowwise", skip=["k_proj"], fuse=False, monitor_every=2)
    watched = trainer(tmp_path, device, callback, save_strategy="no")
    assert sum(record.recipe == "rowwise" for record in torchfp8.summary(watched.model)) == 6
    watched.train()
    printed = capsys.readouterr().out
    assert (printed.count("matrix weights ran in FP8"), printed.count("skip=[")) == (1, 2)
    logged = [x for x in watched.state.log_history if "fp8/model.layers.0.mlp.up_proj/effect" in x]
    assert [each["step"] for each in logged] == [2, 4]
    assert len(callback.report) == 6 * 3

    callback = fp8("rowwise", skip=["k_proj"], fuse=False, log_summary=False)
    quiet = trainer(tmp_path, device, callback, save_strategy="no")
    quiet.train()
    assert "FP8" not in capsys.readouterr().out
    assert are_same(quiet.model, watched.model)


def test_a_7b_models_summary_fits_a_screen():
    peft = pytest.importorskip("peft")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    summary = torchfp8.summary(torchfp8.convert_to_float8(model))
    assert len(summary) == 32 * 7 * 3 + 1
    assert len(str(summary).splitlines()) <= 30


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, model, logs, **kwargs):
        self.entries.append({**logs, "step": state.global_step})


def test_monitored_figures_reach_the_loggers_and_displace_no_loss(tmp_path, capsys):
    callback, logger = fp8("rowwise", monitor_every=2), Logger()
    watched = trainer(tmp_path, "cpu", logger, callback, save_strategy="no", logging_steps=4)
    watched.train()
    key = "fp8/model.layers.0.mlp.up_proj/effect"
    for entries in (logger.entries, watched.state.log_history):
        assert [each["step"] for each in entries if "loss" in each] == [4]
        figures = {each["step"]: each[key] for each in entries if key in each}
        assert list(figures) == [2, 4]
        assert figures[4] == callback.report.as_dict()[key]
    assert key not in capsys.readouterr().out


class Results(TorchDispatchMode):
    """Lists the device, dtype and shape of each plain tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torchfp8.Float8Tensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add((result.device.type, result.dtype, tuple(result.shape)))
        return result


def evaluation(trainer):
    """Its loss, and whether it made logits."""
    with Results() as results:
        loss = trainer.evaluate(ROWS)["eval_loss"]
    return loss, any(shape == (8, 12, 64) for *_, shape in results.seen)


@pytest.mark.parametrize("by_callback", [True, False])
def test_only_an_evaluation_that_reads_logits_makes_them(device, tmp_path, by_callback):
    model = llama() if by_callback else torchfp8.convert_to_float8(llama(), fuse_loss=True)
    arguments = transformers.TrainingArguments(**settings(tmp_path, device))
    callbacks = [fp8(None, fuse_loss=True)] if by_callback else []
    fused = transformers.Trainer(model, arguments, callbacks=callbacks)
    loss, made_logits = evaluation(fused)
    assert not made_logits
    assert fused.predict(ROWS).predictions.shape == (8, 12, 64)
    tokens = torch.tensor(TOKENS, device=device)
    assert model.eval()(tokens, labels=tokens).logits is not None
    fused.compute_metrics = lambda given: {"largest": given.predictions.max()}
    assert evaluation(fused) == (pytest.approx(loss, rel=1e-5), True)


def test_a_trainer_with_its_own_loss_keeps_its_logits_in_evaluation(tmp_path):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            return outputs.logits.square().mean(), outputs

    arguments = transformers.TrainingArguments(**settings(tmp_path, "cpu"))
    assert evaluation(OwnLoss(llama(), arguments, callbacks=[fp8(fuse_loss=True)]))[1]
    smoothed = trainer(tmp_path, "cpu", fp8(fuse_loss=True), label_smoothing_factor=0.1)
    assert evaluation(smoothed)[1]


@pytest.mark.parametrize("way", ["model", "model_init"])
def test_the_device_never_holds_a_stored_weight_in_high_precision(tmp_path, monkeypatch, way):
    peft = pytest.importorskip("peft")

    arguments = transformers.TrainingArguments(**settings(tmp_path, "cpu"))
    monkeypatch.setattr(type(arguments), "device", torch.device("meta"))

    def adapted():
        return peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(target_modules="all-linear"))

    def moved(callback):
        """The sizes of the elements of the MLP's weights, as they reach the device."""
        model = {way: adapted() if way == "model" else adapted}
        with Results() as results:
            made = transformers.Trainer(args=arguments, callbacks=[callback], **model)
        assert all(x.is_meta for x in made.model.parameters())
        return {
            dtype.itemsize for at, dtype, shape in results.seen if (at, shape) == ("meta", (48, 32))
        }

    assert moved(fp8("rowwise", store_frozen=True)) == {1}
    assert moved(fp8("rowwise")) == {2}


def test_each_model_that_model_init_makes_is_converted_before_it_is_wrapped(device, tmp_path):
    arguments = transformers.TrainingArguments(**settings(tmp_path, device, max_steps=1, bf16=True))
    callbacks = [fp8(fuse_loss=True)]
    made = transformers.Trainer(None, arguments, None, ROWS, model_init=llama, callbacks=callbacks)
    for _ in range(2):
        made.train()
        assert len(ran(made.model)) == 7
        assert torchfp8.summary(made.model)[-1].notes == ("fused with the loss",)


def test_the_loss_is_fused_and_unfused_under_accelerates_autocast(device, tmp_path):
    made = trainer(tmp_path, device, max_steps=1, bf16=True)
    made.add_callback(fp8(fuse_loss=True))
    made.train()
    assert torchfp8.summary(made.model)[-1].notes == ("fused with the loss",)
    tokens = torch.tensor(TOKENS, device=device)
    assert made.model.train()(tokens, labels=tokens).logits is None
    plain = torchfp8.convert_from_float8(copy.deepcopy(made.model))  # It shares the wrapper.
    assert plain(tokens, labels=tokens).logits is not None
    assert made.model(tokens, labels=tokens).logits is None
    torchfp8.convert_from_float8(made.model)
    logits = made.model(tokens, labels=tokens).logits
    assert logits.dtype == torch.float32
    assert logits.equal(logits.bfloat16().float())  # Autocast still runs.


def test_without_a_recipe_it_keeps_the_models(device, tmp_path):
    torchfp8.hf.export(llama(), tmp_path / "model", scheme="row")
    arguments = transformers.TrainingArguments(**settings(tmp_path, device))
    for model, recipe in (
        (torchfp8.hf.load(tmp_path / "model"), "rowwise"),
        (llama(), "tensorwise"),
    ):
        transformers.Trainer(model, arguments, callbacks=[torchfp8.hf.Float8Callback()])
        assert torchfp8.summary(model)[0].recipe == recipe


def test_accelerates_own_fp8_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(ValueError, match="would replace torchfp8's layers"):
        trainer(tmp_path, "cpu", fp8())
    with pytest.raises(ValueError, match="would replace torchfp8's layers"):
        torchfp8.hf.ScalingState(nn.Linear(16, 16))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match=r"no option 'fused'.*'fuse'"):
        fp8(fused=True)
    with pytest.raises(ValueError, match="monitor_every is 0"):
        fp8(monitor_every=0)
    with pytest.raises(ValueError, match="rowwise"):
        fp8("row")


@pytest.mark.parametrize("store_frozen", [False, True])
def test_sft_with_lora_resumes_identically(device, tmp_path, store_frozen):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    words = pytest.importorskip("tokenizers").models.WordLevel({f"w{i}": i for i in range(64)})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pytest.importorskip("tokenizers").Tokenizer(words),
        eos_token="w2",
        pad_token="w0",
    )

    def run(checkpoint=None):
        sft = trl.SFTTrainer(
            llama(),
            trl.SFTConfig(**settings(str(tmp_path), device)),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
            callbacks=[fp8(store_frozen=store_frozen)],
        )
        sft.train(resume_from_checkpoint=checkpoint)
        return sft.model

    whole = run()
    assert [name.rpartition(".")[2] for name in ran(whole)] == ["base_layer"] * 7
    assert are_same(run(str(tmp_path / "checkpoint-2")), whole)


def test_plain_accelerate_resumes_identically(device, tmp_path):
    def start():
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        model = torchfp8.convert_to_float8(llama(), DELAYED)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
        accelerator.register_for_checkpointing(torchfp8.hf.ScalingState(model))

        def train(rows):
            for tokens in torch.tensor(rows, device=device).split(2):
                accelerator.backward(model(tokens, labels=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()
            return model

        return accelerator, train

    accelerator, train = start()
    train(TOKENS[:4])
    accelerator.save_state(tmp_path)
    whole = train(TOKENS[4:])
    accelerator, train = start()
    accelerator.load_state(tmp_path)
    assert are_same(train(TOKENS[4:]), whole)
    with pytest.raises(ValueError, match="in the order"):
        torchfp8.hf.ScalingState(whole).load_state_dict({"step": 1})
