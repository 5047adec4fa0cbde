"""Counts the instructions that a fused MLP's jobs take through the activation's kernels on an H100.

These kernels have too many branches for the shortest and longest paths to say much.
"""

import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import sass
from sass_trace import Launch, Trace, follow

ROOT = Path(__file__).resolve().parents[1]
JOBS = ROOT / "tests/scripts/activation_jobs.cpp"
# What the launchers make of that file's matrices.
BLOCKS_DOWN, BLOCKS_ACROSS = 32, 112
BANDS, PHASES, ROWS_OF_WARP = 56, 73, 57
CAST_BLOCKS = BLOCKS_DOWN * BLOCKS_ACROSS
AMAX_BLOCKS = BANDS * PHASES // 8
BLOCK = 10  # The one to follow. It lies within the matrix, and its warps have the most rows.


class Pass(NamedTuple):
    kernel: str  # With * for its dtype.
    direction: str
    blocks: int
    later_arguments: bytes  # Those after the job.
    threads: tuple[int, ...]  # To follow. In a cast, 0 settles a row and 128 a column.
    elements: int  # A thread's.
    bytes_of_element: dict[str, int]  # For each recipe that has this pass.


class Count(NamedTuple):
    kernel: str
    recipe: str
    moved: int  # The bytes that a thread should move.
    traces: dict[str, Trace]  # For each activation.


FP8_RECIPES = ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")
AMAX_LAUNCH = (AMAX_BLOCKS, struct.pack("<ii", BANDS, PHASES), (0,), 8 * ROWS_OF_WARP)
PASSES = (
    Pass(
        "activation_kernel<*>",
        "forward",
        CAST_BLOCKS,
        struct.pack("<I", BLOCKS_ACROSS),
        (0, 128),
        64,
        dict.fromkeys(FP8_RECIPES, 7) | {"rowwise_with_gw_hp": 5},
    ),
    Pass(
        "activation_backward_kernel<*>",
        "backward",
        CAST_BLOCKS,
        struct.pack("<II?", BLOCKS_ACROSS, 0b111, True),  # It writes and holds all three results.
        (0, 128),
        64,
        dict.fromkeys(FP8_RECIPES, 9) | {"rowwise_with_gw_hp": 14},
    ),
    Pass(
        "activation_amax_kernel<*, false>", "forward", *AMAX_LAUNCH, {"tensorwise": 4, "rowwise": 4}
    ),
    Pass(
        "activation_amax_kernel<*, true>", "backward", *AMAX_LAUNCH, {"tensorwise": 4, "rowwise": 4}
    ),
)


def make_jobs() -> dict[tuple[str, str], dict[str, bytes]]:
    """For each direction and recipe, each activation's job. C++ lays them out."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "jobs")
        sources = [JOBS, ROOT / "csrc/core/recipe.cpp"]
        subprocess.run(["c++", "-std=c++20", f"-I{ROOT}/csrc", *sources, "-o", program], check=True)
        lines = subprocess.check_output(program, text=True).splitlines()
    jobs: dict[tuple[str, str], dict[str, bytes]] = {}
    for direction, recipe, activation, job in map(str.split, lines):
        jobs.setdefault((direction, recipe), {})[activation] = bytes.fromhex(job)
    return jobs


def count_jobs(kernels: dict[str, sass.Kernel]) -> Iterator[Count]:
    """`kernels` has bf16's, by their names with *."""
    jobs = make_jobs()
    for each in PASSES:
        code = kernels[each.kernel].code
        for recipe, size in each.bytes_of_element.items():
            traces = {}
            for activation, job in jobs[each.direction, recipe].items():
                launch = Launch(each.blocks, 256, job + each.later_arguments)
                traces[activation] = max(follow(code, launch, BLOCK, t) for t in each.threads)
            yield Count(each.kernel, recipe, size * each.elements, traces)
