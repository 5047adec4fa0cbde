"""Spreads the example's Llama over a mesh with the dimensions "dp" and "tp"."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from torchfp8.distributed import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)

BY_POSITION = Shard(1)


def block_plan(fp8_gathers: bool = True) -> dict[str, ParallelStyle]:
    """Divides a block's weights among the ranks, and the tokens between its products."""
    prepare, colwise, rowwise = (
        (PrepareFloat8ModuleInput, Float8ColwiseParallel, Float8RowwiseParallel)
        if fp8_gathers
        else (PrepareModuleInput, ColwiseParallel, RowwiseParallel)
    )
    return {
        "*_norm": SequenceParallel(),
        # The second input is the rotary table, which every rank has whole.
        "attention": prepare(
            input_layouts=(BY_POSITION, None), desired_input_layouts=(Replicate(), None)
        ),
        "attention.w[qkv]": colwise(),
        "attention.wo": rowwise(output_layouts=BY_POSITION),
        "feed_forward": prepare(input_layouts=BY_POSITION, desired_input_layouts=Replicate()),
        "feed_forward.w[13]": colwise(),
        "feed_forward.w2": rowwise(output_layouts=BY_POSITION),
    }


def apply_tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    for block in model.layers:
        parallelize_module(block, mesh, block_plan())
    around_blocks = {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=BY_POSITION),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=BY_POSITION, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, around_blocks)


def apply_fsdp(model: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
    """Each block is gathered on its own, so that only one or two are whole at a time."""
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
