"""transformers' own Llama at given sizes, which the demo trains and the benchmark times."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig


def stock_config(sizes: Any, family: str = "llama") -> PreTrainedConfig:
    """`sizes` is a Config of llama.py. With experts, it is a Mixtral, with two for each token."""
    settings = {
        "vocab_size": sizes.vocab_size,
        "hidden_size": sizes.dim,
        "intermediate_size": sizes.hidden_dim,
        "num_hidden_layers": sizes.n_layers,
        "num_attention_heads": sizes.n_heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rms_norm_eps": sizes.norm_eps,
        "rope_theta": sizes.rope_theta,
        "use_cache": False,
    }
    if sizes.n_experts:
        family = "mixtral"
        settings |= {
            "num_local_experts": sizes.n_experts,
            "intermediate_size": sizes.hidden_dim // 2,
        }
    return AutoConfig.for_model(family, **settings)


def language_model(sizes: Any) -> nn.Module:
    return AutoModelForCausalLM.from_config(stock_config(sizes))


class Block(nn.Module):
    """One decoder layer, with causal attention. It takes the results of `tables` too."""

    def __init__(self, sizes: Any, family: str = "llama") -> None:
        super().__init__()
        config = stock_config(sizes, family)
        config.num_hidden_layers, config.vocab_size = 1, 8
        model = AutoModel.from_config(config)
        self.layer, self.head_dim = model.layers[0], sizes.head_dim

    def tables(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines for an input like this, each [1, length, head_dim]."""
        rates = 1e4 ** -torch.linspace(0, 1, self.head_dim // 2, device=like.device)
        angles = torch.arange(like.shape[1], device=like.device)[None, :, None] * rates.repeat(2)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.layer(x, position_embeddings=(cos, sin))
