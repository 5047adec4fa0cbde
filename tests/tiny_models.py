"""transformers models with widths that FP8 checkpoints can hold."""

import torch
import transformers

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_experts": 3}
FAMILIES = {
    "llama": {},
    "phi3": {},
    "qwen3_moe": _EXPERTS,
    "mixtral": {"num_local_experts": 3},
}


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
    config = transformers.AutoConfig.for_model(family, **(sizes | FAMILIES[family] | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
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
