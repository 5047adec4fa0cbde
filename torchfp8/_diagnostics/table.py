"""Lays out text tables."""

from collections.abc import Iterable, Sequence

MOST_NAMES = 10


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def display_name(name: str) -> str:
    """A layer's name on one line. The model itself has an empty one."""
    return (name if name.isprintable() else repr(name)) or "(root)"


def some_names(names: Sequence[str]) -> str:
    shown = ", ".join(map(display_name, names[:MOST_NAMES]))
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES} more"
