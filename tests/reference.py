"""docs/numerics.md in plain torch on the CPU. It uses neither torchfp8 nor torch's FP8 casts."""

import math
from functools import cache

import torch
from torch.nn import functional

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {E4M3: 448.0, E5M2: 57344.0}
NAN_CODE = 0x7F


@cache
def code_values(dtype):
    """The value of each code from 0 to the largest finite one."""
    steps, bias, count = (8, 7, 0x7F) if dtype == E4M3 else (4, 15, 0x7C)
    parts = (divmod(code, steps) for code in range(count))
    values = [(bool(e) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in parts]
    return torch.tensor(values, dtype=torch.float64)


def encode(x, dtype):
    """The nearest code, ties to even, saturating."""
    values, size = code_values(dtype), x.double().abs().contiguous()
    midpoints = (values[1:] + values[:-1]) / 2
    down = torch.searchsorted(midpoints, size)
    up = torch.searchsorted(midpoints, size, right=True)
    code = torch.where(down % 2 == 0, down, up) + 0x80 * x.signbit()
    return code.masked_fill(x.isnan(), NAN_CODE).to(torch.uint8)


def decode(codes, dtype):
    table = functional.pad(code_values(dtype), (0, 4), value=math.nan)
    return table[codes.long() % 0x80] * (1 - 2 * (codes.long() // 0x80))


def as_matrix(x):
    return x.detach().cpu().reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1)


def padded(matrix, rows=16, columns=16):
    return functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))


def _sides(shape, tile):
    return [side or max(size, 1) for size, side in zip(shape, tile, strict=True)]


def amax(matrix, tile):
    """One entry for each tile."""
    sizes = matrix.float().abs()
    rows, columns = _sides(sizes.shape, tile)
    sizes = functional.pad(
        sizes, (0, int(not sizes.shape[1] and not tile[1]), 0, int(not len(sizes) and not tile[0]))
    )
    sizes = padded(sizes, rows, columns)
    return sizes.reshape(len(sizes) // rows, rows, sizes.shape[1] // columns, columns).amax((1, 3))


def per_element(grid, shape, tile):
    rows, columns = _sides(shape, tile)
    return grid[torch.arange(shape[0]) // rows][:, torch.arange(shape[1]) // columns]


def e8m0_bytes(amaxes, scaling):
    if scaling.rounding == "e8m0_floor":
        power = amaxes.double().frexp().exponent - 1 - (8 if scaling.dtype == E4M3 else 15)
        power = power.masked_fill(amaxes == 0, -127)
    else:
        ratio = amaxes * torch.tensor(1 / LARGEST[scaling.dtype], dtype=torch.float32)
        fraction, power = ratio.double().frexp()
        power = (power - (fraction == 0.5).int()).masked_fill(ratio == 0, -127)
    return (power + 127).clamp(min=0).masked_fill(~amaxes.isfinite(), 255).to(torch.uint8)


def factors(amaxes, scaling):
    """The scale and the multiplier."""
    if scaling.rounding.startswith("e8m0"):
        exponents = e8m0_bytes(amaxes, scaling).double()
        scale = (2 ** (exponents - 127)).masked_fill(exponents == 255, math.nan)
        return scale.float(), (1 / scale).float()
    bounded = amaxes.clamp(min=1e-12).double()
    multiplier = (torch.full_like(bounded, LARGEST[scaling.dtype]) / bounded).float()
    if scaling.rounding == "pow2":
        rounded = (2 ** (multiplier.frexp().exponent.double() - 1)).float()
        multiplier = torch.where(multiplier > 0, rounded, multiplier)
    return (1 / multiplier.double()).float(), multiplier


def cast(matrix, multipliers, scaling):
    products = matrix.float() * per_element(multipliers, matrix.shape, scaling.tile)
    return encode(products.masked_fill(matrix.isinf(), math.nan), scaling.dtype)


def quantize(matrix, scaling, amaxes=None):
    """The codes, and each tile's scale."""
    scale, multiplier = factors(amax(matrix, scaling.tile) if amaxes is None else amaxes, scaling)
    return cast(matrix, multiplier, scaling), scale


def round_trip(x, scaling):
    """What `x` is worth once quantized, in float64."""
    codes, scale = quantize(as_matrix(x), scaling)
    values = decode(codes, scaling.dtype) * per_element(scale, codes.shape, scaling.tile)
    return values.reshape(x.shape)


def stored_scales(matrix, scaling):
    """The scales of a padded matrix, where cuBLASLt's documentation has them."""
    amaxes = amax(matrix, scaling.tile)
    if scaling.tile == (1, 32) and scaling.rounding.startswith("e8m0"):
        row, tile = torch.arange(len(amaxes))[:, None], torch.arange(amaxes.shape[1])
        groups = math.ceil(matrix.shape[1] / 128)
        offset = 512 * (row // 128 * groups + tile // 4)
        offset = offset + 16 * (row % 32) + 4 * (row % 128 // 32) + tile % 4
        stored = torch.zeros(512 * groups * math.ceil(len(matrix) / 128), dtype=torch.uint8)
        stored[offset] = e8m0_bytes(amaxes, scaling)
        return stored
    scale, _ = factors(amaxes, scaling)
    return padded(scale, 1, 4).flatten() if scaling.tile == (128, 128) else scale.t().flatten()


def product(a, b, gemm):
    """a @ b.T in float64, as a `Recipe.Gemm` or None has it computed."""
    if gemm is None:
        return a.double() @ b.double().t()
    return round_trip(a, gemm.a) @ round_trip(b, gemm.b).t()


def linear(x, weight, bias, grad, recipe):
    """The output, and the gradients of the input, the weight and the bias."""
    x_matrix, w, g = as_matrix(x), as_matrix(weight), as_matrix(grad)
    return [
        (product(x_matrix, w, recipe.output) + bias.detach().cpu()).reshape(grad.shape),
        product(g, w.t(), recipe.grad_input).reshape(x.shape),
        product(g.t(), x_matrix.t(), recipe.grad_weight),
        g.double().sum(0),
    ]
