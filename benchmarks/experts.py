"""Forward and backward of a layer of experts: as a model runs it, and with fewer rows."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.mixtures import MIXTRAL, QWEN3, ROW_MULTIPLE, Mixture
from benchmarks.rivals import OURS, TORCHAO, Rival, builders_of, in_both_modes, in_mode, step_of
from benchmarks.settings import Settings
from examples.llama import Experts

LAYER = "Expert layer, bf16, forward and backward"
SWEEP = "Expert layer with fewer rows, eager"
MIXTURES = (MIXTRAL, QWEN3)  # The target is judged on the first.
HALVINGS = 5
DTYPE = torch.bfloat16  # On a CPU too: torch compiles a grouped GEMM of no other.


class TorchaoRowwise(Experts):
    def multiply(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm

        # torchao 0.18 refuses its own default, which is to pad.
        return _to_fp8_rowwise_then_scaled_grouped_mm(
            x, weight.mT, offsets, pad_token_groups_for_grouped_mm=False
        )


class TorchaoMx(Experts):
    def multiply(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        from torchao.prototype.moe_training import _to_mxfp8_then_scaled_grouped_mm

        return _to_mxfp8_then_scaled_grouped_mm(x, weight.mT, offsets)


def twin(plain: Experts, rival: Rival) -> nn.Module:
    """The rival's layer, on the same parameters."""
    module = copy.deepcopy(plain, {id(p): p for p in plain.parameters()})
    if rival.library == OURS:
        torchfp8.convert_to_float8(module, rival.recipe, experts=True)
    elif rival.library == TORCHAO:
        import torchao.prototype.moe_training  # noqa: F401 (it must not load inside a trace)

        module.__class__ = TorchaoMx if rival.recipe == "mxfp8" else TorchaoRowwise
    return module


def race(settings: Settings, table: str, mixture: Mixture) -> list[Measurement]:
    # The recipe that torch's grouped GEMM takes on this GPU.
    recipe = "mxfp8" if settings.capability[0] == 10 else "rowwise"
    ours = Rival(OURS, recipe)
    rivals = [Rival(), ours, Rival(TORCHAO, recipe)]
    rivals = in_both_modes(*rivals) if table == LAYER else rivals
    pool = Pool(settings, *[(mixture.experts * mixture.rows, mixture.dim)] * 2, dtype=DTYPE)

    @cache
    def plain() -> Experts:
        with torch.device("meta"):
            module = Experts(mixture.experts, mixture.dim, mixture.hidden_dim).to(DTYPE)
        module.to_empty(device=settings.device).reset_parameters()
        return module

    def build(rival: Rival, reuse: ExitStack | None = None) -> Step:
        module = twin(plain(), rival)
        if reuse:
            reuse.enter_context(torchfp8.reuse_weights(module))
        offsets = mixture.offsets(settings.device)
        return step_of(module, in_mode(settings, rival, module), pool, offsets)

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
