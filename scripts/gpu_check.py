"""Builds and checks everything on a GPU, offline, in nine minutes on 16 cores.

It goes on past a failed stage and ends in a table. It uses this Python's torch, and what
`make gpu-bundle` gathered. `--device cpu` is a rehearsal.
"""

import argparse
import os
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

# Each phase ends at its share of the whole time, so what one leaves over goes to the next.
BUILD_ENDS, TESTS_END, BENCHMARK_ENDS = 0.3, 0.68, 0.98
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
        with self.lock, self.log.open("a", encoding="utf-8") as log:
            heading = f"--- {stage.name}: {stage.result} after {stage.seconds:.0f} s"
            print(heading, stage.output, sep="\n", file=log)
            tail = stage.output.splitlines()[-TAIL_LINES:] if status else []
            print(heading, *tail, sep="\n", flush=True)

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
        return build, [
            Stage("Catch2, without kernels", [[binary, "[descriptors]"]], build),
            Stage("sanitizers' tests, listed", [[binary, "[short]", "--list-tests"]], build),
        ]
    sanitize = ["compute-sanitizer", "--error-exitcode=1", "--print-limit=10"]
    return build, [
        Stage("Catch2", [[binary, "--abortx", 50]], build),
        *(
            Stage(tool, [[*sanitize, f"--tool={tool}", binary, "[short]"]], build)
            for tool in SANITIZERS
        ),
    ]


def python_stages(arguments: argparse.Namespace, build: Stage) -> tuple[Stage, Stage, Stage]:
    module, device = [sys.executable, "-m"], f"--device={arguments.device}"
    pytest = [*module, "pytest", "-q", "--tb=short", "-p", "xdist", "-p", "timeout", device]
    pytest += [f"--numprocesses={arguments.jobs * 3 // 4}", "--dist=worksteal"]
    isolated = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    size = "full" if arguments.device == "cuda" else "smoke"
    benchmark = [*module, "benchmarks", "--quick", device, "--size", size, "--out", arguments.out]
    return (
        Stage("pytest", [[*pytest, *arguments.tests]], build, isolated),
        Stage("python -m torchfp8", [[*module, "torchfp8", device]], build),
        Stage("benchmark", [benchmark], build),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tests", nargs="*", default=["tests"], help="what pytest runs; default: all")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--minutes", type=float, default=9, help="for all stages together; default: %(default)s")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--out", type=lambda text: Path(text).absolute(), default=ROOT / "out/gpu-check")
    arguments = parser.parse_args()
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

    # The tests are left out at first, so that a missing Catch2 costs only its own stages.
    commands = cmake_commands(arguments.jobs, ["-DTORCHFP8_BUILD_TESTS=OFF"], "torchfp8", "_C")
    build = Stage("build", [*commands, ["cmake", "--install", BUILD, "--prefix", ROOT]])
    build_native, native = native_stages(arguments)
    pytest, self_check, benchmark = python_stages(arguments, build)
    phases = [
        ([[build, build_native]], BUILD_ENDS),
        ([[stage] for stage in (*native, pytest, self_check)], TESTS_END),
        ([[benchmark]], BENCHMARK_ENDS),  # Alone on the GPU.
    ]
    for chains, share in phases:
        runner.run_together(chains, began + share * 60 * arguments.minutes)

    if benchmark.result != "not run":
        print(f"\n{benchmark.output}")
    stages = [stage for chains, _ in phases for chain in chains for stage in chain]
    print(f"{'Stage':27}{'Result':10}{'Seconds':>8}  Last line")
    for stage in stages:
        print(f"{stage.name:27}{stage.result:10}{stage.seconds:8.0f}  {stage.last_line()[:70]}")
    print(f"{time.monotonic() - began:.0f} s on {arguments.device}. The whole log: {runner.log}")
    return int(any(stage.result != "ok" for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
