"""The plugin, as Axolotl loads it from a YAML file.

Axolotl patches transformers and TRL for good, so these tests need a process of their own.
"""

import json
import math
import os

import pytest
import tokenizers
import transformers
from tiny_models import tiny

import torchfp8

# These packages would otherwise report to their makers.
os.environ.update(AXOLOTL_DO_NOT_TRACK="1", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
pytest.importorskip("axolotl", reason="`make test-axolotl` runs these")

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets, load_preference_datasets
from axolotl.integrations.base import PluginManager
from axolotl.train import train

CONFIG = """
base_model: {folder}/model
output_dir: {folder}/out
dataset_prepared_path: {folder}/prepared
dataset_num_proc: 1
dataloader_num_workers: 0
sequence_len: 32
micro_batch_size: 4
gradient_accumulation_steps: 1
learning_rate: 0.01
lr_scheduler: constant
bf16: false
fp16: false
optimizer: adamw_torch
max_steps: 4
logging_steps: 1
save_strategy: "no"
plugins:
  - torchfp8.axolotl.Float8Plugin
"""
TEXTS = "datasets: [{{path: {folder}/data.jsonl, type: completion}}]\n"
LORA = "adapter: lora\nlora_r: 16\nlora_alpha: 32\nlora_target_linear: true\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axolotl")
    words = ["<pad>", "<s>", "</s>", *"abcdefgh"]
    model = tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<pad>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder / "model")
    tiny(eos_token_id=2).save_pretrained(folder / "model")
    row = {"text": "a b c d e f g h", "prompt": "a b ", "chosen": "c d e", "rejected": "h g"}
    (folder / "data.jsonl").write_text(f"{json.dumps(row)}\n" * 16)
    return folder


@pytest.fixture
def load(folder, monkeypatch):
    def load(text, datasets=TEXTS):
        (folder / "config.yml").write_text((CONFIG + datasets).format(folder=folder) + text)
        return load_cfg(str(folder / "config.yml"))

    environment = dict(os.environ)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    yield load
    PluginManager.get_instance().plugins.clear()
    os.environ.clear()  # Axolotl sets up Accelerate through it.
    os.environ.update(environment)


def run(cfg):
    model, _, trainer = train(cfg, (load_preference_datasets if cfg.rl else load_datasets)(cfg=cfg))
    return model, [x["loss"] for x in trainer.state.log_history if "loss" in x]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torchfp8: {recipie: rowwise}", "no key 'recipie'. Did you mean 'recipe'"),
        ("torchfp8: {recipe: rowise}", "rowise.*rowwise"),
        ("torchfp8: {fuse: sometimes}", r"torchfp8\.fuse\n.*boolean"),
        ("torchfp8: {monitor_every: 0}", r"torchfp8\.monitor_every\n.*greater than 0"),
        ("torchfp8: rowwise", "Give it indented keys"),
        ("torchfp8:\nrecipe: rowwise", "recipe is no key of Axolotl's. Indent"),
        ("torch_fp8: {recipe: rowwise}", "torch_fp8 is no key"),
        ("fp8: true", "Remove fp8 .*torchao's"),
        (LORA + "lora_mlp_kernel: true", "Remove lora_mlp_kernel .*bypasses"),
        (LORA + "load_in_8bit: true", "Remove load_in_8bit .*store_frozen"),
    ],
)
def test_a_bad_key_or_value_is_an_error_that_names_it(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_lora_trains_with_the_files_options(load, folder):
    model, losses = run(load(LORA + "torchfp8: {recipe: rowwise, skip: o_proj, store_frozen: yes}"))
    ran = [record for record in torchfp8.summary(model) if record.ran]
    assert [x.name.split(".")[-2][:-5] for x in ran] == ["q", "k", "v", "gate", "up", "down"]
    assert all(x.recipe == "rowwise" and "stored as" in x.notes[0] for x in ran)
    assert losses[-1] < 0.9 * losses[0]
    assert (folder / "out/adapter_model.safetensors").exists()


def test_dpo_starts_level_with_its_reference(load):
    fields = "field_prompt: prompt, field_chosen: chosen, field_rejected: rejected"
    pairs = "datasets: [{{path: {folder}/data.jsonl, split: train, type: {{" + fields + "}}}}]\n"
    model, losses = run(load("rl: dpo", pairs))
    assert {record.recipe for record in torchfp8.summary(model) if record.ran} == {"rowwise"}
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
