"""Gives FSDP2's shards their FP8 hooks, and takes them away.

A parameter stays plain until FSDP2 shards it. So an unsharded model is like any other, and a layer
that cannot gather FP8 keeps FSDP2's own path.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import Site, sites_of
from torchfp8._conversion.storing import stored_weight
from torchfp8._torch_compat import is_fsdp_managed
from torchfp8.distributed._collectives import groups_of
from torchfp8.distributed._fsdp.histories import share_histories_of
from torchfp8.distributed._fsdp.records import Record, latest_record, records_of
from torchfp8.distributed._fsdp.shard import WeightShard
from torchfp8.distributed._fsdp.stored import adopt_if_stored
from torchfp8.distributed._fsdp.weights import ShardedWeight
from torchfp8.distributed._parallel_state import ParallelState, parallel_state

_NOT_FOUND = "it is a DTensor, and no module that FSDP2 shards was found to hold it"


def notice_sharding(module: nn.Module, state: ParallelState) -> None:
    """`fully_shard` has just sharded the parameters of `module`."""
    site = _site_of(module, state)
    if record := latest_record(site.stored_weights()[0]):
        adopt_if_stored(state, record)
        _adopt(site, state, record)
        state.warn_of_gather()


def notice_weight(module: nn.Module, state: ParallelState, weight: Any) -> None:
    """FSDP2 assigns the weight as it shards it, and again whenever it unshards and reshards."""
    if state.record is None:
        state.replaced = stored_weight(_site_of(module, state))
        if state.unclaimed_id == id(weight):
            state.warn_of_gather()  # It is being resharded, and `notice_sharding` never came.
        state.obstacle, state.unclaimed_id = _NOT_FOUND, id(weight)
        return
    state.warn_of_gather()  # Conversion does not, since a warning may be an error.
    known = state.record.param.sharded_param
    if state.shard and weight is not known and weight.device_mesh == known.device_mesh:
        state.shard.measurement = None  # This is load_state_dict(assign=True).
        weight._local_tensor = ShardedWeight(_plain(weight), state.layer_id)


def check_reachable(model: nn.Module, gathers: Mapping[Site, bool]) -> None:
    """Changing how a weight is gathered takes the module that `fully_shard` was called on."""
    reachable = {inner for outer in _fsdp_modules(model) for inner in outer.modules()}
    for site, as_fp8 in gathers.items():
        is_outside = is_fsdp_managed(site.module) and site.module not in reachable
        if is_outside and (as_fp8 or isinstance(next(iter(site.stored_weights()), None), DTensor)):
            raise ValueError(
                f"{site.name or 'the layer'} is already sharded, as part of a larger module. Pass "
                "that module, or call convert_to_float8 before fully_shard."
            )


def adopt_sharded(model: nn.Module, sites: list[Site]) -> None:
    """Brings the shards of `sites` in line with their settings."""
    units = _fsdp_modules(model)
    for unit in units:
        unit.reshard()
    records = {id(record.param.sharded_param): record for record in records_of(units)}
    for site in sites:
        if site.state and (record := records.get(id(site.stored_weights()[0]))):
            _adopt(site, parallel_state(site.state), record)


def _site_of(module: nn.Module, state: ParallelState) -> Site:
    return next(site for site in sites_of(module) if site.state is state.site)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _adopt(site: Site, state: ParallelState, record: Record) -> None:
    weight, earlier = record.param.sharded_param, state.shard
    state.record, state.mesh_groups = record, groups_of(weight.device_mesh)
    state.shard, state.obstacle = None, _obstacle(site, state, record)
    if state.fp8_gather and state.obstacle is None:
        mesh_dim, axis = record.param.mesh_info.shard_mesh_dim, record.param.fsdp_placement.dim
        shard = WeightShard(state, mesh_dim, axis, site.transposed)
        state.obstacle = shard.obstacle(holds_experts=site.role is Role.EXPERT)
        state.shard = None if state.obstacle else shard
    if earlier:
        weight._local_tensor = _plain(weight)
        earlier.state_dict_hook.remove()
    if state.shard:
        weight._local_tensor = ShardedWeight(_plain(weight), state.layer_id)
        state.shard.state_dict_hook = site.module.register_state_dict_post_hook(_make_entry_plain)
    if earlier or state.shard:
        record.forget_gathers()
    share_histories_of(site.module, state, record)


def _obstacle(site: Site, state: ParallelState, record: Record) -> str | None:
    recipe, param = state.site.recipe, record.param
    local, holders = param.sharded_param._local_tensor, record.holders()
    if (site.module, site.parameter) not in holders:
        return "the weight is computed from other parameters"
    for holder, name in holders:
        if (holder, name) != (site.module, site.parameter):
            return f"the weight is tied to {type(holder).__name__}.{name}"
    if site.transposed and local.dim() == 2:
        return "the weight is stored transposed"
    if site.parameter == "in_proj_weight":
        return "cross-attention multiplies by parts of the weight"
    if recipe.output is None or recipe.grad_input is None:
        return "the recipe multiplies by the weight in high precision"
    if type(local) not in (Tensor, nn.Parameter, ShardedWeight):
        return f"the weight is a {type(local).__name__}"
    row_axes = range(1 if site.transposed else local.dim() - 1)
    if param.mesh_info.shard_mesh_dim is None or param.fsdp_placement.dim not in row_axes:
        return "the weight is not sharded by rows"
    if param.post_forward_mesh_info not in (None, param.mesh_info):
        return "reshard_after_forward is a number of ranks"
    return None


def _plain(weight: DTensor) -> Tensor:
    local = weight._local_tensor
    return (local.master if isinstance(local, ShardedWeight) else local).detach()


def _make_entry_plain(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """An entry still shares its weight's memory and version counters."""
    for name, weight in module.named_parameters(recurse=False):
        entry = state.get(prefix + name)
        is_ours = isinstance(weight, DTensor) and isinstance(weight._local_tensor, ShardedWeight)
        if is_ours and isinstance(entry, DTensor) and entry is not weight:
            entry._local_tensor = _plain(weight)  # type: ignore[arg-type]
