"""setuptools' build backend, except that it builds for the torch that the user already has.

The extension only loads beside the torch it was compiled against. Listing torch among the static
build requirements would have an isolated build download the newest one and compile for that.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403  The hooks that need no change.

ANY_TORCH = "torch>=2.11"
# What pip sets to hide an interpreter's own packages from the build.
ISOLATION_VARIABLES = ("PYTHONPATH", "PYTHONNOUSERSITE")
PRINT_TORCH_ROOT = """
import importlib.util, os
spec = importlib.util.find_spec("torch")
print(os.path.dirname(spec.origin) if spec and spec.origin else "")
"""


def _torch_of(python: str, environment: dict[str, str]) -> Path | None:
    command = [python, "-c", PRINT_TORCH_ROOT]
    output = subprocess.check_output(command, env=environment, text=True)
    # A site customisation may have printed first.
    root = output.splitlines()[-1]
    return Path(root) if root else None


def _target_interpreters() -> Iterator[str]:
    yield sys.executable  # By default, pip builds with the target's own.
    # Other front ends build in a new virtual environment. Those written in Python are our parent.
    parent = Path("/proc", str(os.getppid()))
    program = Path(os.fsdecode((parent / "cmdline").read_bytes().partition(b"\0")[0]))
    if program.name.startswith("python") and len(program.parts) > 1:
        yield str(parent / "cwd" / program)
    variables, defaults = dict(os.environ), []
    if program.name == "uv":
        # It points our VIRTUAL_ENV at the build's environment, so read the one that it was given.
        entries = os.fsdecode((parent / "environ").read_bytes()).split("\0")
        variables = dict(entry.partition("=")[::2] for entry in entries)
        folder = (parent / "cwd").resolve()
        defaults = [str(place / ".venv") for place in (folder, *folder.parents)]
    for prefix in (variables.get("VIRTUAL_ENV"), variables.get("CONDA_PREFIX"), *defaults):
        if prefix and Path(prefix, "bin/python").exists():
            yield str(Path(prefix, "bin/python"))
            return


@cache
def find_torch() -> Path | None:
    """The folder of the torch package to build for, or None where the user has none."""
    unisolated = {k: v for k, v in os.environ.items() if k not in ISOLATION_VARIABLES}
    if chosen := os.environ.get("TORCHFP8_PYTHON"):
        if root := _torch_of(chosen, unisolated):
            return root
        sys.exit(f"TORCHFP8_PYTHON is {chosen}, which has no torch. Install one, or unset it.")
    if root := _torch_of(sys.executable, dict(os.environ)):
        return root
    return next(filter(None, (_torch_of(p, unisolated) for p in _target_interpreters())), None)


def torch_requirement() -> str:
    """What a wheel requires: the very release that it is compiled against."""
    root = find_torch()
    if root is None:
        return ANY_TORCH
    for distribution in Distribution.discover(name="torch", path=[str(root.parent)]):
        # Indexes disagree on labels such as "+cu130", so the import checks those instead.
        return f"torch=={distribution.version.partition('+')[0]}"
    return "torch"  # Built from source in place: any bound might have pip replace it.


def _missing_torch() -> list[str]:
    return [] if find_torch() else [ANY_TORCH]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _missing_torch()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _missing_torch()
