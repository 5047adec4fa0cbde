"""Forward and backward of a language model's head and loss, with and without the fusion."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Pool, Race, Step, peak_memory
from benchmarks.rivals import OURS, Rival, builders_of, in_both_modes, in_mode, step_of
from benchmarks.settings import Settings

LOSS = "Head and loss, forward and backward"
LOSS_MEMORY = "Head and loss, peak memory beyond weights and inputs"


def fused_loss(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    sizes, device = settings.sizes, settings.device
    shape = tokens, dim, classes = sizes.tokens, sizes.block.dim, sizes.classes
    # The fused loss keeps no history, so `delayed` would repeat `tensorwise`.
    recipes = dict.fromkeys("tensorwise" if x == "delayed" else x for x in settings.recipes)
    rivals = [*in_both_modes(Rival()), *(Rival(OURS, x, fuse=True) for x in (None, *recipes))]
    pool = Pool(settings, (tokens, dim), ())

    @cache
    def head_and_labels() -> tuple[nn.Linear, Tensor]:
        head = nn.Linear(dim, classes, bias=False, device=device, dtype=settings.dtype)
        return head, torch.randint(classes, (tokens,), device=device)

    def build(rival: Rival) -> Step:
        head, labels = head_and_labels()

        def loss(hidden: Tensor) -> Tensor:
            if rival.fuse:
                return torchfp8.linear_cross_entropy(
                    hidden, head.weight, labels, recipe=rival.recipe
                )
            return F.cross_entropy(head(hidden).float(), labels)

        return step_of(head, in_mode(settings, rival, loss), pool)

    race, case = Race(settings, checked=True), "{}x{} to {}".format(*shape)
    results = race.run(LOSS, case, builders_of(settings, rivals, build))
    # The logits are read once, and their gradient is written once.
    softmax = 2 * settings.dtype.itemsize * tokens * classes / ceilings.bytes_per_second
    for rival, result in zip(rivals, results, strict=True):
        result.floor = softmax + ceilings.linear(settings, shape, rival.recipe, amax_supplied=True)
        yield result
    yield from peak_memory(LOSS_MEMORY, case, race)
