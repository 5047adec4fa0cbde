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

from torchfp8._conversion.sites import Site
from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._fsdp.shard import WeightShard
from torchfp8.distributed._fsdp.weights import ShardedWeight
from torchfp8.distributed._parallel_state import ParallelState, parallel_state


def notice_weight(module: nn.Module, state: ParallelState, weight: Any) -> None:
    """FSDP2 assigns the weight as it shards it, and again whenever it unshards and reshards."""
    known = state.fsdp_param
    if known is None:
        if (record := _assigning_record(weight)) is not None:
            _adopt(module, state, record)
        return
    is_new = weight is not known.sharded_param
    if state.shard and is_new and weight.device_mesh == known.sharded_param.device_mesh:
        state.shard.measurement = None  # This is load_state_dict(assign=True).
        weight._local_tensor = ShardedWeight(_plain(weight), state.layer_id)


def check_reachable(model: nn.Module, sites: list[Site], fsdp_all_gather: bool) -> None:
    """Changing how a weight is gathered takes the module that `fully_shard` was called on."""
    reachable = {inner for outer in _fsdp_modules(model) for inner in outer.modules()}
    for site in sites:
        name, module = site.name, site.module
        is_outside = getattr(module, "_is_fsdp_managed_module", False) and module not in reachable
        if is_outside and (
            fsdp_all_gather or isinstance(next(iter(site.stored_weights()), None), DTensor)
        ):
            raise ValueError(
                f"{name or 'the layer'} is already sharded, as part of a larger module. Pass that "
                "module, or call convert_to_float8 before fully_shard."
            )


def adopt_sharded(model: nn.Module, sites: list[Site]) -> None:
    """Brings the shards of `sites` in line with their settings."""
    for module in _fsdp_modules(model):
        module.reshard()
    states = {(site.module, site.parameter): site.state for site in sites}
    for record, module, name in _sharded_parameters(model):
        if (site_state := states.get((module, name))) is None:
            continue
        state = parallel_state(site_state)
        was_fp8 = state.shard is not None
        _adopt(module, state, record)
        if was_fp8 or state.shard is not None:
            # FSDP2 builds these once, for the kind of gather that it first runs.
            vars(record).pop("_unsharded_param", None)
            record.all_gather_outputs = []
            record._init_extensions()
            padded = record._sharded_param_data
            record._sharded_param_data = getattr(padded, "master", padded)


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


def _sharded_parameters(model: nn.Module) -> Iterator[tuple[FSDPParam, nn.Module, str]]:
    """FSDP2's record of each parameter, with each module that holds it and its name there."""
    for module in _fsdp_modules(model):
        state = module._get_fsdp_state()
        # After torch 2.11, a module has several groups.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for record in group.fsdp_params:
                yield from ((record, *holder) for holder in _holders(record))


def _holders(record: FSDPParam) -> list[tuple[nn.Module, str]]:
    info = record._module_info
    others = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *others]


def _adopt(module: nn.Module, state: ParallelState, record: Any) -> None:
    weight = record.sharded_param
    mesh = weight.device_mesh
    state.fsdp_param, state.mesh_groups = record, " ".join(groups_of(mesh, range(mesh.ndim)))
    if state.shard is not None:
        weight._local_tensor = _plain(weight)
        hooks = module._state_dict_hooks
        del hooks[next(key for key, hook in hooks.items() if hook is _make_entry_plain)]
    state.shard = state.obstacle = None
    if not state.fp8_gather:
        return
    state.obstacle = _obstacle(module, state, record)
    if state.obstacle is None:
        shard = WeightShard(state, record.mesh_info.shard_mesh_dim)
        state.obstacle = shard.obstacle()
        if state.obstacle is None:
            state.shard = shard
            weight._local_tensor = ShardedWeight(_plain(weight), state.layer_id)
            module.register_state_dict_post_hook(_make_entry_plain)


def _obstacle(module: nn.Module, state: ParallelState, record: Any) -> str | None:
    recipe, local = state.site.recipe, record.sharded_param._local_tensor
    for holder, name in _holders(record):
        if (holder, name) != (module, "weight"):
            return f"the weight is tied to {type(holder).__name__}.{name}"
    if not isinstance(module, nn.Linear):
        return "the weight is stored transposed"
    if recipe.output is None or recipe.grad_input is None:
        return "the recipe multiplies by the weight in high precision"
    if type(local) not in (Tensor, nn.Parameter):
        return f"the weight is a {type(local).__name__}"
    if record.mesh_info.shard_mesh_dim is None or record.fsdp_placement.dim != 0:
        return "the weight is not sharded by rows"
    if record.post_forward_mesh_info not in (None, record.mesh_info):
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
