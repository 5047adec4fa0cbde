"""Where conversion and the forward pass hand over to distributed training.

DTensor and FSDP2 take seconds to import, so what needs them is loaded once something is sharded.
"""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from torchfp8._conversion.sites import Site, converted_sites
from torchfp8._recipe import History
from torchfp8._state.site_state import Call, SiteState
from torchfp8._torch_compat import is_fsdp_managed
from torchfp8.distributed import _ddp
from torchfp8.distributed._parallel_state import SCATTER_ATTRIBUTE, ParallelState, parallel_state


class ParallelSite(ParallelState):
    """The `Parallel` of every site."""

    def on_new_weight(self, module: nn.Module, weight: Tensor) -> None:
        from torchfp8.distributed._fsdp.adoption import notice_weight

        notice_weight(module, self, weight)

    def on_sharded(self, module: nn.Module) -> None:
        from torchfp8.distributed._fsdp.adoption import notice_sharding

        notice_sharding(module, self)

    def linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        history: History | None,
        call: Call,
    ) -> Tensor:
        from torchfp8.distributed._tp.linear import parallel_linear

        reduces = history is not None and history.reduce_amax and call.delayed_amaxes is not None
        ranks_agree = reduces and call.has_own_history and self.has_shared_history
        # Under FSDP2, the module that it shards shares over its whole mesh.
        layer_id = self.layer_id_tensor if reduces and self.record is None else None
        output = parallel_linear(input, weight, bias, call, self.scatter_dim, ranks_agree, layer_id)
        if self.record is None and not call.compiling:
            self.warn_of_gather()
        return output


SiteState.make_parallel = ParallelSite


def precompute_scales(model: nn.Module) -> None:
    """Measures all weights that FSDP2 gathers as FP8, with one all-reduce. Call it on every rank.

    Called after the optimizer's step, it serves all forward passes until a weight next changes.
    Results are the same without it, and on a model with no such weight it does nothing.

    Example:
        optimizer.step()
        torchfp8.precompute_scales(model)
    """
    if shards := [x for _, state in converted_sites(model) if (x := parallel_state(state).shard)]:
        from torchfp8.distributed._fsdp.shard import measure_together

        measure_together(shards, reusable=True)


def check(model: nn.Module, gathers: Mapping[Site, bool]) -> None:
    """Raises if `prepare` cannot take these. Runs before anything is changed."""
    if _has_fsdp(gathers):
        from torchfp8.distributed._fsdp.adoption import check_reachable

        check_reachable(model, gathers)


def check_restorable(model: nn.Module, sites: list[Site]) -> None:
    """Raises if FP8 gather cannot be taken from `sites`. Runs before anything is changed."""
    check(model, {x: True for x in sites if x.state and x.state.parallel.gathers_fp8()})


def prepare(model: nn.Module, gathers: Mapping[Site, bool]) -> None:
    """Has FSDP2 gather each of these converted sites as FP8, or not."""
    for site, as_fp8 in gathers.items():
        assert site.state is not None
        state = parallel_state(site.state)
        state.fp8_gather, state.has_shared_history = as_fp8, False
        state.scatter_dim = getattr(site.module, SCATTER_ATTRIBUTE, None)
    if _has_fsdp(gathers):
        from torchfp8.distributed._fsdp.adoption import adopt_sharded

        adopt_sharded(model, list(gathers))
    _ddp.notice_conversion(model)


def _has_fsdp(sites: Iterable[Site]) -> bool:
    return any(is_fsdp_managed(site.module) for site in sites)
