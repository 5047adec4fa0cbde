"""Builds and checks everything on a GPU, offline, in nine minutes on 16 cores.

It goes on past a failed stage and ends in a table. It uses this Python's torch, and what
`make gpu-bundle` gathered. `--device cpu` is a rehearsal.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / ".whl"
BUILD = ROOT / "build/gpu-check"
SANITIZERS = ("memcheck", "racecheck", "synccheck")

# What pytest runs in each of its stages. What only a GPU can show comes first.
GPU_ONLY = [f"tests/core/test_{name}.py" for name in ("cuda_graphs", "scaled_mm", "linear")]
SUITES = {
    "gpu-only": GPU_ONLY,
    "core": ["tests/core", "tests/fusion", *(f"--ignore={path}" for path in GPU_ONLY)],
    "models": ["tests", *(f"--ignore=tests/{name}" for name in ("core", "fusion", "distributed"))],
    "distributed": ["tests/distributed"],
    "docs": ["tests/test_docs.py"],
}
STAGES = ("self-check", "catch2", *SANITIZERS, *SUITES, "benchmark")

# The phases that run divide the time in these proportions. What one leaves over goes to the next.
BUILD_SHARE, TESTS_SHARE, BENCHMARK_SHARE = 30, 38, 30
USABLE_TIME = 0.98
GRACE_SECONDS = 8  # For an interrupted pytest to report what has failed so far.
TIMED_OUT = (124, 137, -9)  # The statuses of coreutils' timeout.
TAIL_LINES = 30


@dataclass
class Stage:
    name: str
    commands: list[list[object]]
    needs: "Stage | None" = None
    environment: dict[str, str] = field(default_factory=dict)
    result: str = "not run"
    seconds: float = 0
    output: str = ""

    def last_line(self) -> str:
        return self.output.rstrip().rpartition("\n")[2].strip("= ")

    def count(self, outcome: str) -> int:
        """Of the tests that pytest or Catch2 sums up as "passed" or "skipped"."""
        totals = re.findall(r"^(?:test cases:.*|.* in [\d.]+s.*)$", self.output, re.MULTILINE)
        found = re.search(rf"(\d+) {outcome}", totals[-1]) if totals else None
        return int(found[1]) if found else 0


@dataclass
class Phase:
    chains: list[list[Stage]]
    share: float


class Runner:
    def __init__(self, environment: dict[str, str], log: Path) -> None:
        self.environment = environment
        self.log = log
        self.lock = threading.Lock()
        self.processes: list[subprocess.Popen[bytes]] = []
        log.write_text("")

    def run(self, stage: Stage, deadline: float) -> None:
        if stage.needs and stage.needs.result != "ok":
            stage.output = f"it needs the stage '{stage.needs.name}'"
            return
        began = time.monotonic()
        status = 0
        for command in stage.commands:
            status = status or self.execute(stage, [str(word) for word in command], deadline)
        stage.seconds = time.monotonic() - began
        stage.result = "ok" if status == 0 else "TIMED OUT" if status in TIMED_OUT else "FAILED"
        if status == 0 and stage.count("skipped") > stage.count("passed"):
            stage.result = "SKIPPED"
        with self.lock, self.log.open("a", encoding="utf-8") as log:
            heading = f"--- {stage.name}: {stage.result} after {stage.seconds:.0f} s"
            print(heading, stage.output, sep="\n", file=log)
            lines = stage.output.splitlines()
            shown = lines if status else [line for line in lines if "SKIPPED" in line]
            print(heading, *shown[-TAIL_LINES:], sep="\n", flush=True)

    def execute(self, stage: Stage, command: list[str], deadline: float) -> int:
        stage.output += f"$ {shlex.join(command)}\n"
        seconds = deadline - time.monotonic() - GRACE_SECONDS
        if seconds < 1:
            stage.output += "no time was left; raise --minutes\n"
            return TIMED_OUT[0]
        limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{seconds:.0f}"]
        # A file, since a stray child could hold a pipe open past the limit.
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
            process = subprocess.Popen(
                [*limit, *command],
                cwd=ROOT,
                env=self.environment | stage.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            self.processes.append(process)
            status = process.wait()
            output.seek(0)
            stage.output += output.read()
        return status

    def run_together(self, chains: list[list[Stage]], deadline: float) -> None:
        stopped = threading.Event()

        def run_chain(chain: list[Stage]) -> None:
            for stage in chain:
                if not stopped.is_set():
                    self.run(stage, deadline)

        with ThreadPoolExecutor(len(chains)) as pool:
            try:
                list(pool.map(run_chain, chains))
            finally:  # Ctrl-C does not reach timeout's process group.
                stopped.set()
                for process in self.processes:
                    process.terminate()


def prepare_environment(architecture: str) -> dict[str, str]:
    """Unpacks the bundled wheels in the build folder, so that nothing is installed."""
    folders = [ROOT]
    for wheel in sorted(BUNDLE.glob("*.whl")):
        folders.append(BUILD / "wheels" / wheel.stem)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folders[-1])
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join([*map(str, folders), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "TORCH_CUDA_ARCH_LIST": architecture,
    }


def cmake_commands(jobs: int, settings: list[str], *targets: str) -> list[list[object]]:
    configure = ["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja"]
    return [
        [*configure, f"-DPython_EXECUTABLE={sys.executable}", *settings],
        ["cmake", "--build", BUILD, "--parallel", jobs, "--target", *targets],
    ]


def native_stages(arguments: argparse.Namespace) -> tuple[Stage, list[Stage]]:
    """The build of the Catch2 binary, and the stages that run it."""
    settings = ["-DTORCHFP8_BUILD_TESTS=ON", "-DTORCHFP8_TEST_HARNESS=OFF"]
    settings.append(f"-DCMAKE_PREFIX_PATH={BUNDLE / 'catch2'}")
    build = Stage("build Catch2 tests", cmake_commands(arguments.jobs, settings, "gpu_tests"))
    binary = BUILD / "tests/cpp/gpu_tests"
    if arguments.device == "cpu":
        commands = {"catch2": [binary, "[descriptors]"]}
        commands |= {tool: [binary, "[short]", "--list-tests"] for tool in SANITIZERS}
    else:
        sanitize = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=10"]
        commands = {"catch2": [binary, "--abortx", 50]}
        commands |= {tool: [*sanitize, f"--tool={tool}", binary, "[short]"] for tool in SANITIZERS}
    return build, [Stage(name, [command], build) for name, command in commands.items()]


def pytest_chains(arguments: argparse.Namespace, build: Stage) -> list[list[Stage]]:
    """The chains run side by side, and a chain's stages in turn."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "xdist"]
    pytest += ["-p", "timeout", f"--device={arguments.device}", "--dist=worksteal"]
    isolated = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }

    def stage(name: str, workers: int, tests: list[str]) -> Stage:
        return Stage(name, [[*pytest, f"--numprocesses={workers}", *tests]], build, isolated)

    def suite(name: str, workers: int) -> Stage:
        return stage(name, workers, ["--device-tests-only", *SUITES[name]])

    jobs = arguments.jobs
    if arguments.tests:
        return [[stage("pytest", jobs * 3 // 4, arguments.tests)]]
    return [
        [suite(name, jobs // 2) for name in ("gpu-only", "core", "models")],
        [suite("distributed", jobs // 6)],  # Each worker has ranks of its own.
        [stage("docs", 0, SUITES["docs"])],  # Lightning's snippets find the GPU themselves.
    ]


def program_stages(arguments: argparse.Namespace, build: Stage) -> tuple[Stage, Stage]:
    module, device = [sys.executable, "-m"], f"--device={arguments.device}"
    size = "full" if arguments.device == "cuda" else "smoke"
    benchmark = [*module, "benchmarks", "--quick", device, "--size", size, "--out", arguments.out]
    return (
        Stage("self-check", [[*module, "torchfp8", device]], build),
        Stage("benchmark", [benchmark], build),
    )


def plan(arguments: argparse.Namespace) -> list[Phase]:
    """The chosen stages, after the builds that they need."""
    # The tests are left out at first, so that a missing Catch2 costs only its own stages.
    commands = cmake_commands(arguments.jobs, ["-DTORCHFP8_BUILD_TESTS=OFF"], "torchfp8", "_C")
    build = Stage("build", [*commands, ["cmake", "--install", BUILD, "--prefix", ROOT]])
    build_native, native = native_stages(arguments)
    self_check, benchmark = program_stages(arguments, build)
    tests = [[self_check], *([stage] for stage in native), *pytest_chains(arguments, build)]

    chosen = {"pytest", build.name, *arguments.stages}
    if any(stage.name in chosen for stage in native):
        chosen.add(build_native.name)
    phases = []
    for chains, share in (
        ([[build, build_native]], BUILD_SHARE),
        (tests, TESTS_SHARE),
        ([[benchmark]], BENCHMARK_SHARE),  # Alone on the GPU.
    ):
        kept = [[stage for stage in chain if stage.name in chosen] for chain in chains]
        if any(kept):
            phases.append(Phase([chain for chain in kept if chain], share))
    return phases


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tests", nargs="*", help="what pytest runs, in place of its usual stages")
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--minutes", type=float, default=9, help="for all stages together; default: %(default)s")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--out", type=lambda text: Path(text).absolute(), default=ROOT / "out/gpu-check")
    arguments = parser.parse_args(argv)
    arguments.architecture = "9.0"
    if arguments.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. To rehearse, use --device cpu.")
        arguments.architecture = "{}.{}".format(*torch.cuda.get_device_capability())
    return arguments


def main() -> int:
    began = time.monotonic()
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(prepare_environment(arguments.architecture), arguments.out / "log.txt")

    phases = plan(arguments)
    seconds = USABLE_TIME * 60 * arguments.minutes / sum(phase.share for phase in phases)
    deadline = began
    for phase in phases:
        deadline += phase.share * seconds
        runner.run_together(phase.chains, deadline)

    stages = [stage for phase in phases for chain in phase.chains for stage in chain]
    if stages[-1].name == "benchmark" and stages[-1].result != "not run":
        print(f"\n{stages[-1].output}")
    print(f"{'Stage':20}{'Result':10}{'Seconds':>8}{'Skipped':>8}  Last line")
    for stage in stages:
        figures = f"{stage.seconds:8.0f}{stage.count('skipped'):8}"
        print(f"{stage.name:20}{stage.result:10}{figures}  {stage.last_line()[:70]}")
    print(f"{time.monotonic() - began:.0f} s on {arguments.device}. The whole log: {runner.log}")
    return int(any(stage.result != "ok" for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
