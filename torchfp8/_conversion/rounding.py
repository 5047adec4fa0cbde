"""Finds weights that came from FP8, for stochastic casts: Note [Weights on FP8's grid]."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

from torch import Tensor, nn

from torchfp8._conversion.sites import Site
from torchfp8._conversion.storing import stored_weight
from torchfp8._native import ops
from torchfp8._recipe import with_weight_rounded
from torchfp8._scaling import STOCHASTIC
from torchfp8._state.site_state import SiteState
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._torch_compat import is_tracing_operators


def choose(converted: Iterable[tuple[Site, SiteState]]) -> None:
    """All round alike, since layers fuse only under one recipe. Sharded ones keep their way."""
    states, by_kind = [], defaultdict(list)
    for site, state in converted:
        states.append(state)
        weight, gemm = site.module._parameters.get(site.parameter), state.recipe.output
        if gemm is not None and _is_readable(weight):
            matrix = weight.detach()[(0,) * (weight.dim() - 2)]
            by_kind[weight.shape, gemm.b.text].append(matrix.mT if site.transposed else matrix)
    # One of a kind is read, and from the middle, since publishers spare the first and last layers.
    needs = any(
        ops._needs_stochastic_casts(x[len(x) // 2], text) for (_, text), x in by_kind.items()
    )
    for state in states if by_kind else ():
        state.recipe = with_weight_rounded(state.recipe, needs)


def _is_readable(weight: Tensor | None) -> TypeGuard[Tensor]:
    if type(weight) is not nn.Parameter or is_tracing_operators():
        return False
    return weight.dtype in DTYPES and (weight.is_cpu or weight.is_cuda)


def notes(model: nn.Module, sites: Sequence[Site]) -> Iterator[tuple[Site, str]]:
    for site in sites:
        is_stored = stored_weight(site) is not None
        if site.state and STOCHASTIC in site.state.recipe.text and not is_stored:
            yield site, "rounded stochastically, since the model's weights came from FP8"
