"""A tiny language model of each row of the family table."""

import copy
import functools

import torch
import transformers

from torchfp8._conversion.families import FAMILIES

FUSED_FAMILIES = [name for name, row in FAMILIES.items() if any(x is not None for x in row[:4])]
ONE_OF_EACH_ROW = [*{repr(FAMILIES[x][:4]): x for x in reversed(FUSED_FAMILIES)}.values(), "qwen3"]
# The language models inside these have model types of their own.
MULTIMODAL = ("gemma3", "llama4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
TEXT_TYPES = {name: f"{name}_text" for name in (*MULTIMODAL, "qwen3_5", "qwen3_5_moe")}
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "sliding_window": 8,
}
EXPERTS = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 2),
    **dict.fromkeys(
        ("num_experts_per_tok", "moe_k"), 2
    ),  # All, so that no noise changes the choice.
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("first_k_dense_replace", "moe_layer_start_index"), 0),
    "intermediate_size_mlp": 96,
    "n_shared_experts": 1,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 16}
LATENT |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16)
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
SETTINGS = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT),
    **{x: {"hidden_size": 128, "rope_parameters": SECTIONS} for x in TEXT_TYPES if "_vl" in x},
    **{
        x: {"layer_types": ["full_attention"], "rope_parameters": SECTIONS}
        for x in ("qwen3_5", "qwen3_5_moe")
    },
    "qwen3_next": {"layer_types": ["full_attention"]},
    "phi3": {"partial_rotary_factor": 0.5},
    "glm4_moe": {"use_qk_norm": True},
    "olmoe": {"hidden_size": 128},
    "helium": {"hidden_size": 128},
    "exaone4": {"layer_types": ["sliding_attention"]},
    "smollm3": {"num_hidden_layers": 2, "no_rope_layers": [1, 0]},
    "phimoe": {"router_jitter_noise": 0.0},
}


@functools.cache
def _built(family, **settings):
    model_type = TEXT_TYPES.get(family, family)
    usual = transformers.AutoConfig.for_model(model_type)
    sizes = SIZES | {key: value for key, value in EXPERTS.items() if hasattr(usual, key)}
    if getattr(usual, "sliding_window", None) is None:
        del sizes["sliding_window"]
    sizes |= copy.deepcopy(SETTINGS.get(family, {})) | settings
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if family == "llama4":
            model = transformers.Llama4TextModel(config)
        else:
            model = transformers.AutoModel.from_config(config)
        for parameter in model.parameters():  # So that every norm and branch shows in the output.
            parameter.data += torch.randn_like(parameter) * (0.08 if parameter.dim() > 1 else 0.2)
    return model.train()


def tiny_model(family="llama", device="cpu", **settings):
    return copy.deepcopy(_built(family, **settings)).to(device)


def token_ids(device="cpu"):
    return torch.randint(3, 64, (2, 16), generator=torch.Generator().manual_seed(0)).to(device)


def hidden_states(model, **arguments):
    device = next(model.parameters()).device
    return model(input_ids=token_ids(device), **{"use_cache": False} | arguments).last_hidden_state


def step(model, forward=hidden_states):
    """The output, and all gradients as one vector."""
    model.zero_grad()
    torch.manual_seed(0)
    output = forward(model)
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view_as(output)
    (output * weights.sin()).sum().backward()
    grads = [x.grad for x in model.parameters() if x.grad is not None]
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in grads]
    return output.detach(), torch.cat([x.flatten() for x in whole])
