"""torchao's configuration, and the recipe that it stands for."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import torch

from torchfp8._recipe import GEMM_NAMES, Gemm, Recipe
from torchfp8._scaling import Scaling

# For each GEMM, the fields that configure A and B.
_CAST_FIELDS = {
    "output": ("cast_config_input", "cast_config_weight"),
    "grad_input": ("cast_config_grad_output", "cast_config_weight_for_grad_input"),
    "grad_weight": ("cast_config_grad_output_for_grad_weight", "cast_config_input_for_grad_weight"),
}
_ALL_CAST_FIELDS = [name for pair in _CAST_FIELDS.values() for name in pair]
_TILES = {"tensorwise": (0, 0), "axiswise": (1, 0)}


class ScalingType(enum.Enum):
    DYNAMIC = "dynamic"
    DISABLED = "disabled"


class ScalingGranularity(enum.Enum):
    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"


class Float8LinearRecipeName(enum.Enum):
    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"


@dataclass(frozen=True)
class CastConfig:
    """One operand's cast. Without a `target_dtype`, gradients are e5m2 and the rest e4m3."""

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Float8GemmConfig:
    use_fast_accum: bool = False


@dataclass(frozen=True)
class Float8LinearConfig:
    """A `Recipe` in torchao's terms. A `_for_` field that is None follows the operand's main one.

    `pad_inner_dim`, `emulate` and `force_recompute_fp8_weight_in_bwd` have no effect: torchfp8
    always pads, emulates only where the device needs it, and never keeps the FP8 weight.
    """

    cast_config_input: CastConfig = CastConfig()
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = CastConfig()
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = CastConfig()
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = Float8GemmConfig(use_fast_accum=True)
    gemm_config_grad_input: Float8GemmConfig = Float8GemmConfig()
    gemm_config_grad_weight: Float8GemmConfig = Float8GemmConfig()
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False

    def __post_init__(self) -> None:
        for name in _ALL_CAST_FIELDS:
            main = name.partition("_for_")[0]
            cast = getattr(self, name) or getattr(self, main)
            if not hasattr(cast, "target_dtype"):
                raise TypeError(f"{name} is {cast!r}. Pass a CastConfig.")
            if cast.target_dtype is None:
                dtype = torch.float8_e5m2 if main.endswith("output") else torch.float8_e4m3fn
                cast = replace(cast, target_dtype=dtype)
            object.__setattr__(self, name, cast)
        recipe_of(self)  # A config that has no translation fails where it is written.

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> Float8LinearConfig:
        name = getattr(recipe_name, "value", recipe_name)
        known = [each.value for each in Float8LinearRecipeName]
        if name not in known:
            raise ValueError(f"recipe_name is {recipe_name!r}. Use one of {known}.")
        if name == "tensorwise":
            return Float8LinearConfig()
        by_row = CastConfig(ScalingType.DYNAMIC, ScalingGranularity.AXISWISE, torch.float8_e4m3fn)
        rowwise = Float8LinearConfig(
            cast_config_input=by_row,
            cast_config_weight=by_row,
            cast_config_grad_output=by_row,
            round_scales_to_power_of_2=True,
        )
        if name == "rowwise":
            return rowwise
        disabled = CastConfig(ScalingType.DISABLED, target_dtype=torch.float8_e4m3fn)
        return replace(
            rowwise,
            cast_config_weight_for_grad_input=CastConfig(),
            cast_config_input_for_grad_weight=disabled,
            cast_config_grad_output_for_grad_weight=disabled,
        )


def checked(config: Float8LinearConfig | None) -> Float8LinearConfig:
    """None is the default config. torchao's own config objects pass too."""
    if config is not None and not hasattr(config, "cast_config_input"):
        raise TypeError(
            f"config is {config!r}. Pass a Float8LinearConfig, or use torchfp8.convert_to_float8."
        )
    return Float8LinearConfig() if config is None else config


def recipe_of(config: Float8LinearConfig) -> Recipe:
    output, grad_input, grad_weight = (_gemm_of(config, name) for name in GEMM_NAMES)
    return Recipe(output, grad_input, grad_weight)


def _gemm_of(config: Float8LinearConfig, name: str) -> Gemm | None:
    a, b = (_scaling_of(config, field) for field in _CAST_FIELDS[name])
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise ValueError(
            f"only one of {' and '.join(_CAST_FIELDS[name])} is DISABLED. The {name} GEMM needs "
            "both of them disabled, or neither."
        )
    return Gemm(a, b, getattr(config, f"gemm_config_{name}").use_fast_accum)


def _scaling_of(config: Float8LinearConfig, field: str) -> Scaling | None:
    # Going by the enums' values lets torchao's own config objects through.
    cast = getattr(config, field)
    kind, granularity = (
        getattr(choice, "value", choice) for choice in (cast.scaling_type, cast.scaling_granularity)
    )
    if ScalingType(kind) is ScalingType.DISABLED:
        return None
    tile = _TILES[ScalingGranularity(granularity).value]
    return Scaling(cast.target_dtype, tile, "pow2" if config.round_scales_to_power_of_2 else "none")
