"""How one tensor is quantized."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache

import torch

FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
ROUNDINGS = ("none", "pow2", "e8m0", "e8m0_floor")
TILES_ALONG_ROWS = ((0, 0), (1, 0), (1, 32), (1, 128), (128, 128))


@dataclass(frozen=True)
class Scaling:
    """An FP8 format, the tile of elements that share one scale, and how scales are rounded.

    Args:
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        tile: Rows and columns; 0 is the whole axis. One of (0, 0), (1, 0), (1, 32), (1, 128) and
            (128, 128), or the transpose of one. The last dimension of a tensor is its columns,
            and all others together are its rows.
        rounding: "none", "pow2", "e8m0" (rounds the scale up) or "e8m0_floor" (the OCP rule).
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    tile: tuple[int, int] = (0, 0)
    rounding: str = "none"
    #: The form that `torch.ops.torchfp8` takes, such as "e4m3/1x0/pow2".
    text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.dtype not in FORMATS:
            raise ValueError(
                f"dtype is {self.dtype!r}. Use torch.float8_e4m3fn or torch.float8_e5m2."
            )
        tile = tuple(self.tile) if isinstance(self.tile, (tuple, list)) else ()
        if tile not in TILES_ALONG_ROWS and tile[::-1] not in TILES_ALONG_ROWS:
            raise ValueError(
                f"tile is {self.tile!r}. Use one of {TILES_ALONG_ROWS}, or the transpose of one."
            )
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"rounding is {self.rounding!r}. Use one of {ROUNDINGS}.")
        rows, columns = int(tile[0]), int(tile[1])
        object.__setattr__(self, "tile", (rows, columns))
        object.__setattr__(self, "text", f"{FORMATS[self.dtype]}/{rows}x{columns}/{self.rounding}")


@cache
def parse_scaling(text: str) -> Scaling:
    name, tile, rounding = text.split("/")[:3]
    rows, columns = tile.split("x")
    dtype = next(dtype for dtype, known in FORMATS.items() if known == name)
    scaling = Scaling(dtype, (int(rows), int(columns)), rounding)
    object.__setattr__(scaling, "text", text)  # It may end in "/stochastic", for the operators.
    return scaling


def transposed(scaling: Scaling) -> Scaling:
    return replace(scaling, tile=(scaling.tile[1], scaling.tile[0]))


def runs_along_rows(scaling: Scaling) -> bool:
    """Whether a GEMM can sum over the last dimension of a tensor with this scaling."""
    return scaling.tile in TILES_ALONG_ROWS


def is_mx(scaling: Scaling) -> bool:
    """Whether scales are stored as exponent bytes."""
    return 32 in scaling.tile and scaling.rounding.startswith("e8m0")
