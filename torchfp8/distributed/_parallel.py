"""Where conversion and the forward pass hand over to distributed training.

`torchfp8.distributed` is slow to import, so it is loaded only once something is sharded.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from torchfp8._recipe import Recipe
from torchfp8.distributed import _ddp
from torchfp8.distributed._parallel_state import SCATTER_ATTRIBUTE, Family, Sharing, sharings

_SPREAD_TYPES = ("DTensor", "GatheredWeight", "GatheredActivation")
_HIGH_PRECISION = Recipe(None, None, None)


def precompute_scales(model: nn.Module) -> None:
    """Measures all weights that FSDP2 gathers as FP8, with one all-reduce. Call it on every rank.

    Called after the optimizer's step, it serves all forward passes until a weight next changes.
    Results are the same without it, and on a model with no such weight it does nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if shards := [sharing.shard for _, sharing in sharings(model) if sharing.shard is not None]:
        from torchfp8.distributed._fsdp.shard import measure_together

        measure_together(shards, reusable=True)


def is_involved(sharing: Sharing, input: Tensor, weight: Tensor, step: Tensor | None) -> bool:
    if is_spread(input, weight):
        return True
    return step is not None and bool(ddp_group(sharing) or sharing.mesh_groups)


def is_spread(input: Tensor, weight: Tensor) -> bool:
    return type(weight).__name__ in _SPREAD_TYPES or type(input).__name__ in _SPREAD_TYPES


def ddp_group(sharing: Sharing) -> str:
    return _ddp.guarded_group if is_dynamo_compiling() else _ddp.group_for(sharing)


def linear(
    sharing: Sharing,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    step: Tensor | None,
    pending: Tensor | None,
) -> Tensor:
    from torchfp8.distributed._entry import parallel_linear

    return parallel_linear(sharing, input, weight, bias, recipe, step, pending)


def high_precision_linear(
    sharing: Sharing, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`F.linear`, except that it would keep a gathered weight's values until backward."""
    if sharing.shard is None:
        return functional.linear(input, weight, bias)
    return linear(sharing, input, weight, bias, _HIGH_PRECISION, None, None)


def check(model: nn.Module, layers: dict[str, nn.Module], fsdp_all_gather: bool) -> None:
    """Raises if `layers` cannot be converted. Runs before anything is changed."""
    if not isinstance(fsdp_all_gather, bool):
        raise TypeError(f"fsdp_all_gather is {fsdp_all_gather!r}. Pass True or False.")
    if _has_fsdp(layers.values()):
        from torchfp8.distributed._fsdp.adoption import check_reachable

        check_reachable(model, layers, fsdp_all_gather)


def prepare(model: nn.Module, layers: list[nn.Module], fsdp_all_gather: bool) -> None:
    """Runs after `layers` are converted."""
    family, chosen = Family(), set(layers)
    for module, sharing in sharings(model):
        sharing.join(family)
        if module in chosen:
            sharing.fp8_gather, sharing.has_history = fsdp_all_gather, False
            sharing.scatter_dim = getattr(module, SCATTER_ATTRIBUTE, None)
    if _has_fsdp(layers):
        from torchfp8.distributed._fsdp.adoption import adopt_sharded

        adopt_sharded(model, chosen)


def check_restorable(model: nn.Module) -> None:
    """Raises if `restore` would fail. Runs before anything is changed."""
    gathered = {module for module, sharing in sharings(model) if sharing.shard is not None}
    check(model, {name: x for name, x in model.named_modules() if x in gathered}, True)


def restore(model: nn.Module) -> None:
    """Undoes prepare(). Runs while the layers are still converted."""
    prepare(model, [module for module, _ in sharings(model)], fsdp_all_gather=False)


def gather_note(module: Any) -> str | None:
    """How a converted module's weight is gathered, for `summary`."""
    sharing: Sharing = module._float8.sharing
    if not sharing.fp8_gather:
        return None
    if sharing.obstacle is not None:
        return f"gathered in high precision: {sharing.obstacle}"
    if sharing.shard is None:
        return "not sharded by FSDP2"
    if sharing.shard.was_read_whole:
        return "gathered as FP8, and again in high precision for a use outside FP8"
    return "gathered as FP8"


def on_new_weight(module: nn.Module, weight: Any) -> None:
    """Runs before `weight` is assigned to a converted module, which is how FSDP2 shards it."""
    if type(weight).__name__ == "DTensor" and "_float8" in vars(module):
        from torchfp8.distributed._fsdp.adoption import notice_weight

        notice_weight(module, weight)


def _has_fsdp(layers: Iterable[nn.Module]) -> bool:
    return any(getattr(module, "_is_fsdp_managed_module", False) for module in layers)
