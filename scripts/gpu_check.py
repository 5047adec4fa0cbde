"""Checks every operator on a GPU, then measures the headline ratios: offline, within ten minutes.

It uses this Python's torch, and what `make gpu-bundle` gathered.
"""

import argparse
import sys

from gpu_setup import Machine
from gpu_stages import Runner, Stage, argument_parser, parse

SELF_CHECK_SECONDS = 120  # A hang must leave time for the figures.
START_SECONDS = 15  # The benchmark's clock starts after its imports.


def check_and_measure(runner: Runner, arguments: argparse.Namespace) -> bool:
    """A failed check leaves the figures worth having, since a wrong result is not timed."""
    module, device = [sys.executable, "-m"], f"--device={arguments.device}"
    check = Stage("self-check", [[*module, "torchfp8", device]], live=True)
    checked = runner.run(check, seconds=SELF_CHECK_SECONDS)

    minutes = max(runner.seconds_left() - START_SECONDS, 1) / 60
    size = "full" if arguments.device == "cuda" else "smoke"
    options = [f"--headline={minutes:.2f}", f"--size={size}", f"--jobs={arguments.jobs}"]
    command = [*module, "benchmarks", device, *options, f"--out={arguments.out}"]
    return runner.run(Stage("benchmark", [command], live=True)) and checked


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argument_parser(__doc__, "out/gpu-check"), argv)
    for name in ("results.md", "results.json"):  # An earlier run's must not pass for this one's.
        (arguments.out / name).unlink(missing_ok=True)
    machine = Machine.start(arguments)
    passed = machine.provide_library() and check_and_measure(machine.runner, arguments)
    machine.runner.print_table()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
