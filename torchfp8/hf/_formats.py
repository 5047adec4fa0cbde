"""The three FP8 checkpoint formats: their scales, and their `quantization_config`.

In each, `<layer>.weight` is e4m3 [N, K] without padding, and its scales multiply it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfp8._scaling import Scaling, is_mx
from torchfp8._tensor.float8_tensor import Kind, is_stored, of_codes
from torchfp8._tensor.form import Form, packed_scale, padded, scale_shape
from torchfp8._tensor.stored import store, stored_again

_MANTISSA = 0x007FFFFF
_MAGNITUDE = 0x7F  # Of an e4m3 code.


class Scheme(NamedTuple):
    #: The preset that multiplies weights with this scaling.
    recipe: str
    scaling: Scaling
    #: Follows a weight's key in that of its scales.
    suffix: str
    #: Of N and K. Loaders infer a tile from the scales' shape, so they misread a partial one.
    multiples: tuple[int, int]

    def fits(self, shape: tuple[int, ...]) -> bool:
        return not any(side % each for side, each in zip(shape, self.multiples, strict=True))

    def has_tiles_of(self, scaling: Scaling) -> bool:
        own = self.scaling
        return (scaling.dtype, scaling.tile, is_mx(scaling)) == (own.dtype, own.tile, is_mx(own))


SCHEMES = {
    "block": Scheme(
        "blockwise", Scaling(tile=(128, 128), rounding="pow2"), "_scale_inv", (128, 128)
    ),
    "row": Scheme("rowwise", Scaling(tile=(1, 0), rounding="pow2"), "_scale", (1, 1)),
    "mx": Scheme("mxfp8", Scaling(tile=(1, 32), rounding="e8m0"), "_scale_inv", (1, 32)),
}


def scheme_called(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"scheme is {name!r}. Use one of {list(SCHEMES)}.")
    return SCHEMES[name]


def quantization_config(name: str, left_out: list[str]) -> dict[str, Any]:
    if name != "row":
        return {
            "quant_method": "fp8" if name == "block" else "mxfp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(SCHEMES[name].scaling.tile),
            "modules_to_not_convert": left_out,
        }
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**floats, "strategy": "channel", "dynamic": False},
        "input_activations": {**floats, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": left_out,
    }


def scheme_of(config: object, where: str) -> Scheme:
    """The scheme that a `quantization_config` describes. `where` names its file."""

    def refusal(key: str, value: object) -> ValueError:
        return ValueError(
            f"{where} has {key} = {value!r} in its quantization_config. torchfp8 reads e4m3 "
            "weights with a scale for each 128x128 block, each row, or each 32 elements (MXFP8). "
            "Load this checkpoint with transformers."
        )

    def setting(settings: object, key: str, *known: object) -> Any:
        value = settings.get(key) if isinstance(settings, Mapping) else None
        if value not in known:
            raise refusal(key, value)
        return value

    method = setting(config, "quant_method", "fp8", "mxfp8", "compressed-tensors")
    assert isinstance(config, Mapping)
    if method != "compressed-tensors":
        setting(config, "fmt", None, "e4m3")
        tiles = ([128, 128], [1, 32]) if method == "fp8" else ([1, 32], None)
        is_block = setting(config, "weight_block_size", *tiles) == [128, 128]
        return SCHEMES["block" if is_block else "mx"]

    setting(config, "format", "float-quantized", "naive-quantized")
    setting(config, "transform_config", None, {})  # Such weights are rotated.
    setting(config.get("sparsity_config"), "format", None, "dense")
    groups, strategies = config.get("config_groups"), set()
    for group in groups.values() if isinstance(groups, Mapping) else ():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        setting(weights, "type", "float")
        setting(weights, "num_bits", 8)
        setting(weights, "symmetric", None, True)
        strategies.add(setting(weights, "strategy", "channel", "block"))
        setting(weights, "block_structure", None, [128, 128])
    if len(strategies) != 1:
        raise refusal("config_groups", groups)
    return SCHEMES["row" if "channel" in strategies else "block"]._replace(suffix="_scale")


def encoded(weight: Tensor, scheme: Scheme, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """A matrix's codes and scales. One that is stored keeps its codes, if the format can."""
    shape = tuple(weight.shape)
    if is_stored(weight) and _keeps_codes(weight.form, shape, scheme):
        stored = stored_again(weight)
    else:
        stored = store(weight, Form(scaling, shape))
    grid = stored.scale.expand(scale_shape(shape, scheme.scaling))
    return stored.qdata, grid.view(torch.uint8) if is_mx(scheme.scaling) else grid


def _keeps_codes(form: Form, shape: tuple[int, ...], scheme: Scheme) -> bool:
    # A whole tensor's scale is repeated for each tile.
    is_whole = form.scaling.tile == (0, 0) and form.scaling.dtype == scheme.scaling.dtype
    fits = scheme.has_tiles_of(form.scaling) or (is_whole and not is_mx(scheme.scaling))
    return fits and form.shape == shape and not form.transposed


def decoded(key: str, codes: Tensor, scale: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """A stored weight, or the values of a stack of matrices. Errors name `key`."""
    scaling, scale_key = scheme.scaling, key + scheme.suffix
    if codes.dtype != scaling.dtype or codes.dim() < 2:
        raise ValueError(
            f"{key} is {codes.dtype} {tuple(codes.shape)}. With {scale_key} beside it, it must be "
            f"a matrix of {scaling.dtype}."
        )
    shape = (*codes.shape[:-2], *scale_shape(codes.shape[-2:], scaling))
    if scaling.tile == (1, 0) and scale.shape == shape[:-1]:
        scale = scale.unsqueeze(-1)
    is_exponent = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if scale.shape != shape or not (
        is_exponent or (scale.is_floating_point() and not is_mx(scaling))
    ):
        raise ValueError(
            f"{scale_key} is {scale.dtype} {tuple(scale.shape)}. For a weight of "
            f"{tuple(codes.shape)} with the tile {scaling.tile}, it must hold {shape} "
            f"{'exponent bytes' if is_mx(scaling) else 'floats'}."
        )
    if codes.dim() > 2:
        pairs = zip(codes, scale, strict=True)
        return torch.stack([decoded(key, *pair, scheme, dtype) for pair in pairs])

    grid = (scale.view(torch.float8_e8m0fnu) if is_exponent else scale).float()
    if not (grid.isfinite() & (grid > 0)).all():
        raise ValueError(f"{scale_key} is not finite and positive. Export the checkpoint again.")
    # Each sign's NaN is the largest byte. Masks would leave holes in the heap between the weights.
    if codes.numel() and (
        codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255
    ):
        raise ValueError(f"{key} holds NaN. Export the checkpoint again.")
    if is_mx(scaling):
        grid = _least_for_zeros(codes, scale.view(torch.uint8)).view(torch.float8_e8m0fnu)
    elif (grid.view(torch.int32) & _MANTISSA).any():
        scaling = replace(scaling, rounding="none")
    parts = padded(codes).clone(), packed_scale(grid, scaling)  # A copy is aligned for the GEMM.
    return of_codes(*parts, Form(scaling, tuple(codes.shape)), dtype, Kind.STORED)


def _least_for_zeros(codes: Tensor, exponents: Tensor) -> Tensor:
    """Backward takes the largest of 32 rows' scales, and some writers give zeros a scale of 1."""
    magnitudes = codes.view(torch.uint8) & _MAGNITUDE
    tiles = torch.nn.functional.pad(magnitudes, (0, -codes.shape[1] % 32)).unflatten(1, (-1, 32))
    return exponents * (tiles.amax(-1) > 0)
