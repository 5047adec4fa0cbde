"""Models and batches for code that runs on the ranks."""

import functools
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

import torchfp8
from torchfp8.distributed import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)
from torchfp8.testing import assert_data_parallel_parity

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"]
STOCK_STYLES = (PrepareModuleInput, ColwiseParallel, RowwiseParallel)
FP8_STYLES = (PrepareFloat8ModuleInput, Float8ColwiseParallel, Float8RowwiseParallel)


@functools.cache
def mesh_of(device, **sizes):
    sizes = sizes or {"all": dist.get_world_size()}
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class GatedMlp(nn.Module):
    def __init__(self, width, hidden, bias=False):
        super().__init__()
        self.w1 = nn.Linear(width, hidden, bias)
        self.w2 = nn.Linear(width, hidden, bias)
        self.out_proj = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.out_proj(F.silu(self.w1(x)) * self.w2(x))


class Block(nn.Sequential):
    def forward(self, x):
        return self[0](x).tanh()


def varied(model):
    """Gives rows and columns unlike magnitudes, so that a scale of the wrong tile shows."""
    for parameter in model.parameters():
        if parameter.dim() == 2:
            rows, columns = (2 ** -(3 * torch.rand(side)) for side in parameter.shape)
            parameter.data *= 4 * rows[:, None] * columns
    return model


def convert(model, recipe="tensorwise", **options):
    options = {"fsdp_all_gather": True, "filter_fn": lambda *_: True} | options
    return torchfp8.convert_to_float8(model, recipe, **options)


def stack(device, widths):
    """Blocks of one linear layer each, the same on every rank."""
    torch.manual_seed(0)
    blocks = [Block(nn.Linear(inputs, outputs)) for inputs, outputs in itertools.pairwise(widths)]
    return varied(nn.Sequential(*blocks)).to(device)


def widths_for(recipe):
    """The least whose shards, on two ranks, hold whole tiles."""
    return (128, 256, 256) if recipe == "blockwise" else (32, 64, 64)


def shard(model, device, mesh=None, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh_of(device) if mesh is None else mesh, **options)
    return model


def batches(device, width, steps, seed=None, shape=(24,)):
    """Different on each rank, in size as well as in values."""
    seed = dist.get_rank() if seed is None else seed
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(*shape, width, generator=generator) * (1 + seed)).to(device).requires_grad_()
        for _ in range(steps)
    ]


def loss_of(model, batch):
    return (model(batch).float() - 0.5).square().mean()


def check_training(model, parallelize, device, steps=3, **options):
    """On two ranks a sum has one order, so the results must be equal bit for bit."""
    width = next(layer for layer in model.modules() if isinstance(layer, nn.Linear)).in_features
    options.setdefault("tolerance", 0 if dist.get_world_size() <= 2 else 1e-5)
    data = batches(device, width, steps)
    return assert_data_parallel_parity(model, parallelize, data, loss_of, **options)


def assert_same_training(actual, expected, recipe):
    """Between FP8 and plain gathers. Where a weight's tiles are not square, only the plain one's
    backward casts it anew, which is another rounding."""
    if recipe in ("tensorwise", "delayed", "blockwise"):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() <= 0.25 * other.norm()


def notes(model):
    return [record.gather for record in torchfp8.summary(model)]


def histories(model):
    """Each rank's, as [ranks, layers, steps, operands]."""
    own = torch.stack([x for x in torchfp8.scaling_state_dict(model).values() if x.dim()])
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
    return torch.stack(everyone)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def parallelize_mlp(mlp, mesh, styles, sequence_dim=None, local=True, prepares=True):
    """`local` is the inner layers' `use_local_output`."""
    prepare, colwise, rowwise = styles
    outer = Replicate() if sequence_dim is None else Shard(sequence_dim)
    inner = Replicate() if prepares else outer
    plan = {
        "w1": colwise(input_layouts=inner, use_local_output=local),
        "w2": colwise(input_layouts=inner, use_local_output=local),
        "out_proj": rowwise(output_layouts=outer, use_local_output=local),
    }
    parallelize_module(mlp, mesh, plan)
    if prepares:
        style = prepare(
            input_layouts=outer, desired_input_layouts=Replicate(), use_local_output=local
        )
        parallelize_module(mlp, mesh, style)
    return mlp
