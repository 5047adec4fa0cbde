"""Hands the build to CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        build = Path(self.build_temp).resolve()
        prefix = ROOT if self.inplace else Path(self.build_lib).resolve()
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        for arguments in (
            ["-S", ROOT, "-B", build, "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"],
            ["--build", build, "--parallel", jobs],
            ["--install", build, "--prefix", prefix],
        ):
            subprocess.run(["cmake", *map(str, arguments)], check=True)


setup(ext_modules=[Extension("torchfp8._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
