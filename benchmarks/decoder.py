"""What an eager step of transformers' decoder block moves, calls and saves, and its host time.

The counts are made on fake tensors, so Llama-3-8B's block can be counted on a laptop.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.floors import Ceilings
from benchmarks.layers import step_builders
from benchmarks.measure import Measurement, Pool, Race, guarded
from benchmarks.rivals import OURS, Rival, converted
from benchmarks.settings import SIZES, Settings, Sizes
from benchmarks.traffic import bytes_of, operator_cost
from examples.llama import Config
from examples.saved_bytes import saved_bytes
from examples.stock_llama import Block

MOVED = "Eager block, bytes in operators' arguments and results, less GEMMs, attention and views"
ALL_MOVED = "Eager block, the same with passes inside operators, and what GEMMs read to add to"
OPERATORS = "Eager block, operators in a step, less views"
SAVED = "Eager block, saved bytes"
HOST = "Tiny block on the CPU, which is host overhead"

FAMILIES = ("llama", "qwen3")
TINY, TINY_TOKENS = Config(dim=64, hidden_dim=128, n_heads=2, n_kv_heads=1), 16
_GEMMS = ("torchfp8::scaled_mm", "aten::mm", "torchfp8::_scaled_addmm")


@dataclass
class Counts:
    moved: int = 0
    all_moved: int = 0
    operators: int = 0
    saved: int = 0


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func._schema.name
        if func.is_view or name in ("aten::_unsafe_view", "prim::device"):
            return result
        self.counts.operators += 1
        if name == "torchfp8::_scaled_addmm":
            self.counts.all_moved += bytes_of(args[0])
        elif name not in _GEMMS and "attention" not in name:
            self.counts.moved += bytes_of(args, kwargs, result)
            self.counts.all_moved += operator_cost(func, args, kwargs or {}, result).bytes
        return result


def count(sizes: Sizes, rival: Rival, family: str = "llama") -> Counts:
    with torch.device("meta"):
        block = converted(Block(sizes.block, family).bfloat16(), rival, emulate=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in block.modules():
            for name, x in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(torch.empty(x.shape, dtype=x.dtype)))
        shape = (sizes.sequences, sizes.length, sizes.block.dim)
        x, grad = (torch.empty(shape, dtype=torch.bfloat16) for _ in range(2))
        inputs = (x.requires_grad_(), *block.tables(x))
        with _Counter() as counter:
            torch.autograd.grad(block(*inputs), (x, *block.parameters()), grad)
        counter.counts.saved = saved_bytes(block, *inputs)
    return counter.counts


def host_time(settings: Settings) -> list[Measurement]:
    settings = settings.on_cpu()
    block, shape = Block(TINY), (1, TINY_TOKENS, TINY.dim)
    pool = Pool(settings, shape, shape)
    rivals = [Rival(), *(Rival(OURS, recipe) for recipe in settings.recipes)]
    builders = step_builders(settings, block, rivals, pool, *block.tables(pool[0][0]))
    return Race(settings, checked=True).run(HOST, "x".join(map(str, shape)), builders)


def decoder(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    sizes = settings.sizes if settings.size == "smoke" else SIZES["full"]
    units = {MOVED: "B", ALL_MOVED: "B", OPERATORS: "operators", SAVED: "B"}
    for family in FAMILIES:
        case = f"{family}, {sizes.sequences}x{sizes.length}x{sizes.block.dim}, bf16"
        for rival in (Rival(), *(Rival(OURS, recipe) for recipe in settings.recipes)):
            rows = [Measurement(table, case, rival.name, unit) for table, unit in units.items()]
            with guarded(rows[0]):
                for row, value in zip(
                    rows, vars(count(sizes, rival, family)).values(), strict=True
                ):
                    row.value = value
            for row in rows:
                row.error = rows[0].error
            yield from rows
    yield from host_time(settings)
