"""Forward and backward of transformers' experts, routing included, and then with fewer rows."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.mixtures import MIXTRAL, QWEN3, ROW_MULTIPLE, Mixture
from benchmarks.rivals import OURS, TORCHAO, Rival, builders_of, in_both_modes, in_mode, step_of
from benchmarks.settings import Settings

LAYER = "Expert layer, bf16, forward and backward"
SWEEP = "Expert layer with fewer rows, eager"
MIXTURES = (MIXTRAL, QWEN3)  # The target is judged on the first.
HALVINGS = 5
DTYPE = torch.bfloat16  # On a CPU too: torch compiles a grouped GEMM of no other.


class TorchaoExperts(MixtralExperts):
    """torchao's prototype has only the grouped GEMM, so this routes the tokens around it."""

    multiply: Callable[[Tensor, Tensor, Tensor], Tensor]

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        experts, order = index.flatten().sort()
        each = torch.arange(self.num_experts, device=x.device)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        gate_up = self.multiply(x[order // index.shape[1]], self.gate_up_proj.mT, offsets)
        rows = self.multiply(self._apply_gate(gate_up), self.down_proj.mT, offsets)
        return (rows[order.argsort()].unflatten(0, index.shape) * weights.unsqueeze(-1)).sum(1)


def twin(plain: nn.Module, rival: Rival) -> nn.Module:
    """The rival's layer, on the same parameters."""
    module = copy.deepcopy(plain, {id(p): p for p in plain.parameters()})
    if rival.library == OURS:
        torchfp8.convert_to_float8(module, rival.recipe)
    elif rival.library == TORCHAO:
        from torchao.prototype import moe_training

        module.__class__ = TorchaoExperts
        module.multiply = moe_training._to_mxfp8_then_scaled_grouped_mm
        if rival.recipe != "mxfp8":  # torchao 0.18 refuses its own default, which is to pad.
            rowwise = moe_training._to_fp8_rowwise_then_scaled_grouped_mm
            module.multiply = partial(rowwise, pad_token_groups_for_grouped_mm=False)
    return module


def race(settings: Settings, table: str, mixture: Mixture) -> list[Measurement]:
    # The recipe that torch's grouped GEMM takes on this GPU.
    recipe = "mxfp8" if settings.capability[0] == 10 else "rowwise"
    ours = Rival(OURS, recipe)
    rivals = [Rival(), ours, Rival(TORCHAO, recipe)]
    rivals = in_both_modes(*rivals) if table == LAYER else rivals
    slots = torch.arange(mixture.experts * mixture.rows, device=settings.device)
    index = (slots % mixture.experts).view(-1, min(mixture.per_token, mixture.experts))
    weights = torch.full_like(index, 1 / index.shape[1], dtype=DTYPE).requires_grad_()
    pool = Pool(settings, *[(len(index), mixture.dim)] * 2, dtype=DTYPE)

    @cache
    def plain() -> nn.Module:
        sizes = {"hidden_size": mixture.dim, "intermediate_size": mixture.hidden_dim}
        config = MixtralConfig(**sizes, num_local_experts=mixture.experts)
        config._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            module = MixtralExperts(config).to(DTYPE)
        for weight in module.to_empty(device=settings.device).parameters():
            nn.init.normal_(weight, std=0.02)
        return module

    def build(rival: Rival, reuse: ExitStack | None = None) -> Step:
        module = twin(plain(), rival)
        if reuse:
            reuse.enter_context(torchfp8.reuse_weights(module))
        return step_of(module, in_mode(settings, rival, module), pool, index, weights)

    builders = builders_of(settings, rivals, build)
    if settings.capability[0] not in (9, 10):  # torchao has no other route than that GEMM.
        for name in (rival.name for rival in rivals if rival.library == TORCHAO):
            builders[name] = builders[name] if isinstance(builders[name], str) else "needs sm_90"
    with ExitStack() as reuse:
        builders[f"{ours.name}, casts reused"] = partial(build, ours, reuse)
        return Race(settings, checked=True).run(table, mixture.case, builders)


def layer(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    for mixture in MIXTURES:
        yield from race(settings, LAYER, mixture.at(settings.sizes))


def sweep(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    for mixture in (each.at(settings.sizes) for each in MIXTURES):
        for rows in (mixture.rows >> shift for shift in range(1, HALVINGS + 1)):
            if rows >= ROW_MULTIPLE // 2:
                yield from race(settings, SWEEP, replace(mixture, rows=rows))


def layer_and_sweep(settings: Settings, ceilings: Ceilings | None) -> Iterator[Measurement]:
    yield from layer(settings, ceilings)
    yield from sweep(settings, ceilings)
