"""Runs the device tests on a GPU, the riskiest first: offline, within ten minutes.

It uses this Python's torch, and what `make gpu-bundle` gathered.
"""

import argparse
import sys

from gpu_setup import TESTS_BINARY, Machine, tests_environment
from gpu_stages import Stage, argument_parser, parse


def files(folder: str, *names: str) -> list[str]:
    return [f"tests/{folder}/test_{name}.py" for name in names]


def without(*paths: str) -> list[str]:
    return [f"--ignore={path}" for path in paths]


GEMMS = [*files("ops", "scaled_mm"), *files("nn", "linear", "cuda_graphs")]
EXPERTS_AND_LOSS = files("nn", "grouped_linear", "loss", "experts", "expert_gate")
FUSION = [
    *files("ops", "activation_operators", "producer_operators"),
    *files("nn", "decoder", "mlp", "shared_casts"),
    *files("conversion", "families", "fuse"),
]
CORE = ["tests/ops", "tests/nn", "tests/state", "tests/tensor"]
SUITES = {
    "gemms": GEMMS,
    "experts-and-loss": EXPERTS_AND_LOSS,
    "fusion": FUSION,
    "core": [*CORE, *without(*GEMMS, *EXPERTS_AND_LOSS, *FUSION)],
    "models": ["tests", *without(*CORE, *FUSION, "tests/distributed")],
    "distributed": ["tests/distributed"],
    "docs": ["tests/test_docs.py"],
}
# First what no test on a CPU can show: the hardware's arithmetic, what the libraries accept, races.
STAGES = (
    "catch2",
    "gemms",
    "experts-and-loss",
    "memcheck",
    "racecheck",
    "fusion",
    "core",
    "synccheck",
    "distributed",
    "models",
    "docs",
)
CORES_FOR_A_STAGE = 3  # On average: Catch2 and the sanitizers take one.
PYTEST_WORKERS = {"distributed": 2, "docs": 0}  # Each of the former has ranks of its own.
USUAL_WORKERS = 4


def native_stage(name: str, device: str) -> Stage:
    if device == "cpu":  # These launch no kernel.
        command = [
            TESTS_BINARY,
            *(["[descriptors]"] if name == "catch2" else ["[short]", "--list-tests"]),
        ]
    elif name == "catch2":
        command = [TESTS_BINARY, "--abortx", 50]
    else:
        options = [f"--tool={name}", "--error-exitcode=1", "--print-limit=10"]
        command = ["compute-sanitizer", *options, TESTS_BINARY, "[short]"]
    return Stage(name, [command], tests_environment())


def pytest_stage(name: str, tests: list[str], arguments: argparse.Namespace) -> Stage:
    workers = min(PYTEST_WORKERS.get(name, USUAL_WORKERS), arguments.jobs - 1)
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "xdist"]
    command += ["-p", "timeout", f"--device={arguments.device}", "--dist=worksteal"]
    isolated = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    return Stage(name, [[*command, f"--numprocesses={workers}", *tests]], isolated)


def plan(arguments: argparse.Namespace) -> list[Stage]:
    stages = [pytest_stage("pytest", arguments.tests, arguments)] if arguments.tests else []
    chosen = arguments.stages or (() if arguments.tests else STAGES)
    for name in (name for name in STAGES if name in chosen):
        if name not in SUITES:
            stages.append(native_stage(name, arguments.device))
        else:  # The snippets take no device, but Lightning's find the GPU themselves.
            only = [] if name == "docs" else ["--device-tests-only"]
            stages.append(pytest_stage(name, [*only, *SUITES[name]], arguments))
    return stages


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argument_parser(__doc__, "out/gpu-tests")
    parser.add_argument("tests", nargs="*", help="paths for pytest, in place of the stages")
    parser.add_argument("--stages", nargs="+", choices=STAGES, help="default: all")
    return parse(parser, argv)


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    machine, stages = Machine.start(arguments), plan(arguments)
    native = [stage for stage in stages if stage.name in STAGES and stage.name not in SUITES]
    in_python = [stage for stage in stages if stage not in native]
    ready = []
    if in_python and machine.provide_library():
        ready += in_python
    if native and machine.provide_tests():
        ready += native
    at_once = max(1, arguments.jobs // CORES_FOR_A_STAGE)
    machine.runner.run(*(stage for stage in stages if stage in ready), at_once=at_once)
    machine.runner.stages += [stage for stage in stages if stage not in ready]
    machine.runner.print_table()
    return int(any(stage.result != "ok" for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
