"""Checks the kernels' machine code for every supported architecture, with no GPU.

No kernel may spill registers, and those that move bulk data must use the wide instructions. The
table at the end is for an H100 and bf16; docs/kernels.md says how it counts.
"""

import argparse
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import sass

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
ARCHITECTURES = (89, 90, 100, 120)
H100 = 90
BFLOAT16 = "1"  # In enum Dtype.
# Threads' instructions that an H100 can issue while it moves one byte: SMs, schedulers on each,
# lanes and clock, over the bandwidth of a copy.
BUDGET = 132 * 4 * 32 * 1.755e9 / 3e12

ENCODES = (r"F2FP\.SATFINITE\.E4M3", r"F2FP\.SATFINITE\.E5M2")
DECODES = (r"F2FP\.F16\.E4M3", r"F2FP\.F16\.E5M2")


class Bulk(NamedTuple):
    """A kernel that moves bulk data."""

    name: str  # With * for its dtype.
    threads: int  # In a block.
    loads: int  # A thread's bytes in one pass, in bf16.
    stores: int
    loops: bool = False  # Whether a pass is a turn of a loop, and not the whole kernel.
    needs: tuple[str, ...] = ()  # Patterns of opcodes.
    narrow: int = 0  # Bytes that it loads besides, as FP8 in 8-byte accesses.
    turns: tuple[int, ...] = ()  # What each turn stores, if the whole kernel has a few of one loop.


BULK = (
    Bulk("amax_kernel<*>", 256, loads=64, stores=0, loops=True),
    Bulk("quantize_kernel<*, false>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk("quantize_kernel<*, true>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk("grouped_quantize_kernel<*>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk("transpose_kernel", 64, loads=256, stores=256),
    Bulk("transpose_mx_kernel<0>", 64, loads=256, stores=256, needs=(ENCODES[0], DECODES[0])),
    Bulk("dequantize_kernel<*>", 256, loads=16, stores=32, needs=DECODES),
    Bulk("norm_kernel<*>", 256, loads=64, stores=64, loops=True),
    Bulk("norm_backward_kernel<*>", 512, loads=32, stores=16, loops=True),
    Bulk("activation_amax_kernel<*, false>", 256, loads=64, stores=0, loops=True),
    Bulk("activation_amax_kernel<*, true>", 256, loads=16, stores=0, loops=True, narrow=16),
    Bulk("activation_kernel<*>", 256, loads=256, stores=192, needs=ENCODES),
    Bulk(
        "activation_backward_kernel<*>",
        256,
        loads=128,
        stores=320,
        needs=(*ENCODES, DECODES[0]),
        narrow=128,
        turns=(128, 128, 64),
    ),
    Bulk("cross_entropy_kernel<*, false>", 1024, loads=64, stores=0, loops=True),
    Bulk("cross_entropy_kernel<*, false>", 1024, loads=64, stores=64, loops=True),
)


def faults_in(kernels: list[sass.Kernel]) -> list[str]:
    faults = [f"{k.name} has {k.stack_bytes} bytes of stack" for k in kernels if k.stack_bytes]
    for bulk in BULK:
        instances = [kernel for kernel in kernels if fnmatchcase(kernel.name, bulk.name)]
        if not instances:
            faults.append(f"{bulk.name} was not found")
        for kernel in instances:
            opcodes = " ".join(instruction.opcode for instruction in kernel.code)
            missing = [pattern for pattern in bulk.needs if not re.search(pattern, opcodes)]
            if paths_of(bulk, kernel) is None:
                missing.append(f"a pass of {bulk.loads} + {bulk.stores} bytes in 16-byte accesses")
            faults += [f"{kernel.name} lacks {each}" for each in missing]
    return faults


def paths_of(bulk: Bulk, kernel: sass.Kernel) -> sass.Paths | None:
    def first(passes: list[list[sass.Instruction]], loads: int, stores: int) -> sass.Paths | None:
        return next(filter(None, (sass.paths_moving(p, loads, stores) for p in passes)), None)

    loops = sass.loops(kernel.code)
    stores, *later = bulk.turns or (bulk.stores,)
    parts = [first(loops if bulk.loops else [kernel.code], bulk.loads, stores)]
    parts += [first(loops, 0, each) for each in later]
    found = [part for part in parts if part is not None]
    return sass.Paths(*map(sum, zip(*found, strict=True))) if found == parts else None


def blocks_on_h100_sm(kernel: sass.Kernel, threads: int) -> int:
    """The occupancy calculator's rules. A kernel's shared bytes include the system's 1 KiB."""
    warps = threads // 32
    registers_of_warp = -(-kernel.registers // 8) * 8 * 32
    by_registers = 4 * (16384 // registers_of_warp) // warps
    by_shared = 228 * 1024 // max(1024, -(-kernel.shared_bytes // 128) * 128)
    return min(32, 64 // warps, by_registers, by_shared)


def report(kernels: list[sass.Kernel]) -> list[str]:
    """Prints the table, and returns a fault for each kernel that cannot keep up with memory."""
    by_name = {kernel.name: kernel for kernel in kernels}
    faults = []
    print("\n| Kernel | Registers | Blocks an SM | Bytes in + out | Instructions | For a byte |")
    print("|---|---|---|---|---|---|")
    for bulk in BULK:
        kernel = by_name[bulk.name.replace("*", BFLOAT16)]
        paths = paths_of(bulk, kernel)
        assert paths is not None, "faults_in reports this"
        moved = bulk.loads + bulk.narrow + bulk.stores
        print(
            f"| `{bulk.name}` | {kernel.registers} "
            f"| {blocks_on_h100_sm(kernel, bulk.threads)} of {bulk.threads} threads "
            f"| {bulk.loads + bulk.narrow} + {bulk.stores} "
            f"| {paths.shortest} to {paths.longest} "
            f"| {paths.shortest / moved:.1f} to {paths.longest / moved:.1f} |"
        )
        if paths.shortest / moved > BUDGET:
            faults.append(f"even the shortest path of {kernel.name} is over the budget")
    print(f"An H100 can issue {BUDGET:.1f} for each byte.")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--architectures", type=int, nargs="+", default=ARCHITECTURES)
    options = parser.parse_args()
    if shutil.which("nvcc") is None:
        print("The machine code is not checked, because nvcc is not on PATH.")
        return 0
    sources = sorted(SOURCES.glob("cuda/*.cu"))
    faults = []
    for architecture in sorted(options.architectures, key=lambda each: each == H100):
        with ThreadPoolExecutor(options.jobs) as pool:
            files = pool.map(sass.compile_kernels, sources, repeat(SOURCES), repeat(architecture))
            kernels = list(chain.from_iterable(files))
        registers = max(kernel.registers for kernel in kernels)
        print(f"sm_{architecture}: {len(kernels)} kernels, at most {registers} registers")
        found = faults_in(kernels)
        if architecture == H100 and not found:
            found = report(kernels)
        faults += [f"error: sm_{architecture}: {fault}" for fault in found]
    for fault in faults:
        print(fault)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
