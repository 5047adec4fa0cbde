"""Checks a row of the family table against its class's own outputs and gradients.

A release of transformers may change any forward. So each class is run once, as a tiny instance
with no FP8 layer, both ways.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._conversion import families
from torchfp8._nn.patterns import Attention, DecoderLayer, Mlp, Pattern

_WIDTH, _HEAD, _LENGTH = 64, 32, 5
_SIZES = {"hidden_size": _WIDTH, "head_dim": _HEAD, "num_attention_heads": 2}

Forward = Callable[..., Any]


def on_a_new_thread(work: Callable[[], Any]) -> Any:
    """There it is outside the caller's modes: autocast, fake tensors, a default device."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def agrees(module: nn.Module, cls: Any, fused: Forward) -> bool:
    """Whether `fused` gives what the forward of `cls` gives, on something like `module`."""
    pattern = families.pattern_of(cls)

    def compare() -> bool:
        generator = torch.Generator().manual_seed(0)

        def sample(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        with torch.device("meta"):  # It draws none of the user's random numbers.
            tiny = _tiny(module, cls, pattern).eval()
        for each in tiny.modules():
            for name, old in each.named_parameters(recurse=False):
                each._parameters[name] = nn.Parameter(sample(*old.shape) / 4)
        x = sample(2, _LENGTH, _WIDTH).requires_grad_()
        arguments = (
            _arguments(cls, sample) if isinstance(pattern, (Attention, DecoderLayer)) else {}
        )

        def results(forward: Forward) -> tuple[Tensor, ...]:
            output = forward(tiny, x, **arguments)
            output = output[0] if isinstance(pattern, Attention) else output
            return output, *torch.autograd.grad(output.sin().sum(), (x, *tiny.parameters()))

        expected = results(cls.forward)
        pairs = zip(results(fused), expected, strict=True)
        return all((a - b).norm() <= 1e-3 * b.norm() + 1e-3 for a, b in pairs)

    try:
        return on_a_new_thread(compare)
    except Exception:  # Whatever its code raises here, it is not what the row describes.
        return False


def _arguments(cls: type, sample: Callable[..., Tensor]) -> dict[str, object]:
    """gpt-oss has one angle for each pair of features, and Llama 4 a complex number."""
    width = _HEAD // 2 if cls.__name__.startswith(("GptOss", "Llama4")) else _HEAD
    tables = sample(2, _LENGTH, width), sample(2, _LENGTH, width)
    return {
        "position_embeddings": torch.complex(*tables) if "Llama4" in cls.__name__ else tables,
        "position_ids": torch.arange(_LENGTH)[None],
        "attention_mask": None,
    }


def _tiny(module: Any, cls: Any, pattern: Pattern | None) -> Any:
    if isinstance(pattern, Attention):
        config = copy.deepcopy(module.config)
        vars(config).update(_SIZES, num_key_value_heads=2, _attn_implementation_internal="eager")
        return cls(config, module.layer_idx)
    tiny = object.__new__(cls)
    nn.Module.__init__(tiny)
    vars(tiny).update({k: x for k, x in vars(module).items() if k[0] != "_" and k != "forward"})
    if isinstance(pattern, Mlp):
        for name in (*pattern.first, pattern.down):
            packs = pattern.packed and name != pattern.down
            tiny.add_module(name, nn.Linear(_WIDTH, _WIDTH * (1 + packs)))
        setattr(tiny, pattern.activation, nn.functional.silu)
    elif isinstance(pattern, DecoderLayer):
        for name in filter(None, (*pattern.attention_norms, *pattern.mlp_norms)):
            tiny.add_module(name, nn.LayerNorm(_WIDTH))
        for name in pattern.idle:
            tiny.add_module(name, nn.Identity())
        tiny.self_attn = _Branch(returns_pair=True)
        tiny.mlp = _Branch(returns_pair=cls.__name__.startswith("GptOss"))
    else:
        tiny.weight = nn.Parameter(torch.empty(_WIDTH))
    return tiny


class _Branch(nn.Linear):
    """Stands for attention or an MLP. Its result shows which arguments it was given."""

    def __init__(self, returns_pair: bool) -> None:
        super().__init__(_WIDTH, _WIDTH)
        self.returns_pair = returns_pair

    def forward(self, hidden_states: Tensor, **arguments: object) -> Any:  # type: ignore[override]
        output = super().forward(hidden_states).tanh() + len(arguments)
        return (output, None) if self.returns_pair else output
