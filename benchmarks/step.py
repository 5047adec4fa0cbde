"""The peak memory of a whole training step. A fused rival has the fused loss too."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Step, guarded, peak_bytes
from benchmarks.rivals import OURS, Rival, compiled
from benchmarks.settings import Settings
from examples.stock_llama import language_model

PEAK = "Training step, peak memory with weights, gradients and AdamW's state"
PEAK_BEYOND_STATE = "Training step, peak memory beyond weights and AdamW's state"
LAYERS = 2
VOCABULARY_PER_WIDTH = 2  # Llama-3-8B has about one width of vocabulary for each layer.


def whole_step(settings: Settings, model: nn.Module, rival: Rival) -> tuple[Step, int]:
    """Forward, loss, backward and AdamW; and the bytes that stay between steps."""
    model = copy.deepcopy(model)
    if rival.library == OURS:
        torchfp8.convert_to_float8(model, rival.recipe, fuse_loss=rival.fuse)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shape = (settings.sizes.sequences, settings.sizes.length)
    tokens = torch.randint(model.config.vocab_size, shape, device=settings.device)
    loss = compiled(loss_of, settings.backend) if rival.compiled else loss_of

    def step(_call: int) -> None:
        loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(0)
    state = (x for of_parameter in optimizer.state.values() for x in of_parameter.values())
    return step, sum(x.nbytes for x in (*model.parameters(), *state))


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens).loss


def step_memory(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    block = settings.sizes.block
    config = replace(block, n_layers=LAYERS, vocab_size=VOCABULARY_PER_WIDTH * block.dim)
    with settings.device:
        model = language_model(config).bfloat16()
    case = f"{LAYERS} layers of width {block.dim}, {settings.sizes.tokens} tokens, bf16"
    rivals = [Rival(), Rival(compiled=True)]
    for recipe in settings.recipes:
        rivals += [Rival(OURS, recipe), Rival(OURS, recipe, True), Rival(OURS, recipe, True, True)]
    for rival in rivals:
        whole, beyond = (Measurement(x, case, rival.name, "B") for x in (PEAK, PEAK_BEYOND_STATE))
        with guarded(whole):
            step, resident = whole_step(settings, model, rival)
            beyond.value = peak_bytes(step, settings.device)
            whole.value = resident + beyond.value
            del step
        beyond.error = whole.error
        yield from (whole, beyond)
