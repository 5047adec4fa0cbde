"""What one run measures: its device, sizes and effort."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from examples.llama import Config

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8")
LLAMA_3_8B = Config(dim=4096, hidden_dim=14336, n_heads=32, n_kv_heads=8)
MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")

RowKey = tuple[str, str, str]  # A measurement's table, case and rival.


@dataclass(frozen=True)
class Sizes:
    block: Config
    sequences: int
    length: int
    sweep_widths: tuple[int, ...]
    ceiling_side: int  # Of the square copy and GEMM that give the floors.
    classes: int  # Of the loss.
    rounds: int = 11
    sample_seconds: float = 0.03
    pool_bytes: int = 256 << 20  # Inputs rotate through at least this much, to outgrow the cache.
    portable_side: int = 1024  # Of the any-machine targets' Linear.

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


SIZES = {
    "full": Sizes(
        LLAMA_3_8B,
        sequences=4,
        length=4096,
        sweep_widths=(256, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192),
        ceiling_side=8192,
        classes=128_256,
    ),
    "small": Sizes(
        Config(dim=512, hidden_dim=1792, n_heads=4, n_kv_heads=1),
        sequences=4,
        length=256,
        sweep_widths=(128, 256, 512, 1024),
        ceiling_side=2048,
        classes=16_032,
    ),
    "smoke": Sizes(
        Config(dim=128, hidden_dim=256, n_heads=4, n_kv_heads=2),
        sequences=2,
        length=64,
        sweep_widths=(128, 256),
        ceiling_side=128,
        classes=256,
        rounds=2,
        sample_seconds=0,
        pool_bytes=0,
        portable_side=32,
    ),
}


def every_row(_: RowKey) -> bool:
    return True


@dataclass(frozen=True)
class Settings:
    device: torch.device
    size: str
    recipes: tuple[str, ...] = RECIPES
    models: tuple[str, ...] = MODELS
    #: A race asks this before each turn of a rival. See Note [Rows] in headline.py.
    admits: Callable[[RowKey], bool] = every_row
    compiler: Callable[..., Any] | None = None  # In place of the usual backend.

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.size]

    @property
    def dtype(self) -> torch.dtype:
        """What people train in without FP8. Most CPUs have no fast bf16 GEMM."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    @property
    def backend(self) -> Callable[..., Any] | str:
        """A smoke run only shows that the code works, so it skips code generation."""
        return self.compiler or ("aot_eager" if self.size == "smoke" else "inductor")

    @property
    def capability(self) -> tuple[int, int]:
        """Of the GPU, and (0, 0) on a CPU."""
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_capability(self.device) if on_gpu else (0, 0)

    def on_cpu(self) -> "Settings":
        size = "small" if self.size == "full" else self.size
        return replace(self, device=torch.device("cpu"), size=size)

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """In and out features of the block's projections, with those of one input joined."""
        block = self.sizes.block
        return {
            "qkv": (block.dim, block.dim + 2 * block.kv_heads * block.head_dim),
            "out": (block.dim, block.dim),
            "gate+up": (block.dim, 2 * block.hidden_dim),
            "down": (block.hidden_dim, block.dim),
        }
