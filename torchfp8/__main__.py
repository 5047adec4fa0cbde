"""Describes this installation and checks every operator on a device. Paste it into bug reports."""

import argparse
import platform
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata

import torch

from torchfp8._diagnostics import self_check
from torchfp8._diagnostics.table import format_table
from torchfp8._native import _C, BUILD
from torchfp8._recipe import GEMM_NAMES, PRESETS, Recipe


def _version() -> str:
    try:
        return metadata.version("torchfp8")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def _describe(device: torch.device) -> None:
    info = _C.build_info()
    build = f"CUDA for {info.cuda_architectures}, cuBLASLt {info.cublaslt_version}"
    if BUILD.cpu_only_reason:
        build = f"CPU-only build, because {BUILD.cpu_only_reason}"
    hardware = f"FP8 values are multiplied in {_C.cpu_gemm_dtype()}"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    facts = {
        "torchfp8": f"{_version()} ({BUILD.folder})",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Build": build,
        "CPU kernels": info.cpu_kernels,
        "GPUs": torch.cuda.device_count(),
        "Device": f"{device}: {hardware}",
    }
    for name, value in facts.items():
        print(f"{name:12}{value}")


def _routes(device: torch.device, recipe: Recipe) -> list[str]:
    gemms = (getattr(recipe, name) for name in GEMM_NAMES)
    return [_C.route(str(device), x.a.text, x.b.text) if x else "not FP8" for x in gemms]


def _count_failures(title: str, checks: Iterable[self_check.Check]) -> int:
    print(f"\n{title}")
    failures = 0
    for check in checks:
        passed, finding = check.run()
        print(f"{check.name:34}{'ok' if passed else 'FAILED':8}{finding}", flush=True)
        failures += not passed
    return failures


def main(argv: Sequence[str] | None = None) -> int:
    gpus = [] if BUILD.cpu_only_reason else range(torch.cuda.device_count())
    devices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in gpus)]
    parser = argparse.ArgumentParser(prog="python -m torchfp8", description=__doc__)
    parser.add_argument("--device", choices=devices, default="cuda" if gpus else "cpu")
    parser.add_argument(
        "--cmake-dir", action="store_true", help="only print the folder for CMake's torchfp8_DIR"
    )
    arguments = parser.parse_args(argv)
    if arguments.cmake_dir:
        print(BUILD.folder / "cmake")
        return 0

    device = torch.device(arguments.device)
    _describe(device)
    rows = ((name, *_routes(device, recipe)) for name, recipe in PRESETS.items())
    print("\n" + format_table(("Recipe", *GEMM_NAMES), rows))
    failures = _count_failures("Against nn.Linear", self_check.against_torch(device))
    title = "Against the CPU"
    if device.type == "cpu":
        title += " (itself, so this shows only that each operator runs and repeats)"
    failures += _count_failures(title, self_check.against_cpu(device))
    print(f"\nFailed checks: {failures}" if failures else "\nAll checks passed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
