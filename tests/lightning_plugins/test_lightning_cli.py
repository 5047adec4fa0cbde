"""The YAML of docs/integrations.md, given to the real LightningCLI."""

import re
import sys
from pathlib import Path

import pytest
import torch

cli = pytest.importorskip("lightning.pytorch.cli")
pytest.importorskip("jsonargparse")


class Network(cli.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)


def test_the_documented_config_gives_the_plugin(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/integrations.md").read_text(encoding="utf-8")
    (tmp_path / "config.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "config.yaml", "--trainer.devices=1"])
    made = cli.LightningCLI(Network, run=False, seed_everything_default=False)
    layer = made.trainer.precision_plugin.convert_module(made.model).layer
    assert (layer.recipe.name, layer.weight.dtype) == ("rowwise", torch.bfloat16)
