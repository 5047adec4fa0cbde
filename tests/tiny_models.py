"""transformers models with widths that FP8 checkpoints can hold."""

import copy

import torch
import transformers

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_experts": 3}
_LINEAR_ATTENTION = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{x}_heads": 2 for x in ("key", "value")},
    **{f"linear_{x}_head_dim": 64 for x in ("key", "value")},
}
_LATENT_ATTENTION = {
    "kv_lora_rank": 128,
    "q_lora_rank": 128,
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 64),
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
}
#: The settings of each family's text model.
FAMILIES = {
    "llama": {},
    "phi3": {},
    "qwen3_moe": _EXPERTS,
    "mixtral": {"num_local_experts": 3},
    "deepseek_v3": _EXPERTS | _LATENT_ATTENTION | _GROUPED_EXPERTS,
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "llama4_text": {"intermediate_size_mlp": 128, "num_local_experts": 3},
    "gemma3": {},
    "llava": {},
    "qwen2_5_vl": _ROPE,
    "qwen3_5": _LINEAR_ATTENTION,
    "qwen3_5_moe": _LINEAR_ATTENTION | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_vl_moe": _EXPERTS | _ROPE,
}
_WIDTHS = {"hidden_size": 128, "intermediate_size": 128}
_VIT = _WIDTHS | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_QWEN_VIT = _WIDTHS | {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 16}
VISION = {
    "gemma3": _VIT | {"vision_use_head": False},
    "llava": _VIT,
    "qwen2_5_vl": _QWEN_VIT,
    "qwen3_5": _QWEN3_VIT,
    "qwen3_5_moe": _QWEN3_VIT,
    "qwen3_vl_moe": _QWEN3_VIT | {"deepstack_visual_indexes": []},
}


def auto_class(family):
    is_multimodal = family in VISION
    return getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )


def tiny(family="llama", dtype=torch.bfloat16, **settings):
    sizes = {
        "vocab_size": 128,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    settings = copy.deepcopy(sizes | FAMILIES[family] | settings)
    if family in VISION:
        settings = {"text_config": settings, "vision_config": dict(VISION[family])}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = auto_class(family).from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.dim() > 1:  # So that the scale of another tile would show.
            parameter.data *= torch.linspace(0.3, 3, parameter.shape[-2])[:, None]
            parameter.data *= torch.linspace(2, 0.5, parameter.shape[-1])
    return model.eval()


def tokens(device="cpu"):
    return torch.arange(2, 34, device=device).view(2, 16)


def with_lora(model, **settings):
    import peft

    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 4} | settings)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    return model
