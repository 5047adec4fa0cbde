"""Checks the kernels' machine code for every supported architecture, with no GPU.

No kernel may spill registers, and those that move bulk data must use the wide instructions. The
tables at the end are for an H100 and bf16; docs/kernels.md says how they count.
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
from activation_counts import Count, count_jobs

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
ARCHITECTURES = (89, 90, 100, 120)
H100 = 90
BFLOAT16 = "1"  # In enum Dtype.
# Threads' instructions that an H100 can issue while it moves one byte: SMs, schedulers on each,
# lanes and clock, over the bandwidth of a copy.
BUDGET = 132 * 4 * 32 * 1.755e9 / 3e12
# Jobs that exceed the budget, by kernel, recipe and activation, and what they may take instead.
ALLOWANCES = {
    ("activation_amax_kernel<*, true>", "rowwise", "gelu_tanh"): 11.4,
    ("activation_amax_kernel<*, true>", "rowwise", "gelu"): 11.4,
    ("activation_backward_kernel<*>", "mxfp8", "gelu"): 10.0,
}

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
    is_traced: bool = False  # Whether activation_counts has its counts.
    dynamic_kib: int = 0  # The most shared memory that its launch adds on an H100, rounded up.
    most_code_kib: int = 96  # For an H100.


BULK = (
    Bulk("amax_kernel<*>", 256, loads=64, stores=0, loops=True),
    Bulk("quantize_kernel<*, false>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk("quantize_kernel<*, true>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk("grouped_quantize_kernel<*>", 256, loads=128, stores=128, needs=ENCODES),
    Bulk(
        "gate_kernel<*>",
        256,
        loads=128,
        stores=0,
        loops=True,
        needs=(*ENCODES, DECODES[0]),
        most_code_kib=136,  # A launch reaches one of its four loops.
    ),
    Bulk("sum_rows_kernel<*>", 256, loads=32, stores=0, loops=True),
    Bulk("transpose_kernel", 64, loads=256, stores=256),
    Bulk("transpose_mx_kernel<0>", 64, loads=256, stores=256, needs=(ENCODES[0], DECODES[0])),
    Bulk("dequantize_kernel<*>", 256, loads=16, stores=32, needs=DECODES),
    Bulk("norm_kernel<*>", 256, loads=64, stores=64, loops=True),
    Bulk("norm_backward_kernel<*>", 512, loads=32, stores=16, loops=True),
    Bulk("rope_kernel<*, 0>", 256, loads=32, stores=32, loops=True),
    Bulk("rope_kernel<*, 1>", 256, loads=32, stores=32, loops=True),
    Bulk("rope_kernel<*, 2>", 256, loads=64, stores=32, loops=True),
    Bulk(
        "activation_amax_kernel<*, false>",
        256,
        loads=32,
        stores=0,
        loops=True,
        is_traced=True,
        most_code_kib=20,
    ),
    Bulk(
        "activation_amax_kernel<*, true>",
        256,
        loads=16,
        stores=0,
        loops=True,
        is_traced=True,
        most_code_kib=40,
    ),
    Bulk("activation_kernel<*>", 256, loads=256, stores=192, needs=ENCODES, is_traced=True),
    Bulk(
        "activation_backward_kernel<*>",
        256,
        loads=16,
        stores=128,
        needs=(*ENCODES, DECODES[0]),
        is_traced=True,
        dynamic_kib=98,
        most_code_kib=76,
    ),
    Bulk("cross_entropy_kernel<*, false>", 512, loads=64, stores=0, loops=True, dynamic_kib=97),
    Bulk("cross_entropy_kernel<*, false>", 512, loads=64, stores=64, loops=True, dynamic_kib=97),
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
    passes = sass.loops(kernel.code) if bulk.loops else [kernel.code]
    return next(filter(None, (sass.paths_moving(p, bulk.loads, bulk.stores) for p in passes)), None)


def blocks_on_h100_sm(kernel: sass.Kernel, threads: int, dynamic_kib: int = 0) -> int:
    """The occupancy calculator's rules. A kernel's shared bytes include the system's 1 KiB."""
    warps = threads // 32
    registers_of_warp = -(-kernel.registers // 8) * 8 * 32
    by_registers = 4 * (16384 // registers_of_warp) // warps
    shared_bytes = max(1024, -(-kernel.shared_bytes // 128) * 128) + 1024 * dynamic_kib
    return min(32, 64 // warps, by_registers, 228 * 1024 // shared_bytes)


def report_kernels(kernels: dict[str, sass.Kernel]) -> list[str]:
    """Prints the table, and returns a fault for each kernel that cannot keep up with memory."""
    faults = []
    print(
        "\n| Kernel | KiB of code | Registers | Blocks an SM "
        "| Bytes in + out | Instructions | For a byte |"
    )
    print("|---|---|---|---|---|---|---|")
    for bulk in BULK:
        kernel = kernels[bulk.name]
        code_kib = len(kernel.code) * sass.INSTRUCTION_BYTES / 1024
        blocks = blocks_on_h100_sm(kernel, bulk.threads, bulk.dynamic_kib)
        if code_kib > bulk.most_code_kib:
            faults.append(f"{kernel.name} has more than {bulk.most_code_kib} KiB of code")
        if blocks < 2:
            faults.append(f"{kernel.name} has one block on an SM, which idles at its barriers")
        counts = "By job | |"
        if not bulk.is_traced:
            paths = paths_of(bulk, kernel)
            assert paths is not None, "faults_in reports this"
            moved = bulk.loads + bulk.stores
            counts = (
                f"{bulk.loads} + {bulk.stores} | {paths.shortest} to {paths.longest} "
                f"| {paths.shortest / moved:.1f} to {paths.longest / moved:.1f}"
            )
            if paths.shortest / moved > BUDGET:
                faults.append(f"even the shortest path of {kernel.name} is over the budget")
        print(
            f"| `{bulk.name}` | {code_kib:.0f} | {kernel.registers} "
            f"| {blocks} of {bulk.threads} threads | {counts} |"
        )
    return faults


def report_jobs(counts: list[Count]) -> list[str]:
    """Prints the table, and returns a fault for each job that cannot keep up with memory."""
    faults = []
    activations = " | ".join(f"`{name}`" for name in counts[0].traces)
    print(f"\n| Kernel | Recipe | KiB of code reached | Bytes | {activations} |")
    print("|---" * (4 + len(counts[0].traces)) + "|")
    for kernel, recipe, moved, traces in counts:
        reached = max(trace.code_bytes for trace in traces.values()) / 1024
        ratios = " | ".join(f"{trace.instructions / moved:.1f}" for trace in traces.values())
        print(f"| `{kernel}` | `{recipe}` | {reached:.0f} | {moved} | {ratios} |")
        for activation, trace in traces.items():
            job = f"{kernel} under {recipe} with {activation}"
            limit = ALLOWANCES.get((kernel, recipe, activation), BUDGET)
            if trace.moved != moved:  # So the count has strayed from the job's path.
                faults.append(f"{job} moves {trace.moved} bytes, and should move {moved}")
            elif trace.instructions / moved > limit:
                faults.append(f"{job} takes more than {limit:.1f} instructions for a byte")
    return faults


def report(kernels: list[sass.Kernel]) -> list[str]:
    by_name = {kernel.name: kernel for kernel in kernels}
    in_bf16 = {bulk.name: by_name[bulk.name.replace("*", BFLOAT16)] for bulk in BULK}
    faults = report_kernels(in_bf16) + report_jobs(list(count_jobs(in_bf16)))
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
    pool = ThreadPoolExecutor(options.jobs)
    # The H100 comes first, so that the others compile while its instructions are counted.
    compiled = {
        each: pool.map(sass.compile_kernels, sources, repeat(SOURCES), repeat(each))
        for each in sorted(options.architectures, key=lambda each: each != H100)
    }
    for architecture, files in compiled.items():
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
