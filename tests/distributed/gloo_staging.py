"""Gives gloo the collectives that it lacks for CUDA tensors, so that ranks can share one GPU.

NCCL refuses two ranks on a GPU. gloo takes them, but its coalesced collectives, through which
functional all-gathers go, want CPU tensors, and it has no all-to-all for DTensor. The copies here
run on the caller's stream, so FSDP2's side streams stay in use.
"""

import functools

import torch
import torch.distributed as dist

# Each writes its first argument and returns its work.
CPU_ONLY = ("allgather_into_tensor_coalesced_", "allgather_coalesced_", "allreduce_coalesced_")


def stage_through_cpu(dispatch_key):
    """Lasts as long as the returned libraries live. "BackendSelect" catches CPU tensors too."""
    c10d, dtensor = (torch.library.Library(name, "IMPL") for name in ("c10d", "_dtensor"))
    for name in CPU_ONLY:
        operator = getattr(torch.ops.c10d, name).default
        c10d.impl(name, functools.partial(_staged, operator), dispatch_key)
    dtensor.impl("shard_dim_alltoall", _reshard, dispatch_key)
    return c10d, dtensor


def _staged(operator, *arguments):
    copies = _on_cpu(list(arguments))
    # Unlike a kernel's call_boxed, this lets go of the GIL, which gloo's threads need.
    work = operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *copies)
    dist.Work.unbox(work).wait()
    _copy_back(arguments[0], copies[0])
    return work


def _on_cpu(value):
    if isinstance(value, list):
        return [_on_cpu(each) for each in value]
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _copy_back(target, source):
    if isinstance(target, list):
        for pair in zip(target, source, strict=True):
            _copy_back(*pair)
    else:
        target.copy_(source)


def _reshard(part, gather_dim, shard_dim, group_name):
    group = dist.distributed_c10d._resolve_process_group(group_name)
    parts = [part.new_empty(part.shape) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, gather_dim).chunk(group.size(), shard_dim)[group.rank()].contiguous()
