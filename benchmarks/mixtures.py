"""The mixtures of experts whose layers are measured."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.settings import LLAMA_3_8B, Sizes

# Equal groups in multiples of this are what every rival takes without padding.
ROW_MULTIPLE = 32


@dataclass(frozen=True)
class Mixture:
    name: str
    dim: int
    hidden_dim: int
    experts: int
    per_token: int
    rows: int = 0  # That each expert gets.

    def at(self, sizes: Sizes) -> "Mixture":
        """With the rows that the run's tokens give. A smaller run narrows it as it does Llama."""
        divisor, slots = LLAMA_3_8B.dim // sizes.block.dim, sizes.tokens * self.per_token
        dim, hidden_dim = (16 * math.ceil(x / divisor / 16) for x in (self.dim, self.hidden_dim))
        experts = min(self.experts, slots // ROW_MULTIPLE)
        return replace(self, dim=dim, hidden_dim=hidden_dim, experts=experts, rows=slots // experts)

    @property
    def case(self) -> str:
        return f"{self.name}, {self.experts} of {self.dim}x{self.hidden_dim}, {self.rows} rows each"

    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        """In and out features."""
        return {"gate+up": (self.dim, 2 * self.hidden_dim), "down": (self.hidden_dim, self.dim)}

    def offsets(self, device: torch.device) -> Tensor:
        return self.rows * torch.arange(1, self.experts + 1, dtype=torch.int32, device=device)


MIXTRAL = Mixture("Mixtral-8x7B", dim=4096, hidden_dim=14336, experts=8, per_token=2)
QWEN3 = Mixture("Qwen3-30B-A3B", dim=2048, hidden_dim=768, experts=128, per_token=8)
OLMOE = Mixture("OLMoE-1B-7B", dim=2048, hidden_dim=1024, experts=64, per_token=8)
