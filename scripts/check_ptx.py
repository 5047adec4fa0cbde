"""Checks the kernels' compiled code for every supported architecture, with no GPU.

No kernel may spill registers, and those that move bulk data must use the wide instructions.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
ARCHITECTURES = (89, 90, 100, 120)

WIDE_LOAD = r"ld\.global\S*\.(v4\.[buf]32|v2\.[bu]64)"
WIDE_STORE = r"st\.global\S*\.(v4\.[buf]32|v2\.[bu]64)"
SCALAR = "ELb0E"  # The template argument kVectorized=false, mangled.
# What every instantiation of a kernel must contain, but for the scalar ones.
REQUIRED = {
    "amax_kernel": [WIDE_LOAD],
    "quantize_kernel": [
        WIDE_LOAD,
        WIDE_STORE,
        r"cvt\.rn\.satfinite\.e4m3x2\.f32",
        r"cvt\.rn\.satfinite\.e5m2x2\.f32",
    ],
    "dequantize_kernel": [WIDE_LOAD, WIDE_STORE, r"cvt\.rn\.f16x2\.e4m3x2"],
    "transpose_kernel": [WIDE_LOAD, WIDE_STORE],
    "norm_kernel": [WIDE_LOAD, WIDE_STORE],
    "norm_backward_kernel": [WIDE_LOAD, WIDE_STORE],
    "swiglu_kernel": [WIDE_LOAD, WIDE_STORE],
    "swiglu_backward_kernel": [WIDE_LOAD, WIDE_STORE],
}


def compile_kernels(source: Path, architecture: int) -> tuple[str, str]:
    """Returns the PTX, and ptxas's report on it."""
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        target = f"-arch=sm_{architecture}"
        flags = ["-std=c++20", "-O3", "-DNDEBUG", f"-I{SOURCES}"]
        subprocess.run(["nvcc", *flags, target, "-ptx", source, "-o", ptx], check=True)
        assemble = ["ptxas", "-v", target, ptx, "-o", ptx.with_suffix(".cubin")]
        report = subprocess.run(assemble, check=True, stderr=subprocess.PIPE, text=True).stderr
        return ptx.read_text(), report


def faults_in(ptx: str, report: str) -> list[str]:
    kernels = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", ptx, re.DOTALL))
    spills = dict(re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", report))
    faults = [f"ptxas reported nothing on {name}" for name in kernels.keys() - spills.keys()]
    faults += [f"{name} spills {count} bytes" for name, count in spills.items() if count != "0"]
    for (name, body), (kernel, patterns) in product(kernels.items(), REQUIRED.items()):
        if mangled(kernel) in name and SCALAR not in name:
            faults += [f"{name} lacks {each}" for each in patterns if not re.search(each, body)]
    return faults


def mangled(kernel: str) -> str:
    return f"{len(kernel)}{kernel}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    jobs = parser.parse_args().jobs
    if shutil.which("nvcc") is None:
        print("The PTX is not checked, because nvcc is not on PATH.")
        return 0
    sources = sorted(SOURCES.glob("cuda/*.cu"))
    failed = False
    for architecture in ARCHITECTURES:
        with ThreadPoolExecutor(jobs) as pool:
            outputs = pool.map(compile_kernels, sources, [architecture] * len(sources))
            ptx, report = ("".join(parts) for parts in zip(*outputs, strict=True))
        faults = faults_in(ptx, report)
        faults += [f"{kernel} was not found" for kernel in REQUIRED if mangled(kernel) not in ptx]
        registers = [int(count) for count in re.findall(r"Used (\d+) registers", report)]
        print(f"sm_{architecture}: {len(registers)} kernels, at most {max(registers)} registers")
        for fault in faults:
            print(f"  error: {fault}")
        failed = failed or bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
