"""python -m torchfp8.hf export SOURCE DESTINATION: writes a saved model as an FP8 checkpoint."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from torchfp8.hf._layouts import SCHEMES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchfp8.hf")
    summary = "write a saved model as an FP8 checkpoint, one shard at a time, on the CPU"
    command = parser.add_subparsers(metavar="export", required=True).add_parser(
        "export", help=summary, description=summary
    )
    command.add_argument("source", help="a directory from save_pretrained, or a model of the Hub")
    command.add_argument("destination", help="a new or empty directory")
    command.add_argument(
        "--scheme",
        choices=list(SCHEMES),
        default="block",
        help="what shares a scale: 128x128 weights (the default), a row, or 32 weights",
    )
    command.add_argument(
        "--overwrite", action="store_true", help="replace the model in the destination"
    )
    command.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own Python files"
    )
    command.add_argument(
        "--stacked-experts",
        action=argparse.BooleanOptionalAction,
        help="write whole stacks of experts with scales, which transformers drops, or in high "
        "precision; by default gpt-oss's are FP8 without scales",
    )
    given = vars(parser.parse_args(arguments))
    from torchfp8.hf._export_saved import export_saved  # It takes seconds, which --help is spared.

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            export_saved(**given)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. No model was left half written.", file=sys.stderr)
        return 130
    print(f"Wrote {given['destination']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
