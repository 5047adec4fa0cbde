"""LoRA on an FP8 mixture under FSDP2, from `hf.load` to `hf.export`."""

import copy
import importlib
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parallel_support import mesh_of
from torch.distributed.fsdp import fully_shard

import torchfp8

transformers, tokenizers, _ = map(pytest.importorskip, ("transformers", "tokenizers", "peft"))
from tiny_models import tiny, with_lora  # noqa: E402

WORDS = [f"w{index}" for index in range(32)]


def weights_in(directory):
    return [path.read_bytes() for path in sorted(directory.glob("*.safetensors"))]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "block"), ("llama4_text", "row")])
def test_sharded_experts_export_what_whole_ones_do(device, tmp_path, family, scheme):
    torch.manual_seed(0)
    torchfp8.hf.export(tiny(family), tmp_path / "base", scheme=scheme)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    base = torchfp8.hf.load(tmp_path / "base", device_map=device)
    whole = with_lora(base, target_modules=["q_proj"], target_parameters=stacks)
    model = copy.deepcopy(whole)
    for unit in (*model.base_model.model.model.layers, model):
        fully_shard(unit, mesh=mesh_of(device))
    for name, each in (("sharded", model), ("whole", whole)):
        torchfp8.hf.export(each, tmp_path / name, scheme=scheme)
    assert weights_in(tmp_path / "sharded") == weights_in(tmp_path / "whole")
    assert weights_in(tmp_path / "sharded") != weights_in(tmp_path / "base")


@pytest.mark.ranks(2)
def test_the_example_resumes_and_transformers_shows_the_gain(device, tmp_path):
    if dist.get_rank() == 0:
        torchfp8.hf.export(tiny("qwen3_moe"), tmp_path / "in")
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)})
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
            tmp_path / "in"
        )
        (tmp_path / "text").write_text(" ".join(WORDS * 20))
    dist.barrier()
    said, start = [], subprocess.run
    options = f"--length 17 --learning-rate 1e-2 --device {device} --text".split()

    def run(output, steps, evaluates=False):
        def evaluate(*args, **kwargs):
            if evaluates:  # It takes seconds to start.
                said.append(start(*args, **kwargs, stdout=subprocess.PIPE).stdout)

        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parents[2] / "examples")
            example = importlib.import_module("lora_experts")
            patch.setattr(example, "say", said.append)
            patch.setattr(subprocess, "run", evaluate)
            given = [tmp_path / "in", *options, tmp_path / "text", "--output", tmp_path / output]
            example.run(
                example.argument_parser().parse_args([*map(str, given), f"--steps={steps}"])
            )

    run("whole", 8)
    run("resumed", 4)
    said.clear()
    run("resumed", 8, evaluates=True)
    assert "Resumed after step 4" in said
    assert weights_in(tmp_path / "resumed/fp8") == weights_in(tmp_path / "whole/fp8") != []
    if dist.get_rank() == 0:
        before, after, served = map(float, re.findall(r"Held-out .*: (.*)", "\n".join(said)))
        assert before - after > 0.5
        assert (before - served) / (before - after) == pytest.approx(1, abs=0.05)
