"""Tiny experts, of transformers and of a user, with their inputs."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

transformers = pytest.importorskip("transformers")

WIDTH, INNER, EXPERTS = 32, 64, 4
SIZES = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "olmoe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": INNER,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER, "head_dim": 16},
}


def config_of(family):
    return transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])


def language_model(device, family="mixtral"):
    return transformers.AutoModelForCausalLM.from_config(config_of(family)).to(device)


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def experts_of(device, family="mixtral"):
    modules = language_model(device, family).named_modules()
    return randomized(next(module for name, module in modules if name.endswith(".experts")))


def routed(device, tokens=24, seed=0):
    """The last expert is idle."""
    torch.manual_seed(seed)
    scores, index = torch.rand(tokens, EXPERTS - 1, device=device).topk(2)
    return (
        torch.randn(tokens, WIDTH, device=device).requires_grad_(),
        index,
        scores.requires_grad_(),
    )


def step(module, inputs, forward=None):
    """The output, then the gradients of the inputs and of the parameters."""
    output = (module if forward is None else forward)(*inputs)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, output.new_ones(output.shape))]


class Calls(TorchDispatchMode):
    """Counts the FP8 products, the casts and the fused gates."""

    products = weight_casts = gates = token_casts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name()
        self.products += name == "torchfp8::_grouped_scaled_mm"
        self.weight_casts += name == "torchfp8::_grouped_quantize" and args[0].dim() == 3
        self.token_casts += name == "torchfp8::_grouped_quantize" and args[0].dim() == 2
        self.gates += name.startswith("torchfp8::_gate_")
        return func(*args, **(kwargs or {}))


def check_converts(plain, inputs, products=6):
    converted = converted_copy(plain)
    with Calls() as calls:
        actual = step(converted, inputs)
    assert calls.products == products
    expected = step(plain, inputs)
    assert_fp8_rounding_of(actual[0], expected[0])
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert (ours - theirs).norm() <= 0.2 * theirs.norm()
    # What is left with FP8 off is our routing, which must be exactly the original's.
    with torchfp8.autocast(recipe=torchfp8.Recipe(None, None, None)):
        torch.testing.assert_close(step(converted, inputs), expected, rtol=1e-3, atol=1e-3)
    with torchfp8.autocast(enabled=False):
        assert_identical(converted(*inputs), expected[0])


def swiglu_experts(w1, w2, w3, x, counts):
    offsets = counts.cumsum(0, dtype=torch.int32)
    gate = torch._grouped_mm(x.bfloat16(), w1.bfloat16().transpose(-2, -1), offs=offsets)
    up = F.grouped_mm(x.bfloat16(), w3.mT.to(torch.bfloat16), offs=offsets)
    return torch._grouped_mm(F.silu(gate) * up, w2.bfloat16().mT, offsets).type_as(x)


class OwnExperts(nn.Module):
    """In torchtitan's manner: fp32 parameters, and a helper that multiplies their bf16 copies."""

    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (nn.Parameter(torch.empty(EXPERTS, INNER, WIDTH)) for _ in range(2))
        self.w2 = nn.Parameter(torch.empty(EXPERTS, WIDTH, INNER))

    def forward(self, x, counts):
        return swiglu_experts(self.w1, self.w2, self.w3, x, counts)


def sorted_tokens(device, tokens=24, seed=0):
    torch.manual_seed(seed)
    counts = torch.randint(EXPERTS, (tokens,), device=device).bincount(minlength=EXPERTS)
    return torch.randn(tokens, WIDTH, device=device, requires_grad=True), counts
