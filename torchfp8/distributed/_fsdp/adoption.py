"""Gives FSDP2's shards their FP8 hooks, and takes them away.

A parameter stays plain until FSDP2 shards it. So an unsharded model is like any other, and a layer
that cannot gather FP8 keeps FSDP2's own path.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._fsdp.shard import WeightShard
from torchfp8.distributed._fsdp.weights import ShardedWeight
from torchfp8.distributed._parallel_state import Sharing, sharings


def notice_weight(module: Any, weight: DTensor) -> None:
    """FSDP2 assigns the weight as it shards it, and again whenever it unshards and reshards."""
    sharing: Sharing = module._float8.sharing
    known = sharing.managed
    if known is None:
        if (managed := _assigning_record(weight)) is not None:
            _adopt(module, sharing, managed)
        return
    is_new = weight is not known.sharded_param
    if sharing.shard and is_new and weight.device_mesh == known.sharded_param.device_mesh:
        sharing.shard.measurement = None  # This is load_state_dict(assign=True).
        weight._local_tensor = ShardedWeight(_plain(weight), sharing.number)


def check_reachable(model: nn.Module, layers: dict[str, nn.Module], fsdp_all_gather: bool) -> None:
    """Changing how a weight is gathered takes the module that `fully_shard` was called on."""
    reachable = {inner for outer in _fsdp_modules(model) for inner in outer.modules()}
    for name, module in layers.items():
        is_outside = getattr(module, "_is_fsdp_managed_module", False) and module not in reachable
        if is_outside and (
            fsdp_all_gather or isinstance(module._parameters.get("weight"), DTensor)
        ):
            raise ValueError(
                f"{name or 'the layer'} is already sharded, as part of a larger module. Pass that "
                "module, or call convert_to_float8 before fully_shard."
            )


def adopt_sharded(model: nn.Module, layers: set[nn.Module]) -> None:
    """Brings the shards of `layers` in line with their settings."""
    for module in _fsdp_modules(model):
        module.reshard()
    by_module = dict(sharings(model))
    for managed, module in _sharded_weights(model):
        if module not in layers:
            continue
        sharing = by_module[module]
        was_fp8 = sharing.shard is not None
        _adopt(module, sharing, managed)
        if was_fp8 or sharing.shard is not None:
            # FSDP2 builds these once, for the kind of gather that it first runs.
            vars(managed).pop("_unsharded_param", None)
            managed.all_gather_outputs = []
            managed._init_extensions()
            padded = managed._sharded_param_data
            managed._sharded_param_data = getattr(padded, "master", padded)


def _assigning_record(weight: DTensor) -> FSDPParam | None:
    """FSDP2's record of `weight`. While `fully_shard` runs, only the call stack leads to it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == FSDPParam.__module__:
            caller = frame.f_locals.get("self")
            if isinstance(caller, FSDPParam) and caller.sharded_param is weight:
                return caller
        frame = frame.f_back
    return None


def _fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _sharded_weights(model: nn.Module) -> Iterator[tuple[FSDPParam, nn.Module]]:
    """FSDP2's record of each parameter called `weight`, with each module that holds it."""
    for module in _fsdp_modules(model):
        state = module._get_fsdp_state()
        # After torch 2.11, a module has several groups.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for managed in group.fsdp_params:
                yield from ((managed, x) for x, name in _holders(managed) if name == "weight")


def _holders(managed: FSDPParam) -> list[tuple[nn.Module, str]]:
    info = managed._module_info
    others = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *others]


def _adopt(module: nn.Module, sharing: Sharing, managed: Any) -> None:
    weight = managed.sharded_param
    mesh = weight.device_mesh
    sharing.managed, sharing.mesh_groups = managed, " ".join(groups_of(mesh, range(mesh.ndim)))
    if sharing.shard is not None:
        weight._local_tensor = _plain(weight)
        hooks = module._state_dict_hooks
        del hooks[next(key for key, hook in hooks.items() if hook is _make_entry_plain)]
    sharing.shard = sharing.obstacle = None
    if not sharing.fp8_gather:
        return
    sharing.obstacle = _obstacle(module, sharing, managed)
    if sharing.obstacle is None:
        shard = WeightShard(sharing, managed.mesh_info.shard_mesh_dim)
        sharing.obstacle = shard.obstacle()
        if sharing.obstacle is None:
            sharing.shard = shard
            weight._local_tensor = ShardedWeight(_plain(weight), sharing.number)
            module.register_state_dict_post_hook(_make_entry_plain)


def _obstacle(module: nn.Module, sharing: Sharing, managed: Any) -> str | None:
    recipe, local = sharing.projection.recipe, managed.sharded_param._local_tensor
    for holder, name in _holders(managed):
        if (holder, name) != (module, "weight"):
            return f"the weight is tied to {type(holder).__name__}.{name}"
    if not isinstance(module, nn.Linear):
        return "the weight is stored transposed"
    if recipe.output is None or recipe.grad_input is None:
        return "the recipe multiplies by the weight in high precision"
    if type(local) not in (Tensor, nn.Parameter):
        return f"the weight is a {type(local).__name__}"
    if managed.mesh_info.shard_mesh_dim is None or managed.fsdp_placement.dim != 0:
        return "the weight is not sharded by rows"
    if managed.post_forward_mesh_info not in (None, managed.mesh_info):
        return "reshard_after_forward is a number of ranks"
    return None


def _plain(weight: DTensor) -> Tensor:
    local = weight._local_tensor
    return (local.master if isinstance(local, ShardedWeight) else local).detach()


def _make_entry_plain(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The entry still shares the weight's memory and version counters."""
    entry = state.get(prefix + "weight")
    if isinstance(entry, DTensor) and entry is not module.weight:
        entry._local_tensor = _plain(module.weight)
