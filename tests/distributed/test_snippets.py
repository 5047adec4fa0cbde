"""Runs the snippets of docs/distributed.md, which need two ranks, in order and in one namespace."""

import re
from pathlib import Path

import pytest
import torch

import torchfp8

PAGE = Path(__file__).parents[2] / "docs" / "distributed.md"


def test_the_snippets_run(device, pools):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("the page chooses its own device")
    pools.run(2, run_snippets, device=device)


def run_snippets(device):
    text, names = PAGE.read_text(encoding="utf-8"), {}
    blocks = re.findall(r"^```py\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert len(blocks) == text.count("```py") > 0
    exec(blocks[0], names)
    assert "gathered as FP8" in str(torchfp8.summary(names["model"]))
    for block in blocks[1:]:
        exec(block, names)
    assert names["mlp"].w1.weight.grad is not None
