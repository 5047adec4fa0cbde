"""What a whole fine-tune takes: the peak memory of a step, optimizer included, and the loss.

Memory is measured on Llama-3-8B with all of its layers, but with its widths, its vocabulary, LoRA's
rank and the tokens divided by one factor. Each large tensor has two of those as its sides, so the
peak shrinks by the factor's square, and is multiplied by that again.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Step, guarded, peak_bytes
from benchmarks.portable import has_bf16_instructions
from benchmarks.rivals import OURS, UNCONVERTED
from benchmarks.settings import LLAMA_3_8B, Settings
from examples.corpus import VOCAB_SIZE, Corpus, read_text
from examples.stock_llama import language_model

PEAK = "Llama-3-8B at 8,192 tokens, peak memory of a step, scaled up from a narrower model"
LOSS = "Held-out loss of a small Llama, trained in bf16"
TOKENS, LAYERS, VOCABULARY, LORA_RANK = 8192, 32, 128_256, 16
FACTORS = {"full": 4, "small": 16, "smoke": 64}
STEPS = {"full": 2000, "small": 200, "smoke": 2}
SEQUENCES, LENGTH, HELD_OUT_BATCHES = 8, 64, 32
SMALL_LLAMA = replace(
    LLAMA_3_8B, dim=128, hidden_dim=448, n_heads=4, n_kv_heads=1, n_layers=2, vocab_size=VOCAB_SIZE
)
ADAMW, ADAMW_FP8, FLASH = "AdamW", "AdamWFp8", "FlashAdamW"


@dataclass(frozen=True)
class Setup:
    converted: bool = False  # With the fused loss.
    optimizer: str = ADAMW
    lora: bool = False
    stored: bool = False
    steps_in_backward: bool = False  # FlashOptim's gradient release.

    @property
    def name(self) -> str:
        parts = (OURS if self.converted else UNCONVERTED, self.stored and "stored", self.optimizer)
        return ", ".join(filter(None, (*parts, self.steps_in_backward and "released")))


BASELINE, SMALL_STATE = Setup(), Setup(True, ADAMW_FP8)
FULL = (
    BASELINE,
    Setup(False, ADAMW_FP8),
    Setup(True),
    SMALL_STATE,
    Setup(True, FLASH),
    Setup(True, FLASH, steps_in_backward=True),
)
LORA = (Setup(lora=True), Setup(True, lora=True), Setup(True, lora=True, stored=True))
CHECKPOINTED = "Full, checkpointed"
CASES = {
    CHECKPOINTED: (FULL, True),
    "Full": (FULL, False),
    "LoRA, checkpointed": (LORA, True),
    "LoRA": (LORA, False),
}


def why_absent(setup: Setup, settings: Settings) -> str | None:
    package = {ADAMW_FP8: "torchao", FLASH: "flashoptim"}.get(setup.optimizer)
    if package and find_spec(package) is None:
        return "not installed"
    return "needs a GPU" if setup.optimizer == FLASH and settings.device.type != "cuda" else None


def product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """NumPy holds the fp32 copies, so that they count toward no peak."""
    result = a.new_empty(len(a), b.shape[1])
    if a.dtype != torch.bfloat16:
        return torch.mm(a, b, out=result)

    def wide(like: Tensor) -> Tensor:
        order = "C" if like.is_contiguous() else "F"
        return torch.from_numpy(np.empty(like.shape, np.float32, order))

    return result.copy_(torch.mm(wide(a).copy_(a), wide(b).copy_(b), out=wide(result)))


@contextmanager
def fast_bf16_products() -> Iterator[None]:
    """On a CPU without bf16 instructions, torch's own take up to 60 times as long as fp32's."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not has_bf16_instructions():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That it replaces a kernel.
                library.impl("mm", product_in_fp32, "CPU")
        yield


def optimizer_for(model: nn.Module, setup: Setup) -> torch.optim.Optimizer:
    trained = [x for x in model.parameters() if x.requires_grad]
    options = {"lr": 1e-3, "weight_decay": 0.0}
    if setup.optimizer == ADAMW:
        return torch.optim.AdamW(trained, fused=True, **options)
    if setup.optimizer == ADAMW_FP8:
        from torchao.optim import AdamWFp8

        return AdamWFp8(trained, bf16_stochastic_round=True, **options)
    import flashoptim

    optimizer = flashoptim.FlashAdamW(trained, **options)
    if setup.steps_in_backward:
        flashoptim.enable_gradient_release(model, optimizer)
    return optimizer


def prepared(model: nn.Module, setup: Setup, settings: Settings, rank: int) -> nn.Module:
    """A copy, on the device."""
    model = copy.deepcopy(model)
    if setup.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    if setup.converted:
        recipe = settings.recipes[0]
        torchfp8.convert_to_float8(model, recipe, fuse_loss=True, store_frozen=setup.stored)
    return model.to(settings.device).train()


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):  # As the Trainer's bf16=True.
        return model(tokens, labels=tokens, use_cache=False).loss


def training(
    model: nn.Module, setup: Setup, batches: Tensor, compiles: bool
) -> tuple[Step, torch.optim.Optimizer]:
    """`compiles` is for torchao's step, which otherwise holds a whole weight in fp32."""
    optimizer = optimizer_for(model, setup)

    def step(call: int) -> None:
        loss_of(model, batches[call % len(batches)]).backward()
        if not setup.steps_in_backward:
            with torch.compiler.set_stance("default" if compiles else "force_eager"):
                optimizer.step()
            optimizer.zero_grad()

    return step, optimizer


def held_bytes(x: object) -> int:
    """A quantized tensor, or FlashOptim's state, holds its parts as attributes."""
    if type(x) in (Tensor, nn.Parameter):
        return x.nbytes
    if hasattr(x, "__tensor_flatten__"):
        return sum(held_bytes(getattr(x, name)) for name in x.__tensor_flatten__()[0])
    return sum(map(held_bytes, getattr(x, "__dict__", {}).values()))


def peak_of(model: nn.Module, setup: Setup, settings: Settings, tokens: Tensor) -> int:
    step, optimizer = training(model, setup, tokens[None], compiles=settings.size != "smoke")
    step(0)  # It makes the optimizer's state.
    state = (x for of_parameter in optimizer.state.values() for x in of_parameter.values())
    return sum(map(held_bytes, (*model.parameters(), *state))) + peak_bytes(step, settings.device)


def memory(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    factor = FACTORS[settings.size]
    sizes = replace(
        LLAMA_3_8B,
        dim=LLAMA_3_8B.dim // factor,
        hidden_dim=LLAMA_3_8B.hidden_dim // factor,
        vocab_size=VOCABULARY // factor,
        n_layers=1 if settings.size == "smoke" else LAYERS,
        n_heads=8,
        n_kv_heads=2,
    )
    original = language_model(sizes).bfloat16()
    tokens = torch.randint(sizes.vocab_size, (1, TOKENS // factor), device=settings.device)
    for case, (setups, checkpoints) in CASES.items():
        for setup in setups:
            result = Measurement(PEAK, case, setup.name, "B", skipped=why_absent(setup, settings))
            if result.skipped is None:
                with guarded(result), fast_bf16_products():
                    model = prepared(original, setup, settings, max(1, LORA_RANK // factor))
                    if checkpoints:
                        model.gradient_checkpointing_enable()
                    result.value = factor**2 * peak_of(model, setup, settings, tokens)
            yield result


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: Tensor) -> float:
    return torch.stack([loss_of(model.eval(), tokens) for tokens in batches]).mean().item()


def loss(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    """A small Llama learns the bytes of Python's language reference. Each run has one start."""
    corpus, steps = Corpus(read_text(), LENGTH), STEPS[settings.size]
    batches, held_out = (
        torch.stack([tokens for tokens, _ in islice(source, count)])
        for source, count in (
            (corpus.training_batches(SEQUENCES, 0, settings.device), steps),
            (corpus.validation_batches(SEQUENCES, settings.device), HELD_OUT_BATCHES),
        )
    )
    torch.manual_seed(0)
    original = language_model(SMALL_LLAMA).bfloat16()
    case = f"{steps} steps of {SEQUENCES * LENGTH} bytes"
    for setup in FULL:
        result = Measurement(LOSS, case, setup.name, "", skipped=why_absent(setup, settings))
        if result.skipped is None:
            with guarded(result), fast_bf16_products():
                model = prepared(original, setup, settings, LORA_RANK)
                step = training(model, setup, batches, compiles=False)[0]
                for call in range(steps):
                    step(call)
                result.value = held_out_loss(model, held_out)
        yield result
