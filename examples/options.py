"""What the examples' command lines share."""

import argparse

PRESETS = ("tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8")
UNCONVERTED = "unconverted"
TEXT_HELP = "a UTF-8 file, or a directory of them (default: Python's language reference)"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
