"""How far each recipe moves a pretrained language model's predictions and gradients."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, guarded
from benchmarks.settings import Settings
from examples.corpus import read_text

KL = "Pretrained: KL from the unconverted model, in nats a token"
COSINE = "Pretrained: median cosine of the weights' gradients to the unconverted ones"
SEEDS = 3  # Each draws its own sequences, and a figure is the mean over them.
SEQUENCES = 8
LENGTH = 512


def pretrained(settings: Settings, ceilings: Ceilings | None) -> Iterator[Measurement]:
    # Here, so that the other sections need no transformers.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for name in settings.models:
        plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(settings.device)
        tokens = AutoTokenizer.from_pretrained(name)(read_text(), verbose=False).input_ids
        length = min(LENGTH, plain.config.max_position_embeddings)
        everything = torch.tensor(tokens, device=settings.device).unfold(0, length, length)
        yield from compare(name, plain, everything, settings)


def compare(
    name: str, plain: nn.Module, sequences: Tensor, settings: Settings
) -> Iterator[Measurement]:
    """A seed's gradients are summed over its sequences, each of which is a batch of its own."""
    conversions = _conversions(settings.recipes)
    rows = {
        x: (Measurement(KL, name, x, "nats"), Measurement(COSINE, name, x, "")) for x in conversions
    }
    for seed in range(SEEDS):
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
        batches = sequences[order[:SEQUENCES]].split(1)
        plain.zero_grad()
        expected = list(_log_probabilities(plain, batches))
        for rival, (kl, cosine) in rows.items():
            with guarded(kl):
                model = conversions[rival](copy.deepcopy(plain))  # A copy has no gradients.
                pairs = zip(_log_probabilities(model, batches), expected, strict=True)
                kl.details[f"seed {seed}"] = statistics.fmean(
                    F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
                    for ours, theirs in pairs
                )
                cosine.details[f"seed {seed}"] = statistics.median(
                    F.cosine_similarity(
                        a.grad.flatten().double(), b.grad.flatten().double(), 0
                    ).item()
                    for a, b in zip(model.parameters(), plain.parameters(), strict=True)
                    if a.dim() == 2
                )
    for kl, cosine in rows.values():
        for row in (kl, cosine):
            row.error = kl.error
            row.value = None if kl.error else statistics.fmean(row.details.values())
            yield row


def _conversions(recipes: Sequence[str]) -> dict[str, Callable[[nn.Module], nn.Module]]:
    by_recipe = {recipe: partial(torchfp8.convert_to_float8, recipe=recipe) for recipe in recipes}
    with_head = partial(by_recipe[recipes[0]], filter_fn=lambda module, name: True)
    unfused = partial(by_recipe[recipes[0]], fuse=False)
    return {**by_recipe, f"{recipes[0]}, unfused": unfused, f"{recipes[0]}, head too": with_head}


def _log_probabilities(model: nn.Module, batches: Sequence[Tensor]) -> Iterator[Tensor]:
    """[tokens, vocabulary] for each batch, whose gradients are left on the parameters."""
    for tokens in batches:
        output = model(tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        yield output.logits.detach().flatten(0, 1).log_softmax(-1)
