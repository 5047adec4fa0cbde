"""A decoder of one's own. All that it says of FP8 is where layers may share a cast."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchfp8

EXPERTS_PER_TOKEN = 2


@dataclass(frozen=True)
class Config:
    vocab_size: int = 256
    dim: int = 128
    hidden_dim: int = 384
    n_layers: int = 2
    n_heads: int = 4
    n_kv_heads: int | None = None  # Fewer than n_heads gives grouped-query attention.
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    n_experts: int | None = None  # For stock_llama.py, where each MLP is then a mixture.

    def __post_init__(self) -> None:
        if self.dim % (2 * self.n_heads):
            raise ValueError(f"dim={self.dim} must be a multiple of 2 * n_heads={self.n_heads}")
        if self.n_heads % self.kv_heads:
            raise ValueError(f"n_kv_heads={self.n_kv_heads} must divide n_heads={self.n_heads}")
        if self.n_experts is not None and self.n_experts < EXPERTS_PER_TOKEN:
            raise ValueError(f"n_experts={self.n_experts} must be {EXPERTS_PER_TOKEN} at least")

    @property
    def head_dim(self) -> int:
        return self.dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads


def rotary_table(config: Config, length: int, device: torch.device | str) -> Tensor:
    """Cosines and sines of every position, shaped (2, length, 1, head_dim / 2)."""
    exponents = torch.arange(0, config.head_dim, 2, device=device).float() / config.head_dim
    positions = torch.arange(length, device=device).float()
    angles = positions[:, None, None] * config.rope_theta**-exponents
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary.to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


@torchfp8.allow_shared_casts
class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.grouped = config.kv_heads != config.n_heads
        self.wq = nn.Linear(config.dim, config.dim, bias=False)
        self.wk = nn.Linear(config.dim, config.kv_heads * config.head_dim, bias=False)
        self.wv = nn.Linear(config.dim, config.kv_heads * config.head_dim, bias=False)
        self.wo = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        # Head counts come from the tensors: under tensor parallelism a rank holds only some.
        heads = (-1, self.head_dim)
        q = rotate(self.wq(x).unflatten(-1, heads), rotary).transpose(1, 2)
        k = rotate(self.wk(x).unflatten(-1, heads), rotary).transpose(1, 2)
        v = self.wv(x).unflatten(-1, heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.wo(mixed.transpose(1, 2).flatten(2))


@torchfp8.allow_shared_casts
class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.dim, config.hidden_dim, bias=False)
        self.w2 = nn.Linear(config.hidden_dim, config.dim, bias=False)
        self.w3 = nn.Linear(config.dim, config.hidden_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Experts(nn.Module):
    """SwiGLU MLPs on rows that are sorted by expert. `offsets` has the end of each one's."""

    def __init__(self, count: int, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(count, 2 * hidden_dim, dim))
        self.down = nn.Parameter(torch.empty(count, dim, hidden_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def multiply(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        return F.grouped_mm(x, weight.to(x.dtype).mT, offs=offsets)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        gate, up = self.multiply(x, self.gate_up, offsets).chunk(2, dim=-1)
        return self.multiply(F.silu(gate) * up, self.down, offsets)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.dim, eps=config.norm_eps)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.dim, eps=config.norm_eps)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotary)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    """Maps tokens (batch, length) to logits (batch, length, vocab_size)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = nn.RMSNorm(config.dim, eps=config.norm_eps)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)
        self.init_weights()

    def init_weights(self) -> None:
        """Also what to call after `to_empty`, for a model built on the meta device."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            elif isinstance(module, nn.RMSNorm):
                nn.init.ones_(module.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        rotary = rotary_table(self.config, tokens.shape[1], tokens.device)
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x, rotary)
        return self.output(self.norm(x))


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
