"""The ways to run one module: unconverted, with torchfp8, torchao or Transformer Engine."""

import copy
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchfp8
from benchmarks.measure import Builder, Pool, Step
from benchmarks.settings import Settings

UNCONVERTED, OURS, TORCHAO, TE = "unconverted", "torchfp8", "torchao", "Transformer Engine"
PACKAGES = {TORCHAO: "torchao", TE: "transformer_engine"}
COMMON_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")  # Those of torchao.float8.
TE_RECIPES = {
    "tensorwise": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}


@dataclass(frozen=True)
class Rival:
    library: str = UNCONVERTED
    recipe: str | None = None
    fuse: bool = False  # Whether the loss is fused too, and any norm or MLP that stands alone.
    compiled: bool = False

    @property
    def name(self) -> str:
        parts = (self.library, self.recipe, self.fuse and "fused", self.compiled and "compiled")
        return " ".join(part for part in parts if part)


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(PACKAGES[library]) is not None


def has_recipe(peer: str, recipe: str) -> bool:
    return recipe != "delayed" if peer == TORCHAO else recipe in TE_RECIPES


def why_absent(rival: Rival, settings: Settings) -> str | None:
    """What keeps a peer from running here, if anything does."""
    if rival.library not in PACKAGES:
        return None
    if not is_installed(rival.library):
        return "not installed"
    if rival.library == TORCHAO and rival.recipe in COMMON_RECIPES:
        return None
    needed = {"blockwise": (9, 0), "mxfp8": (10, 0)}.get(rival.recipe, (8, 9))
    return "needs sm_{}{}".format(*needed) if settings.capability < needed else None


def in_both_modes(*rivals: Rival) -> list[Rival]:
    """Each eager and then compiled, but for Transformer Engine, which breaks the graph."""
    return [
        replace(rival, compiled=mode)
        for rival in rivals
        for mode in ((False,) if rival.library == TE else (False, True))
    ]


def lineup(settings: Settings) -> list[Rival]:
    """Every rival, with the unconverted one first. That includes peers that cannot run here."""
    eager = [Rival()]
    for recipe in settings.recipes:
        eager.append(Rival(OURS, recipe))
        eager += [Rival(peer, recipe) for peer in PACKAGES if has_recipe(peer, recipe)]
    return in_both_modes(*eager)


def builders_of(
    settings: Settings, rivals: Iterable[Rival], build: Callable[[Rival], Step]
) -> dict[str, Builder]:
    return {rival.name: why_absent(rival, settings) or partial(build, rival) for rival in rivals}


def converted(module: nn.Module, rival: Rival, *, emulate: bool) -> nn.Module:
    """A copy of `module`, on the same parameters, with every Linear converted."""
    module = copy.deepcopy(module, {id(p): p for p in module.parameters()})
    if rival.library == OURS:
        return torchfp8.convert_to_float8(
            module, rival.recipe, filter_fn=lambda *_: True, fuse=rival.fuse or None
        )
    if rival.library == TORCHAO:
        return with_torchao(module, rival.recipe, emulate)
    if rival.library == TE:
        return WithTransformerEngine(module, rival.recipe)
    return module


def with_torchao(module: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    if recipe == "blockwise":
        from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

        return with_linears(module, Float8BlockwiseLinear)
    if recipe == "mxfp8":
        from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

        return with_linears(module, MXFP8Linear)
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    return convert_to_float8_training(module, config=config)


def with_linears(module: nn.Module, kind: Callable[..., nn.Module]) -> nn.Module:
    """Replaces each Linear, none of which has a bias here, by a `kind` with the same weight."""
    if isinstance(module, nn.Linear):
        replacement = kind(module.in_features, module.out_features, bias=False)
        replacement.weight = module.weight
        return replacement
    for name, child in module.named_children():
        setattr(module, name, with_linears(child, kind))
    return module


class WithTransformerEngine(nn.Module):
    def __init__(self, module: nn.Module, recipe: str) -> None:
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe as recipes

        super().__init__()
        dtype = next(module.parameters()).dtype
        self.module = with_linears(
            module, lambda *sizes, bias: te.Linear(*sizes, bias=bias, params_dtype=dtype)
        )
        self.autocast, self.recipe = te.autocast, getattr(recipes, TE_RECIPES[recipe])()

    def forward(self, *inputs: Tensor) -> Tensor:
        with self.autocast(enabled=True, recipe=self.recipe):
            return self.module(*inputs)


def compiled(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """With `fullgraph`, a graph break or the recompile limit is an error, never a slow result."""
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def in_mode(settings: Settings, rival: Rival, function: Callable[..., Any]) -> Callable[..., Any]:
    return compiled(function, settings.backend) if rival.compiled else function


def training_step(
    settings: Settings, module: nn.Module, rival: Rival, pool: Pool, *constants: Tensor
) -> Step:
    """Forward and backward over pairs of an input and a gradient. Returns the input's gradient."""
    module = converted(module, rival, emulate=settings.device.type == "cpu")
    return step_of(module, in_mode(settings, rival, module), pool, *constants)


def step_of(
    module: nn.Module, forward: Callable[..., Tensor], pool: Pool, *constants: Tensor
) -> Step:
    parameters = tuple(module.parameters())
    for x, _ in pool.sets:
        x.requires_grad_()

    def step(call: int) -> Tensor:
        x, grad = pool[call]
        return torch.autograd.grad(forward(x, *constants), (x, *parameters), grad)[0]

    return step
