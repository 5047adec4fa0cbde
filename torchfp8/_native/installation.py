"""Finds the compiled libraries and checks, without loading them, that they fit this torch."""

import json
import os
import shlex
import sys
import warnings
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

RECORD = "_build.json"  # cmake/Package.cmake writes it.


@dataclass(frozen=True)
class Build:
    folder: Path
    torch: str
    cpu_only_reason: str  # Empty in a CUDA build.
    nvcc_missing: bool


def find_build(package: Path, torch_version: str) -> Build:
    """The build in `package`, or else an installed one that `package`, a checkout, shadows."""
    folders = (package, *(Path(entry, package.name).absolute() for entry in sys.path))
    folder = next(filter(_is_built, folders), None)
    if folder is None:
        raise ImportError(
            f"torchfp8 in {package} is not compiled for this Python. Build it with:\n"
            f"  {rebuild_command(package)}"
        )
    build = Build(folder, **json.loads((folder / RECORD).read_bytes()))
    if build.torch != torch_version:
        raise ImportError(
            f"torchfp8 was built for torch {build.torch}, and torch is now {torch_version}. "
            f"Rebuild it with:\n  {rebuild_command(folder)}"
        )
    # pip hides the build's own notice, and this user probably expects the GPU to work.
    if build.nvcc_missing:
        warnings.warn(
            f"torchfp8 is a CPU-only build, because {build.cpu_only_reason}. For GPUs, set "
            "CUDA_HOME to a CUDA toolkit; to silence this, set TORCHFP8_CPU_ONLY=1. Then rebuild "
            f"with:\n  {rebuild_command(folder)}",
            stacklevel=2,
        )
    return build


def rebuild_command(package: Path) -> str:
    # pip's cache would hand back the wheel that was built for the old torch.
    command = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    return shlex.join([*command, "--no-cache-dir", *_source_arguments(package.parent)])


def _is_built(folder: Path) -> bool:
    # Unlike Path.exists, this is False for a folder of sys.path that may not be read.
    return all(os.path.exists(folder / name) for name in (RECORD, f"_C{EXTENSION_SUFFIXES[0]}"))


def _source_arguments(root: Path) -> list[str]:
    """Names to pip the source of the package in `root`, a checkout or a site-packages."""
    if (root / "CMakeLists.txt").exists():
        return ["--editable", str(root)]
    for distribution in Distribution.discover(name="torchfp8", path=[str(root)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not origin:
            return ["--no-binary", "torchfp8", f"torchfp8=={distribution.version}"]
        url = origin["url"]
        if repository := origin.get("vcs_info"):
            return [f"{repository['vcs']}+{url}@{repository['commit_id']}"]
        if not url.endswith(".whl"):
            return [unquote(urlsplit(url).path) if url.startswith("file:") else url]
    return ["PATH_TO_TORCHFP8_SOURCE"]
