"""Lays out text tables."""

import itertools
import re
from collections.abc import Iterable, Sequence

MOST_NAMES = 10


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def grouped(rows: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Joins rows that differ only in their names' indices, as in "layers.{0-2,4}.up".

    It joins along one index at a time, so a joined name never covers a layer that differs.
    """
    joined = [(tuple(name.split(".")), tuple(cells)) for name, *cells in rows]
    for at in reversed(range(max((len(parts) for parts, _ in joined), default=0))):
        groups: dict[object, list[tuple[tuple[str, ...], tuple[str, ...]]]] = {}
        for row, (parts, cells) in enumerate(joined):
            is_index = at < len(parts) and re.fullmatch("0|[1-9][0-9]*", parts[at])
            key = (parts[:at], parts[at + 1 :], cells) if is_index else row
            groups.setdefault(key, []).append((parts, cells))
        joined = []
        for (parts, cells), *others in groups.values():
            if others:
                indices = [int(parts[at]), *(int(other[at]) for other, _ in others)]
                parts = (*parts[:at], _as_ranges(indices), *parts[at + 1 :])
            joined.append((parts, cells))
    return [(".".join(parts), *cells) for parts, cells in joined]


def _as_ranges(indices: list[int]) -> str:
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return "{" + ",".join(spans) + "}"


def display_name(name: str) -> str:
    """A layer's name on one line. The model itself has an empty one."""
    return (name if name.isprintable() else repr(name)) or "(root)"


def some_names(names: Sequence[str]) -> str:
    shown = ", ".join(map(display_name, names[:MOST_NAMES]))
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES} more"
