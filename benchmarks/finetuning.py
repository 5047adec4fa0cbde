"""A pretrained language model's training steps, with AdamW, on real text."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Race, Step
from benchmarks.rivals import OURS, Rival
from benchmarks.settings import Settings
from examples.corpus import read_text

STEP = "Fine-tuning step, fp32 weights"


def training_step(name: str, rival: Rival, batches: Tensor) -> Step:
    """As examples/finetune.py trains. A fused rival also fuses the loss."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(batches.device).train()
    if rival.library == OURS:
        torchfp8.convert_to_float8(model, rival.recipe, fuse_loss=rival.fuse)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(call: int) -> Tensor:
        tokens = batches[call % len(batches)]
        with torch.autocast("cuda", torch.bfloat16, enabled=batches.is_cuda):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def finetuning(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    """The last of the models, under the first of the recipes: each rival holds a whole model."""
    from transformers import AutoTokenizer  # Here, so that other sections need no transformers.

    name, recipe, sizes = settings.models[-1], settings.recipes[0], settings.sizes
    tokens = AutoTokenizer.from_pretrained(name)(read_text(), verbose=False).input_ids
    batches = torch.tensor(tokens, device=settings.device).unfold(0, sizes.tokens, sizes.tokens)
    batches = batches.unflatten(1, (sizes.sequences, sizes.length))
    rivals = (Rival(), Rival(OURS, recipe), Rival(OURS, recipe, fuse=True))
    builders = {rival.name: partial(training_step, name, rival, batches) for rival in rivals}
    yield from Race(settings, checked=True).run(STEP, f"{name}, {sizes.tokens} tokens", builders)
