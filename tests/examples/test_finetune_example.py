import importlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = [f"w{index}" for index in range(32)]


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("finetune").main


@pytest.fixture
def arguments(tmp_path):
    """Names a tiny local model, and a text that counts in a circle."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "in")
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=32,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    paths = [tmp_path / "in", "--text", tmp_path / "text", "--output", tmp_path / "out"]
    return [*map(str, paths), "--length", "17", "--prompt", "w3 w4"]


def test_the_reloaded_model_has_learned_the_text(finetune, arguments, device, capfd):
    options = ["--steps", "40", "--learning-rate", "1e-2", "--device", device]
    finetune([*arguments, *options, "--recipe", "unconverted", "rowwise"])
    output = capfd.readouterr().out
    row = r"(\w+) +(\d+)% +(\d+) +([\d.]+) +([\d.]+) before, ([\d.]+) after"
    runs = re.findall(row, output)
    assert [run[:2] for run in runs] == [("unconverted", "0"), ("rowwise", "92")]  # No head.
    assert all(float(before) > 3 and float(after) < 0.69 for *_, before, after in runs)
    assert float(runs[1][3]) == pytest.approx(int(runs[1][2]) / int(runs[0][2]), rel=0.05, abs=0.01)
    assert "Reloaded without torchfp8: 'w3 w4 w5 w6 w7" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "rows"], "unknown recipe 'rows'"),
        (["--length", "100"], "the text has 640 tokens"),
        (["--steps", "0"], "'0' is not a whole number"),
    ],
)
def test_bad_options_are_refused(finetune, arguments, capfd, options, message):
    with pytest.raises(SystemExit):
        finetune([*arguments, *options])
    assert message in capfd.readouterr().err


def test_the_benchmark_compares_a_pretrained_model_with_its_conversions(
    arguments, device, tmp_path
):
    from benchmarks import __main__, pretrained

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments[0])
    options = ["--model", arguments[0], "--recipe", "rowwise", "--device", device]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "read_text", lambda: tokenizer.decode(list(range(32)) * 8))
        assert __main__.main(["--section", "pretrained", *options, "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["measurements"]
    kl, cosine = (
        {row["rival"]: row["value"] for row in rows if row["table"] == table}
        for table in (pretrained.KL, pretrained.COSINE)
    )
    assert 0 < kl["rowwise"] < kl["rowwise, head too"] < 0.01
    assert 0.98 < cosine["rowwise, head too"] < cosine["rowwise"] < 1


def test_the_benchmark_times_fine_tuning_beside_the_unconverted_model(
    arguments, device, monkeypatch
):
    from benchmarks import finetuning, settings

    monkeypatch.setattr(finetuning, "read_text", lambda: " ".join(WORDS * 8))
    monkeypatch.setitem(settings.SIZES, "smoke", replace(settings.SIZES["smoke"], length=16))
    chosen = settings.Settings(torch.device(device), "smoke", models=(arguments[0],))
    rows = list(finetuning.finetuning(chosen, None))
    assert [row.rival for row in rows if row.value] == [
        "unconverted",
        "torchfp8 tensorwise",
        "torchfp8 tensorwise fused",
    ]
