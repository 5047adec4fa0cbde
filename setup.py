"""Hands the build to CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
sys.path.insert(0, str(ROOT / "build_support"))

from torchfp8_backend import ANY_TORCH, find_torch, torch_requirement  # noqa: E402


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch_root = find_torch()
        if torch_root is None:
            sys.exit("torch is not installed. Install it first, or drop --no-build-isolation.")
        build = Path(self.build_temp).resolve()
        prefix = ROOT if self.inplace else Path(self.build_lib).resolve()
        jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
        settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTORCH_ROOT={torch_root}"]
        # pip puts cmake and ninja beside the interpreter, whose environment may not be active.
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        for arguments in (
            # An earlier build's cache names tools of an isolated environment that is now gone.
            ["--fresh", "-S", ROOT, "-B", build, "-G", "Ninja", *settings],
            ["--build", build, "--parallel", jobs],
            ["--install", build, "--prefix", prefix],
        ):
            command = ["cmake", *map(str, arguments)]
            if subprocess.run(command, env={**os.environ, "PATH": path}).returncode:
                sys.exit("CMake could not build torchfp8. Its message is above.")


setup(
    ext_modules=[Extension("torchfp8._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[ANY_TORCH if "sdist" in sys.argv else torch_requirement()],
)
