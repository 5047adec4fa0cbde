"""The host memory that a mixture takes as it loads from an FP8 checkpoint, and as LoRA trains
its attention and experts.
"""

import ctypes
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement
from benchmarks.mixtures import QWEN3
from benchmarks.settings import Settings

MEMORY = "FP8 checkpoint, peak resident memory"
RANK, TOKENS = 4, 256
LAYERS = {"small": 8, "full": 32}
M_MMAP_THRESHOLD = -3
BF16, LOAD, TRAIN = "the weights in bf16", "load", f"LoRA of rank {RANK}"


def write_mixture(folder: Path, dim: int, hidden_dim: int, layers: int) -> int:
    """Gives the number of its weights."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=dim,
        moe_intermediate_size=hidden_dim,
        num_hidden_layers=layers,
        num_experts=8,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torchfp8.hf.export(model, folder, scheme="block")
    return model.num_parameters()


def resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of under 32 MiB. These stacks are that small, and real ones not."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)


def peaks(folder: Path) -> tuple[int, int]:
    """The process's growth by the end of `load`, and of two steps."""
    import peft

    Path("/proc/self/clear_refs").write_text("5")  # It resets VmHWM.
    before = resident("VmRSS")
    model = torchfp8.hf.load(folder)
    loaded = resident("VmHWM") - before
    model.gradient_checkpointing_enable()
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=RANK, target_modules=r".*\.[qkvo]_proj", target_parameters=stacks)
    model = peft.get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)
    for tokens in torch.randint(1024, (2, 1, TOKENS)):  # The second has AdamW's state beside it.
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loaded, resident("VmHWM") - before


def checkpoints(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    """With Qwen3-30B-A3B's widths, on the CPU. A tiny model goes first, for the imports' sake."""
    tiny = 128, 128, 1
    sizes = (
        tiny if settings.size == "smoke" else (QWEN3.dim, QWEN3.hidden_dim, LAYERS[settings.size])
    )
    fresh_process = ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), return_freed_memory
    )
    with tempfile.TemporaryDirectory() as root, fresh_process:
        folders = Path(root, "tiny"), Path(root, "mixture")
        write_mixture(folders[0], *tiny)
        weights = write_mixture(folders[1], *sizes)
        measured = list(fresh_process.map(peaks, folders))[-1]
    case = f"{weights / 1e6:.0f}M weights, {TOKENS} tokens"
    for name, value in zip((BF16, LOAD, TRAIN), (2 * weights, *measured), strict=True):
        yield Measurement(MEMORY, case, name, "B", value)
