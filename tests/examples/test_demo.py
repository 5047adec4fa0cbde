import codecs
import importlib
import json
import math
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from examples.corpus import Corpus, read_text
from examples.llama import Config, Llama
from examples.saved_bytes import saved_bytes

TEXT = "the quick brown fox jumps over the lazy dög\n" * 40


@pytest.fixture
def demo(monkeypatch):
    """The script, with a model that trains in a moment."""
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    script = importlib.import_module("train_lm")
    model = Config(dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    tiny = script.Setup(model, sequences=4, length=32, steps=25, learning_rate=2e-2)
    monkeypatch.setattr(script, "SETUPS", dict.fromkeys(script.SETUPS, tiny))
    monkeypatch.setattr(script, "LOSS_SETUPS", dict.fromkeys(script.SETUPS, replace(tiny, steps=2)))
    return script


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode())
    return tmp_path / "text"


def test_every_preset_learns_and_has_a_row(demo, device, text, tmp_path, capsys):
    demo.main(["--text", str(text), "--recipe", "all", "--device", device, "--out", str(tmp_path)])
    out, err = capsys.readouterr()
    rows = re.findall(r"^\| (\w+) +\| +([\d.]+) \|.* MB, ([\d.]+)x \|$", out, re.MULTILINE)
    assert [name for name, *_ in rows] == ["unconverted", *demo.PRESETS]
    assert all(float(loss) < math.log(len(set(TEXT))) for _, loss, _ in rows)
    assert ("too narrow to gain speed" in out) == (device == "cpu")
    assert "25/25" in err
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    unconverted, tensorwise, *others = json.loads((tmp_path / "runs.json").read_text())
    assert tensorwise["saved_bytes"] < unconverted["saved_bytes"]
    assert all(run["curve"] != unconverted["curve"] for run in (tensorwise, *others))
    assert [step for step, _ in tensorwise["curve"]] == [10, 20, 25]


def test_a_mixture_of_experts_learns(demo, device, text, tmp_path):
    demo.main(["--text", str(text), "--experts", "4", "--device", device, "--out", str(tmp_path)])
    unconverted, converted = json.loads((tmp_path / "runs.json").read_text())
    assert converted["validation_loss"] < math.log(len(set(TEXT)))
    assert converted["saved_bytes"] < unconverted["saved_bytes"]
    model = demo.build_model(Config(n_experts=4), "tensorwise", False, torch.device("meta"))
    assert demo.torchfp8.summary(model).fp8_share > 0.9


def test_a_seed_fixes_a_run(demo):
    setup, corpus = replace(demo.SETUPS["cpu"], steps=1), Corpus(TEXT, 32)
    first, again, other = (
        demo.train(setup, corpus, "tensorwise", seed, False, torch.device("cpu")).validation_loss
        for seed in (0, 0, 1)
    )
    assert first == again != other


def test_the_table_shows_means_over_seeds(demo):
    def runs(recipe, losses, saved):
        return [demo.Run(recipe, 0, loss, 1000 * loss, saved, []) for loss in losses]

    table = demo.closing_table(
        {"unconverted": runs("unconverted", (1, 3), 4e6), "mxfp8": runs("mxfp8", (2, 2.04), 3e6)}
    )
    cells = [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]
    assert cells == ["mxfp8", "2.0200", "+1.00%", "2,020", "3.0 MB, 0.75x"]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r")),
    ],
    ids=["bom", "crlf", "cr"],
)
def test_a_text_reads_the_same_however_it_was_saved(text, saved):
    text.write_bytes(saved)
    assert read_text(text) == TEXT


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (None, "cannot read"),
        (b"", "the text has 0 bytes"),
        (b"x" * 329, "need at least 330"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
        (b"plain words " * 40 + b"\0", "Save it as UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16", "cp1252", "nul"],
)
def test_an_unusable_text_is_refused(demo, tmp_path, capsys, saved, message):
    if saved is not None:
        (tmp_path / "text").write_bytes(saved)
    with pytest.raises(SystemExit):
        demo.main(["--text", str(tmp_path / "text"), "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_directory_gives_each_text_once_and_names_what_it_leaves_out(tmp_path, capsys):
    files = {"a.py": "one", "copy.txt": "one", "b/c/d.MD": "\ufefftwo", "b/e.rst": "three"}
    files |= dict.fromkeys(("f.bin", ".git/g.txt", "._a.py", "site-packages/h.py"), "unwanted")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    (tmp_path / "old.txt").write_bytes(TEXT.encode("cp1252"))
    assert sorted(read_text(tmp_path).split("\n")) == ["one", "three", "two"]
    assert re.match(r"Left out 1 of 5 files: .*old.txt is not UTF-8", capsys.readouterr().err)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=r"holds no UTF-8 file that ends in \.md"):
        read_text(tmp_path / "empty")


def test_the_loss_run_reads_pythons_library(demo, device, tmp_path, monkeypatch, capsys):
    (tmp_path / "module.py").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(demo, "sysconfig", SimpleNamespace(get_path={"stdlib": tmp_path}.get))
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # As on a GPU machine with no network.
    demo.main(["--loss-run", "--device", device, "--out", str(tmp_path)])
    out = capsys.readouterr().out
    assert "1,620 bytes to train on" in out
    assert "Each run: 2 steps" in out
    assert "Install matplotlib" in out


def test_the_loss_run_has_100m_parameters_on_a_gpu(demo):
    with torch.device("meta"):
        model = Llama(importlib.import_module("setups").LOSS_SETUPS["cuda"].model)
    assert sum(each.numel() for each in model.parameters()) == pytest.approx(1e8, rel=0.05)


def test_training_never_sees_the_held_out_text():
    corpus = Corpus("ab" * 45 + "yz" * 5, length=9)
    inputs, targets = next(corpus.training_batches(500, seed=0))
    assert set(torch.cat([inputs, targets]).unique().tolist()) == set(b"ab")
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    [(inputs, targets)] = corpus.validation_batches(4)
    assert (bytes(inputs[0].tolist()), bytes(targets[0].tolist())) == (b"yzyzyzyzy", b"zyzyzyzyz")


def test_the_model_cannot_see_ahead(device):
    model = Llama(Config(dim=32, hidden_dim=64, n_heads=4, n_kv_heads=2)).to(device)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]], device=device))
    assert torch.isclose(first, second, atol=1e-6).all(-1).tolist() == [True, True, False, False]


def test_saved_bytes_counts_a_storage_once_and_no_parameter(device):
    class Twice(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + super().forward(x)

    x = torch.randn(8, 32, device=device, requires_grad=True)
    assert saved_bytes(Twice(32, 64, device=device), x) == x.nbytes
