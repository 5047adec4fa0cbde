"""Readies a machine from the bundle in .whl/, and builds whatever of it does not fit.

As a program, it builds the binaries of that bundle: see gpu_bundle.sh.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

from gpu_stages import ROOT, Runner, Stage

BUNDLE = ROOT / ".whl"
BUILD = ROOT / "build/gpu-check"
MANIFEST = "manifest.json"
HOPPER = "9.0"
MODULE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
TESTS_BINARY = BUILD / "tests/cpp/gpu_tests"
LOAD_SECONDS = 120

# What each binary is built from.
LIBRARY, TESTS = "library", "gpu_tests"
SOURCES = {LIBRARY: ("CMakeLists.txt", "cmake", "csrc")}
SOURCES[TESTS] = (*SOURCES[LIBRARY], "tests/cpp")

Commands = list[list[object]]


def digest(root: Path, sources: tuple[str, ...]) -> str:
    paths = (path for name in sources for path in (root / name, *(root / name).rglob("*")))
    total = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        total.update(f"{path.relative_to(root)}\0{path.stat().st_size}\0".encode())
        total.update(path.read_bytes())
    return total.hexdigest()[:16]


def fingerprint(binary: str, architecture: str) -> dict[str, str]:
    """What must be the same where a binary is built and where it runs."""
    import torch

    facts = {"torch": str(torch.__version__), "architecture": architecture}
    return facts | {"source digest": digest(ROOT, SOURCES[binary])}


def why_stale(binary: str, architecture: str) -> str | None:
    try:
        built_for = json.loads((BUNDLE / MANIFEST).read_bytes())[binary]
    except (OSError, ValueError, KeyError):
        return f"{BUNDLE} holds none"
    differences = [
        f"its {name} is {built_for.get(name)}, and here that is {value}"
        for name, value in fingerprint(binary, architecture).items()
        if built_for.get(name) != value
    ]
    return "; ".join(differences) or None


def build_commands(binary: str, folder: Path, catch2: Path, jobs: int) -> Commands:
    # The library alone needs no Catch2.
    settings = [f"-DTORCHFP8_BUILD_TESTS={binary == TESTS}", "-DTORCHFP8_TEST_HARNESS=OFF"]
    settings += [f"-DCMAKE_PREFIX_PATH={catch2}", f"-DPython_EXECUTABLE={sys.executable}"]
    targets = [TESTS] if binary == TESTS else ["torchfp8", "_C"]
    return [
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *settings],
        ["cmake", "--build", folder, "--parallel", jobs, "--target", *targets],
    ]


def module_command() -> list[object]:
    """Only this one file depends on Python's version. torch ships the pybind11 that it needs."""
    import torch

    package = ROOT / "torchfp8"
    includes = (
        ROOT / "csrc",
        Path(torch.__file__).parent / "include",
        sysconfig.get_path("include"),
    )
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    options += [f"-I{folder}" for folder in includes]
    libraries = [f"-L{package}", "-ltorchfp8", "-Wl,-rpath,$ORIGIN"]
    source = ROOT / "csrc/python/module.cpp"
    return [os.environ.get("CXX", "c++"), *options, source, "-o", package / MODULE, *libraries]


def architecture_of(device: str) -> str:
    import torch

    if device == "cpu":
        return HOPPER
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse, use --device cpu.")
    return "{}.{}".format(*torch.cuda.get_device_capability())


def joined(variable: str, *first: object) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))


def bundle_environment(architecture: str) -> dict[str, str]:
    """Unpacks the bundled wheels in the build folder, so that nothing is installed."""
    folders = []
    for wheel in sorted(BUNDLE.glob("*.whl")):
        folders.append(BUILD / "wheels" / wheel.stem)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folders[-1])
    return os.environ | {
        "PATH": joined("PATH", sysconfig.get_path("scripts")),
        "PYTHONPATH": joined("PYTHONPATH", ROOT, *folders),
        "PYTHONUNBUFFERED": "1",
        "TORCH_CUDA_ARCH_LIST": architecture,
    }


def tests_environment() -> dict[str, str]:
    """The carried binary names the folders of the machine that built it. It takes torch's CUDA."""
    import torch

    cuda = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/lib"))
    return {"LD_LIBRARY_PATH": joined("LD_LIBRARY_PATH", BUNDLE / "catch2/lib", *cuda)}


@dataclass
class Machine:
    runner: Runner
    architecture: str
    jobs: int

    @staticmethod
    def start(arguments: argparse.Namespace) -> "Machine":
        architecture = architecture_of(arguments.device)
        log = arguments.out / "log.txt"
        runner = Runner(bundle_environment(architecture), log, arguments.deadline)
        return Machine(runner, architecture, arguments.jobs)

    def provide_library(self) -> bool:
        """Puts it in the checkout, as `make build` does."""
        # A process that has the old files mapped keeps them, and no build takes them for its own.
        remove = ["rm", "-f", ROOT / "torchfp8/libtorchfp8.so", ROOT / "torchfp8" / MODULE]
        take: Commands = [remove, ["cp", "-r", BUNDLE / "torchfp8", ROOT]]
        if not (BUNDLE / "torchfp8" / MODULE).exists():
            take.append(module_command())
        load = [sys.executable, "-c", "import torchfp8"]
        install = ["cmake", "--install", BUILD, "--prefix", ROOT]
        build = [*self._build_commands(LIBRARY), remove, install, load]
        return self._provide(LIBRARY, Stage("bundled library", [*take, load]), build)

    def provide_tests(self) -> bool:
        """Puts Catch2's binary in TESTS_BINARY."""
        take = [["install", "-D", BUNDLE / TESTS, TESTS_BINARY], [TESTS_BINARY, "--list-tags"]]
        build = [["rm", "-f", TESTS_BINARY], *self._build_commands(TESTS)]
        return self._provide(TESTS, Stage("bundled gpu_tests", take, tests_environment()), build)

    def _build_commands(self, binary: str) -> Commands:
        return build_commands(binary, BUILD, BUNDLE / "catch2", self.jobs)

    def _provide(self, binary: str, take: Stage, build: Commands) -> bool:
        if (reason := why_stale(binary, self.architecture)) is None:
            if self.runner.run(take, seconds=LOAD_SECONDS):
                return True
            reason = "it does not load"
        self.runner.say(f"The bundle's {binary} is not used: {reason}. Building it here.\n")
        return self.runner.run(Stage(f"build of {binary}", build))


def build_bundle(bundle: Path, jobs: int) -> None:
    architecture, folder = os.environ.get("TORCH_CUDA_ARCH_LIST", HOPPER), ROOT / "build/gpu-bundle"
    # Taken first, so that an edit during the build makes the bundle stale.
    manifest = {binary: fingerprint(binary, architecture) for binary in SOURCES}
    commands = build_commands(LIBRARY, folder, bundle / "catch2", jobs)
    commands += build_commands(TESTS, folder, bundle / "catch2", jobs)
    commands.append(["cmake", "--install", folder, "--prefix", bundle])
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": architecture}
    for command in commands:
        subprocess.run([str(word) for word in command], check=True, env=environment)
    shutil.copy(folder / TESTS_BINARY.relative_to(BUILD), bundle)
    (bundle / MANIFEST).write_text(json.dumps(manifest, indent=1))


if __name__ == "__main__":
    build_bundle(Path(sys.argv[1]).absolute(), int(sys.argv[2]))
