"""Runs any command in the checkout, with the library and packages of `make gpu-bundle`."""

import argparse
import sys

from gpu_setup import Machine
from gpu_stages import Stage, argument_parser, parse


def main(argv: list[str] | None = None) -> int:
    parser = argument_parser(__doc__, "out/gpu-run")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="after all options of this one")
    arguments = parse(parser, argv)
    if not arguments.command:
        parser.error("name a command, such as: python examples/train_lm.py")
    machine, stage = Machine.start(arguments), Stage("command", [arguments.command], live=True)
    return int(not (machine.provide_library() and machine.runner.run(stage)))


if __name__ == "__main__":
    sys.exit(main())
