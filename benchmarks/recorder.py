"""Records the collectives that a piece of code runs."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = ("allgather", "reducescatter", "allreduce")


class Collective(NamedTuple):
    kind: str
    dtype: torch.dtype
    size: int  # In bytes, of the whole: an all-gather's output or a reduce-scatter's input.
    ranks: tuple[int, ...]
    in_backward: bool


class Recorder(TorchDispatchMode):
    """Notes every collective, and the name of every other operator."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives: list[Collective] = []
        self.operators: list[str] = []

    def of(self, kind: str) -> list[Collective]:
        return [each for each in self.collectives if each.kind == kind]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # To see what DTensor turns it into.
        result = func(*args, **(kwargs or {}))
        name = func.name().replace("_", "")
        self.operators.append(func.name())
        if "c10d" in func.namespace and "wait" not in name and "wrap" not in name:
            kind = next((kind for kind in KINDS if kind in name), name)
            tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            largest = max(tensors, key=torch.numel)
            in_backward = torch._C._current_graph_task_id() != -1
            self.collectives.append(
                Collective(kind, largest.dtype, largest.nbytes, _ranks_of(args), in_backward)
            )
        return result


def _ranks_of(args: Any) -> tuple[int, ...]:
    if isinstance(args[-1], str):
        group = dist.distributed_c10d._resolve_process_group(args[-1])
    else:
        boxed = next(x for x in args if isinstance(x, torch.ScriptObject | dist.ProcessGroup))
        group = boxed if isinstance(boxed, dist.ProcessGroup) else dist.ProcessGroup.unbox(boxed)
    return tuple(dist.get_process_group_ranks(group))
