"""Seeded scalings, shapes, strides and values for the property tests."""

import itertools
import math

import torch

from torchfp8 import Scaling

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2]
TILES = [(0, 0), (1, 0), (1, 32), (1, 128), (128, 128)]
ROUNDINGS = ["none", "pow2", "e8m0", "e8m0_floor"]
SCALINGS = [Scaling(*fields) for fields in itertools.product(FORMATS, TILES, ROUNDINGS)]
# Around the vector width, the padding and each tile's side.
SIDES = [1, 2, 7, 15, 16, 17, 31, 32, 33, 64, 127, 128, 129, 197, 257]


def text_of(value):
    """A test's id for a Scaling or a dtype."""
    return getattr(value, "text", None) or str(value).removeprefix("torch.")


def _inside_a_larger_tensor(x):
    larger = x.new_full([side + 3 for side in x.shape], math.nan)
    return larger[tuple(slice(1, side + 1) for side in x.shape)].copy_(x)


# Each keeps the shape. What lies between the elements is NaN, so a stray read shows.
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "misaligned": lambda x: torch.cat([x.new_full([1], math.nan), x.flatten()])[1:].view(x.shape),
    "sliced": _inside_a_larger_tensor,
    "stepped": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "one row repeated": lambda x: x[:1].expand(x.shape),
    "one column repeated": lambda x: x[..., :1].expand(x.shape),
}


def random_shape(rng):
    columns = rng.choice(SIDES)
    return rng.choice([(columns,), (3, 11, columns), *[(rng.choice(SIDES), columns)] * 4])


def random_values(rng, shape, dtype):
    """Magnitudes from all of the dtype's range, with zeros, subnormals and at times Inf and NaN."""
    info = torch.finfo(dtype)
    x = torch.randn(shape) * torch.randn(shape).mul(3).exp2()
    x = (x * rng.choice([1, 1, 1, info.tiny, info.tiny**0.3, info.max / 64])).clamp(
        info.min, info.max
    )
    x[..., : rng.choice([0, 0, 0, 40])] = 0
    specials = [0.0, -0.0, info.tiny * info.eps, -info.tiny / 2]
    specials += rng.choice([[], [], [], [], [math.inf], [-math.inf], [math.nan], [-math.nan]])
    for value in specials:
        x.view(-1)[rng.randrange(x.numel())] = value
    return x.to(dtype)


def random_tensors(rng, device):
    """One for each dtype and layout."""
    for dtype, layout in itertools.product(DTYPES, LAYOUTS.values()):
        yield layout(random_values(rng, random_shape(rng), dtype).to(device))
