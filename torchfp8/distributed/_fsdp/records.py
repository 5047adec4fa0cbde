"""FSDP2's own records of what it shards, which torch keeps private.

Its extension hooks do not tell whether a weight is tied, whether it is resharded onto fewer ranks,
or whether gradients are being reduced. tests/distributed/test_torch_canaries.py watches each name.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed._composable_state import _get_module_state, _module_state_mapping


class Record(NamedTuple):
    """Of one parameter."""

    units: tuple[nn.Module, ...]  # What `fully_shard` was called on.
    group: Any  # An FSDPParamGroup.
    param: Any  # An FSDPParam.

    def holders(self) -> list[tuple[nn.Module, str]]:
        """Each module that has the parameter, and its name there."""
        info = self.param._module_info
        others = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *others]

    def reduces_gradients(self) -> bool:
        return self.group.reduce_grads and self.group.all_reduce_grads

    def forget_gathers(self) -> None:
        """FSDP2 builds its buffers once, for the kind of gather that it first runs."""
        param = self.param
        vars(param).pop("_unsharded_param", None)
        param.all_gather_outputs = []
        param._init_extensions()
        padded = param._sharded_param_data
        param._sharded_param_data = getattr(padded, "master", padded)


def records_of(modules: Iterable[nn.Module]) -> Iterator[Record]:
    """Of the parameters that `fully_shard` took when it was called on one of `modules`."""
    for module in modules:
        state: Any = _get_module_state(module)
        # After torch 2.11, a module has several groups.
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, groups or [getattr(state, "_fsdp_param_group", None)]):
            yield from (Record(state._modules, group, param) for param in group.fsdp_params)


def latest_record(weight: Tensor) -> Record | None:
    """Of a weight that `fully_shard` is sharding now. A layer has no way to its parents."""
    records = records_of(reversed(list(_module_state_mapping)))
    return next((record for record in records if record.param.sharded_param is weight), None)
