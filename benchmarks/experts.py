"""Forward and backward of a layer of experts, by the rows that each one gets."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.rivals import OURS, TORCHAO, Rival, is_installed, step_of
from benchmarks.settings import Settings
from examples.llama import EXPERTS_PER_TOKEN, Experts

SWEEP = "Experts by rows for each, forward and backward, eager"
# At the full size, with Llama-3-8B's widths and 16,384 tokens, the last case is Mixtral's layer.
EXPERTS = 8
CASES = 6  # Each has twice the rows of the one before.
FEWEST_ROWS = 16
# The recipes that torch's grouped GEMM takes, by the GPU's major version.
GROUPED_RECIPES = {9: "rowwise", 10: "mxfp8"}


class TorchaoExperts(Experts):
    def multiply(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        from torchao.prototype import moe_training

        if recipe_for(x.device) == "mxfp8":
            return moe_training._to_mxfp8_then_scaled_grouped_mm(x, weight.mT, offsets)
        return moe_training._to_fp8_rowwise_then_scaled_grouped_mm(x, weight.mT, offsets)


def recipe_for(device: torch.device) -> str:
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return GROUPED_RECIPES.get(major, "rowwise")


def rows_to_sweep(settings: Settings) -> list[int]:
    most = settings.sizes.tokens * EXPERTS_PER_TOKEN // EXPERTS
    return [most >> shift for shift in reversed(range(CASES)) if most >> shift >= FEWEST_ROWS]


def sweep(settings: Settings, ceilings: Ceilings | None) -> Iterator[Measurement]:
    block, recipe = settings.sizes.block, recipe_for(settings.device)
    with settings.device:
        plain = Experts(EXPERTS, block.dim, block.hidden_dim).to(settings.dtype)

    def twin() -> nn.Module:
        return copy.deepcopy(plain, {id(p): p for p in plain.parameters()})

    ours, reusing = (torchfp8.convert_to_float8(twin(), recipe, experts=True) for _ in range(2))
    name = Rival(OURS, recipe).name
    modules = {Rival().name: plain, name: ours, f"{name}, casts reused": reusing}
    if settings.device.type == "cuda" and is_installed(TORCHAO):  # Its kernels are Triton's.
        peer = modules[Rival(TORCHAO, recipe).name] = twin()
        peer.__class__ = TorchaoExperts

    def build(module: nn.Module, pool: Pool, offsets: Tensor) -> Step:
        return step_of(module, module, pool, offsets)

    with torchfp8.reuse_weights(reusing):
        for rows in rows_to_sweep(settings):
            # Equal groups, in multiples of 16, are what every rival takes without padding.
            offsets = rows * torch.arange(1, EXPERTS + 1, dtype=torch.int32, device=settings.device)
            pool = Pool(settings, *[(EXPERTS * rows, block.dim)] * 2)
            builders = {key: partial(build, each, pool, offsets) for key, each in modules.items()}
            yield from Race(settings, checked=True).run(SWEEP, str(rows), builders)
