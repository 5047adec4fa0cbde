"""Recipes: how each of a linear layer's three GEMMs is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch

from torchfp8._native import _C
from torchfp8._scaling import Scaling, parse_scaling, runs_along_rows

GEMM_NAMES = ("output", "grad_input", "grad_weight")
LONGEST_HISTORY = 1 << 20
LARGEST_MARGIN = 64

AmaxAlgo = str | Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Gemm:
    """A·Bᵀ in FP8. Tiles run along the GEMM's own K."""

    a: Scaling
    b: Scaling
    fast_accum: bool = False

    def __post_init__(self) -> None:
        for name, scaling in (("a", self.a), ("b", self.b)):
            if not isinstance(scaling, Scaling):
                raise TypeError(
                    f"{name} is {scaling!r}. Pass a Scaling, or use None for the whole GEMM to "
                    "keep it in high precision."
                )
            if not runs_along_rows(scaling):
                raise ValueError(
                    f"{name} has the tile {scaling.tile}. A recipe's tiles run along each GEMM's "
                    f"own K, so use {scaling.tile[::-1]}."
                )


@dataclass(frozen=True)
class History:
    """Takes amaxes from earlier steps. The names are Transformer Engine's.

    Args:
        margin: Leaves a factor of 2**margin of headroom above the history's amax.
        amax_history_len: How many steps are remembered.
        amax_compute_algo: "max", "most_recent", or a function from the history to three amaxes.
            The history is [amax_history_len, 3], for input, weight and grad_output, with the
            newest step first and 0 in empty slots.
        reduce_amax: Whether the ranks that share a layer share its history.
    """

    margin: float = 0
    amax_history_len: int = 1024
    amax_compute_algo: AmaxAlgo = "max"
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        margin, length, algo = self.margin, self.amax_history_len, self.amax_compute_algo
        if not isinstance(margin, (int, float)) or math.isnan(margin):
            raise TypeError(f"margin is {margin!r}. Pass a number.")
        if abs(margin) > LARGEST_MARGIN:
            raise ValueError(f"margin is {margin}. Keep it within ±{LARGEST_MARGIN}.")
        if not isinstance(length, int) or not 1 <= length <= LONGEST_HISTORY:
            raise ValueError(
                f"amax_history_len is {length!r}. Use an integer from 1 to {LONGEST_HISTORY}."
            )
        if not callable(algo) and algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo is {algo!r}. Use 'max', 'most_recent' or a function."
            )


@dataclass(frozen=True)
class Recipe:
    """The three GEMMs of a linear layer. One that is None runs in high precision.

    Args:
        output: A is the input and B the weight.
        grad_input: A is the output's gradient and B the transposed weight.
        grad_weight: A is the output's transposed gradient and B the transposed input.
        history: If given, amaxes come from earlier steps instead of being measured.
    """

    Gemm: ClassVar = Gemm
    History: ClassVar = History

    output: _Gemm | None
    grad_input: _Gemm | None
    grad_weight: _Gemm | None
    history: _History | None = None
    #: The form that `torch.ops.torchfp8.linear` takes.
    text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in GEMM_NAMES:
            gemm = getattr(self, name)
            if gemm is not None and not isinstance(gemm, Gemm):
                raise TypeError(
                    f"{name} is {gemm!r}. Pass Recipe.Gemm(a, b), or None for high precision."
                )
        if self.history is not None:
            if not isinstance(self.history, History):
                raise TypeError(f"history is {self.history!r}. Pass a Recipe.History or None.")
            for name, gemm in fp8_gemms(self):
                if gemm.a.tile != (0, 0) or gemm.b.tile != (0, 0):
                    raise ValueError(
                        f"{name} has the tiles {gemm.a.tile} and {gemm.b.tile}. A history keeps "
                        "one amax for each tensor, so use (0, 0)."
                    )
        texts = (_gemm_text(getattr(self, name)) for name in GEMM_NAMES)
        object.__setattr__(self, "text", ";".join(texts))

    @property
    def name(self) -> str:
        """The name of the preset that this equals; else "delayed" or "custom"."""
        if self.history is not None:
            return "delayed"
        return next((name for name, preset in PRESETS.items() if preset == self), "custom")

    @staticmethod
    def preset(name: str) -> Recipe:
        """The preset called `name`, to inspect or to vary with `dataclasses.replace`."""
        if name not in PRESETS:
            raise ValueError(f"unknown recipe {name!r}. Use a Recipe or one of {list(PRESETS)}.")
        return PRESETS[name]

    @staticmethod
    def delayed(
        *,
        margin: float = 0,
        amax_history_len: int = 1024,
        amax_compute_algo: AmaxAlgo = "max",
        fp8_format: str = "HYBRID",
        reduce_amax: bool = True,
    ) -> Recipe:
        """Delayed scaling. `fp8_format` is "HYBRID" for e5m2 gradients, or "E4M3".

        `Recipe.History` describes the other arguments.
        """
        format_name = str(getattr(fp8_format, "name", fp8_format)).upper()
        if format_name not in ("HYBRID", "E4M3"):
            raise ValueError(f"fp8_format is {fp8_format!r}. Use 'HYBRID' or 'E4M3'.")
        recipe = PRESETS["tensorwise"]
        if format_name == "E4M3":
            backward = Gemm(Scaling(), Scaling())
            recipe = replace(recipe, grad_input=backward, grad_weight=backward)
        return replace(
            recipe, history=History(margin, amax_history_len, amax_compute_algo, reduce_amax)
        )


# Inside Recipe, the plain names are its attributes.
_Gemm = Gemm
_History = History


def fp8_gemms(recipe: Recipe) -> Iterator[tuple[str, Gemm]]:
    for name in GEMM_NAMES:
        if (gemm := getattr(recipe, name)) is not None:
            yield name, gemm


def as_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe is {recipe!r}. Use a Recipe or one of {list(PRESETS)}.")
    return Recipe.preset(recipe)


def _gemm_text(gemm: Gemm | None) -> str:
    if gemm is None:
        return "high"
    return f"{gemm.a.text} {gemm.b.text}" + (" fast" if gemm.fast_accum else "")


def _parse_gemm(text: str) -> Gemm | None:
    if text == "high":
        return None
    a, b, *options = text.split()
    return Gemm(parse_scaling(a), parse_scaling(b), fast_accum="fast" in options)


def _parse_recipe(text: str) -> Recipe:
    output, grad_input, grad_weight = map(_parse_gemm, text.split(";"))
    return Recipe(output, grad_input, grad_weight)


# The table is in C++, so that programs without Python have the same presets.
PRESETS = {name: _parse_recipe(text) for name, text in _C.presets()}
PRESETS["delayed"] = Recipe.delayed()
