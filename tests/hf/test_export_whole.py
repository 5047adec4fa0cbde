"""An export is all or nothing, and holds all that its source does."""

import errno
import pathlib
import shutil
import signal

import pytest
import torch
from support import assert_identical, relative_error

import torchfp8
from benchmarks.measure import peak_bytes

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402
from tiny_models import tiny, tokens, with_lora  # noqa: E402

from torchfp8.hf import _publish, export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402

DRAFT = "model.layers.1.mlp.up_proj.weight"


def files_in(directory):
    files = filter(pathlib.Path.is_file, directory.rglob("*"))
    return {str(x.relative_to(directory)): x.read_bytes() for x in files}


def tensors_in(directory):
    return {
        k: x for path in directory.glob("model*.safetensors") for k, x in load_file(path).items()
    }


def served(directory):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.model.layers[0].mlp.up_proj.weight


@pytest.mark.parametrize("old_is_fp8", [False, True])
def test_after_every_rename_the_directory_is_the_old_model_or_the_new(
    old_is_fp8, tmp_path, monkeypatch
):
    directory, states = tmp_path / "model", []
    if old_is_fp8:
        export(tiny(), directory, scheme="mx")
    else:
        tiny().save_pretrained(directory)
    old = served(directory)

    def copying_after(original):
        def call(*args, **kwargs):
            original(*args, **kwargs)
            states.append(shutil.copytree(directory, tmp_path / str(len(states))))

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(pathlib.Path, name, copying_after(getattr(pathlib.Path, name)))
        export(model := tiny(), directory, overwrite=True)
    new, seen = served(directory), list(map(served, states))
    assert all(torch.equal(x, old) or torch.equal(x, new) for x in seen)
    assert torch.equal(seen[0], old)
    assert not torch.equal(old, new)
    assert len(list(directory.iterdir())) == 4

    # What a killed export left opens here too, and can be replaced.
    killed = next(state for state, x in zip(states, seen, strict=True) if torch.equal(x, new))
    assert_identical(load(killed).state_dict(), load(directory).state_dict())
    export(model, killed, overwrite=True)
    assert len(list(killed.iterdir())) == 4
    assert_identical(served(killed), new)


def test_ctrl_c_among_the_renames_lets_them_finish(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path / "a")
    export(model := tiny(), tmp_path / "b")
    move = _publish._move

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        move(*args)

    monkeypatch.setattr(_publish, "_move", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            export(model, tmp_path / "a", overwrite=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_a_disk_that_is_found_full_at_the_end_leaves_the_old_model(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny().save_pretrained(tmp_path)
    before = files_in(tmp_path)
    monkeypatch.setattr(_publish.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        export(tiny(), tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_a_directory_with_an_adapter_is_refused(tmp_path):
    pytest.importorskip("peft")
    (model := with_lora(tiny())).save_pretrained(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        export(model, tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_what_a_killed_first_export_left_needs_no_overwrite(tmp_path):
    (tmp_path / _publish.STAGING).mkdir()
    (tmp_path / "model-00001-of-00001.safetensors").write_text("")
    export(tiny(), tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("frozen", [False, True])
def test_load_adds_the_directorys_adapter_once(frozen, tmp_path):
    peft = pytest.importorskip("peft")
    export(tiny(dtype=torch.float32), tmp_path)
    (model := with_lora(load(tmp_path, frozen=frozen))).save_pretrained(tmp_path)
    loaded, expected = load(tmp_path, frozen=frozen), model(tokens()).logits
    assert_identical(loaded(tokens()).logits, expected)
    assert_identical(peft.PeftModel.from_pretrained(loaded, tmp_path)(tokens()).logits, expected)


def with_draft_layer(directory):
    tensors = tensors_in(directory) | {DRAFT: torch.randn(256, 128).bfloat16()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return tensors[DRAFT]


def test_the_command_merges_the_sources_adapter_once(tmp_path):
    pytest.importorskip("peft")
    (model := tiny()).save_pretrained(tmp_path / "source")
    draft = with_draft_layer(tmp_path / "source")
    (model := with_lora(model)).save_pretrained(tmp_path / "source")
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "a")]) == 0
    export(model, tmp_path / "b")
    assert not list((tmp_path / "a").glob("adapter*"))
    base = tensors_in(tmp_path / "source")["model.layers.0.mlp.up_proj.weight"]
    ours, theirs = ((served(tmp_path / name) - base).float() for name in "ab")
    assert ((ours * theirs).sum() / theirs.square().sum()).item() == pytest.approx(1, abs=0.03)
    assert_identical(tensors_in(tmp_path / "a")[DRAFT], draft)


def test_the_command_copies_other_parts_and_names_what_it_leaves(tmp_path, capsys):
    tiny().save_pretrained(tmp_path)
    copied = ["2_Dense/model.safetensors", "2_Dense/config.json", "a/b/c.bin", "head.safetensors"]
    left = ["checkpoint-5/config.json", "pytorch_model.bin", ".git/HEAD"]
    for name in copied + left:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to("gone")
    assert main(["export", str(tmp_path), str(tmp_path / "a" / "fp8")]) == 0
    files = files_in(tmp_path / "a" / "fp8")
    assert [files.pop(name).decode() for name in copied] == copied
    assert len(files) == 4
    assert "checkpoint-5, pytorch_model.bin" in capsys.readouterr().err


@pytest.mark.parametrize("frozen", [False, True])
def test_a_draft_layer_survives_load_and_export(frozen, tmp_path):
    export(tiny(), tmp_path / "a", scheme="row")
    draft = torchfp8.quantize(
        torch.randn(256, 128).bfloat16(), torchfp8.Recipe.preset("rowwise").output.b
    )
    tensors = tensors_in(tmp_path / "a") | {DRAFT: draft.qdata, f"{DRAFT}_scale": draft.scale}
    save_file(tensors, tmp_path / "a" / "model.safetensors")
    export(load(tmp_path / "a", frozen=frozen), tmp_path / "b", scheme="mx")
    assert_identical(tensors_in(tmp_path / "b")[DRAFT], draft.dequantize())


def test_an_export_walks_the_model_no_more_often_for_more_layers(tmp_path, monkeypatch):
    walks = []

    def named_modules(self, *args, **kwargs):
        walks[-1] += 1
        return torch.nn.Module.named_modules(self, *args, **kwargs)

    for model in [tiny(num_hidden_layers=layers) for layers in (1, 3)]:
        walks.append(0)
        monkeypatch.setattr(type(model), "named_modules", named_modules)
        export(model, tmp_path, overwrite=True)
        monkeypatch.undo()
    assert walks[0] == walks[1]


def test_generation_settings_that_loaders_take_are_kept(tmp_path):
    (model := tiny()).generation_config.temperature = 0.6  # Without do_sample.
    export(model, tmp_path)
    assert load(tmp_path).generation_config.temperature == 0.6


def test_a_base_model_opens_with_a_tied_head(tmp_path):
    pytest.importorskip("compressed_tensors")
    export((model := tiny(tie_word_embeddings=True)).model, tmp_path, scheme="row")
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens()).logits
    assert relative_error(logits, model(tokens()).logits) < 0.2


def test_the_old_models_settings_go_with_it(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text("{}")
    export(tiny(), tmp_path, overwrite=True)
    assert not (tmp_path / "hf_quant_config.json").exists()


def test_load_takes_a_config_and_refuses_a_disk(tmp_path):
    export(tiny(), tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path, attention_dropout=0.25)
    taken = load(tmp_path, config=config, attn_implementation="eager").config
    assert (taken.attention_dropout, taken._attn_implementation) == (0.25, "eager")
    assert config.quantization_config
    with pytest.raises(ValueError, match="frozen=False"):
        load(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})


def test_load_downloads_shards_of_any_name(tmp_path, monkeypatch):
    export(tiny(), hub := tmp_path / "hub")
    shard, index = "model-00001-of-00001.safetensors", hub / "model.safetensors.index.json"
    (hub / shard).rename(hub / "layers-0.safetensors")
    index.write_text(index.read_text().replace(shard, "layers-0.safetensors"))
    (cache := tmp_path / "cache").mkdir()

    def download(_, allow_patterns):
        for path in (path for pattern in allow_patterns for path in hub.glob(pattern)):
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_identical(load("publisher/model").state_dict(), load(hub).state_dict())


def model_of_three_layers(family):
    sizes = {"hidden_size": 512, "num_hidden_layers": 3, "vocab_size": 128, "head_dim": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    sizes |= {
        "llama": {"intermediate_size": 1792},
        "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 16},
        "gpt_oss": {"intermediate_size": 128, "num_local_experts": 16},
    }[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_load_and_export_hold_less_than_a_layer_beside_the_model(family, tmp_path, monkeypatch):
    peft, model = pytest.importorskip("peft"), model_of_three_layers(family)
    layer = sum(x.nbytes for x in model.model.layers[0].parameters())
    whole = sum(x.nbytes for x in model.parameters())
    monkeypatch.setattr(_publish, "SHARD_BYTES", layer // 8)

    def peak(function, *args, **options):
        return peak_bytes(lambda _: function(*args, **options), torch.device("cpu"))

    assert peak(export, model, tmp_path / "scaled", stacked_experts=True) < layer
    assert peak(export, model, tmp_path / "base") < layer
    assert peak(load, tmp_path / "base", frozen=False) < whole + layer
    assert peak(load, tmp_path / "base") < whole / 2 + layer
    stacks = None if family == "llama" else ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": r".*\.[a-z]+_proj", "target_parameters": stacks}
    for name, base in (("stored", load(tmp_path / "base")), ("bf16", model)):
        adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))
        assert peak(export, adapted, tmp_path / name) < layer
