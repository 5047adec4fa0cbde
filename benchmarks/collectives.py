"""Counts the collectives of one training step and their bytes, on CPU ranks. It times nothing.

torchrun --standalone --nproc-per-node 2 -m benchmarks.collectives
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import parallelize_module

import torchfp8
from benchmarks.recorder import KINDS, Recorder
from benchmarks.report import markdown_table
from examples.llama import Block, Config, Llama, rotary_table
from examples.options import PRESETS, UNCONVERTED
from examples.sharding import apply_fsdp, block_plan

# With so small a vocabulary, nearly all weights are in the blocks.
CONFIG = Config(vocab_size=8, dim=512, hidden_dim=1536, n_layers=2, n_heads=4)
TOKENS = 512


def converted(model: nn.Module, recipe: str, fsdp: bool) -> nn.Module:
    if recipe == UNCONVERTED:
        return model
    return torchfp8.convert_to_float8(model, recipe, fsdp_all_gather=fsdp)


def second_step(step: Callable[[], None], elements: int) -> list[str]:
    """For each kind of collective, the count and the bytes an element. Histories are warm."""
    step()
    with Recorder() as recorder:
        step()
    return [
        f"{len(found)}: {sum(each.size for each in found) / elements:.3f}" if found else "0"
        for found in map(recorder.of, KINDS)
    ]


def fsdp_row(mesh: DeviceMesh, recipe: str) -> list[str]:
    def step() -> None:
        torchfp8.precompute_scales(model)
        model(torch.zeros(1, 16, dtype=torch.long)).sum().backward()

    model = converted(Llama(CONFIG), recipe, fsdp=True)
    apply_fsdp(model, mesh, MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16))
    return second_step(step, sum(weight.numel() for weight in model.parameters()))


def tensor_parallel_row(mesh: DeviceMesh, recipe: str, fp8_gathers: bool) -> list[str]:
    def step() -> None:
        block(x, rotary_table(CONFIG, TOKENS, "cpu")).sum().backward()

    block = converted(Block(CONFIG).bfloat16(), recipe, fsdp=False)
    parallelize_module(block, mesh, block_plan(fp8_gathers))
    x = torch.randn(1, TOKENS // mesh.size(), CONFIG.dim, dtype=torch.bfloat16, requires_grad=True)
    return second_step(step, TOKENS * CONFIG.dim)


def main() -> None:
    dist.init_process_group("gloo")
    mesh, recipes = init_device_mesh("cpu", (dist.get_world_size(),)), (UNCONVERTED, *PRESETS)
    tables = {
        "FSDP2, a model of 2 blocks. Collectives: bytes a weight.": [
            [recipe, *fsdp_row(mesh, recipe)] for recipe in recipes
        ],
        "Tensor and sequence parallel, one block. Collectives: bytes an element of its input.": [
            *([recipe, *tensor_parallel_row(mesh, recipe, True)] for recipe in recipes),
            ["tensorwise, stock styles", *tensor_parallel_row(mesh, "tensorwise", False)],
        ],
    }
    if dist.get_rank() == 0:
        for title, rows in tables.items():
            header = ("Recipe", "All-gathers", "Reduce-scatters", "All-reduces")
            print(title, markdown_table(header, rows), sep="\n\n", end="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
