"""Single operators: the machine's ceilings, `quantize` and `scaled_mm`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.floors import Ceilings, Orientations, cast_bytes, operand_scalings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.rivals import OURS
from benchmarks.settings import Settings
from torchfp8 import Recipe, Scaling

ops = torch.ops.torchfp8

QUANTIZE = "quantize to both orientations, bf16"
SCALED_MM = "scaled_mm"
COPY, TORCH_GEMM = "copy", "torch._scaled_mm"
COPY_BYTES = 4  # A bf16 element, read and written.


def copy_step(pool: Pool) -> Step:
    copies = [torch.empty_like(x) for (x,) in pool.sets]
    return lambda call: copies[call % len(copies)].copy_(pool[call][0])


def quantize_step(pool: Pool, orientations: Orientations, delayed: bool) -> Step:
    rows, columns = (scaling.text for scaling in orientations)
    # Delayed scaling is given its amax, and measures the next one on the way.
    amax = ops.amax(pool[0][0]) if delayed else None
    return lambda call: ops.quantize.default(pool[call][0], rows, columns, amax, amax, delayed)


def two_way_casts(recipes: tuple[str, ...]) -> Iterator[tuple[str, Orientations, bool]]:
    """Each recipe's cast of the input, and that of the weight where it differs."""
    for name in recipes:
        recipe = Recipe.preset(name)
        scalings, delayed = operand_scalings(recipe), recipe.history is not None
        if all(scalings["input"]):
            yield f"{OURS} {name}", scalings["input"], delayed
        if scalings["weight"] != scalings["input"]:
            yield f"{OURS} {name}, weight", scalings["weight"], delayed


def quantize(settings: Settings, _: Ceilings) -> Iterator[Measurement]:
    sizes = settings.sizes
    for width in (sizes.block.dim, sizes.block.hidden_dim):
        pool = Pool(settings, (sizes.tokens, width), dtype=torch.bfloat16)
        builders, moved = {COPY: partial(copy_step, pool)}, {COPY: COPY_BYTES}
        for name, orientations, delayed in two_way_casts(settings.recipes):
            builders[name] = partial(quantize_step, pool, orientations, delayed)
            moved[name] = cast_bytes(orientations, torch.bfloat16.itemsize, delayed)
        results = Race(settings).run(QUANTIZE, f"{sizes.tokens}x{width}", builders)
        copy_time = results[0].value  # This very copy, not the ceiling, is what they are held to.
        for result in results:
            result.floor = copy_time and copy_time * moved[result.rival] / COPY_BYTES
            result.details["bytes per element"] = moved[result.rival]
        yield from results


def torch_scale(data: Tensor, scale: Tensor, scaling: Scaling) -> Tensor:
    """Our scales as `torch._scaled_mm` takes those of A. Both follow cuBLASLt, so it is a view."""
    rows, depth = data.shape
    if scaling.tile == (0, 0):
        return scale.view(())
    if scaling.tile == (1, 32):
        return scale.view(torch.float8_e8m0fnu)
    if scaling.tile == (1, 0):
        return scale.view(rows, 1)
    if scaling.tile == (1, 128):
        return scale.view(-1, rows).t()
    return scale.view(rows // 128, -1)[:, : depth // 128]


class Product:
    """One GEMM on quantized random operands, through our operator or torch's."""

    def __init__(self, settings: Settings, gemm: Recipe.Gemm, m: int, n: int, k: int) -> None:
        self.gemm, self.size, self.dtype = gemm, (m, n), settings.dtype
        # Quantizing halves a pool's bytes, so it takes two to outgrow the cache.
        pools = (Pool(settings, (m, k), (n, k), dtype=torch.bfloat16) for _ in range(2))
        pairs = (pair for pool in pools for pair in pool.sets)
        self.operands = [
            (*ops.quantize(a, gemm.a.text)[:2], *ops.quantize(b, gemm.b.text)[:2]) for a, b in pairs
        ]

    def ours(self) -> Step:
        gemm = self.gemm
        calls = [
            (a, a_scale, gemm.a.text, b, b_scale, gemm.b.text, self.size, None, self.dtype)
            for a, a_scale, b, b_scale in self.operands
        ]
        return lambda call: ops.scaled_mm.default(*calls[call % len(calls)], gemm.fast_accum)

    def torchs(self) -> Step:
        gemm = self.gemm
        calls = [
            (a, b.t(), torch_scale(a, a_scale, gemm.a), torch_scale(b, b_scale, gemm.b).t())
            for a, a_scale, b, b_scale in self.operands
        ]
        return lambda call: torch._scaled_mm(
            *calls[call % len(calls)], out_dtype=self.dtype, use_fast_accum=gemm.fast_accum
        )


def torch_multiplies(gemm: Recipe.Gemm, device: torch.device) -> bool:
    """torch pairs a whole tensor's scale only with another, and has no other kind on CPU."""
    if device.type == "cpu" or (0, 0) in (gemm.a.tile, gemm.b.tile):
        return gemm.a.tile == gemm.b.tile == (0, 0)
    major, _ = torch.cuda.get_device_capability(device)
    return {(1, 32): major >= 10, (1, 128): major == 9}.get(gemm.a.tile, True)


def distinct_gemms(settings: Settings) -> Iterator[tuple[str, str, Recipe.Gemm]]:
    """The recipes' GEMMs that torch can run too. One that two recipes share comes once."""
    seen = set()
    for name in settings.recipes:
        for role in ("output", "grad_input", "grad_weight"):
            gemm = getattr(Recipe.preset(name), role)
            if gemm and (role, gemm) not in seen and torch_multiplies(gemm, settings.device):
                seen.add((role, gemm))
                yield name, role, gemm


def scaled_mm(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    tokens = settings.sizes.tokens
    for name, role, gemm in distinct_gemms(settings):
        for inputs, outputs in settings.linear_shapes().values():
            m, n, k = {
                "output": (tokens, outputs, inputs),
                "grad_input": (tokens, inputs, outputs),
                "grad_weight": (outputs, inputs, tokens),
            }[role]
            product = Product(settings, gemm, m, n, k)
            builders = {TORCH_GEMM: product.torchs, OURS: product.ours}
            case = f"{name} {role} {m}x{n}x{k}"
            for result in Race(settings, checked=True).run(SCALED_MM, case, builders):
                result.floor = 2 * m * n * k / ceilings.fp8_flops_per_second
                yield result


def measure_ceilings(settings: Settings) -> Ceilings:
    """A ceiling that cannot be measured is NaN, and so are the floors that need it."""
    side = settings.sizes.ceiling_side
    wide = Pool(settings, (4 * side, side), dtype=torch.bfloat16)
    pairs = Pool(settings, (side, side), (side, side))
    fast = Recipe.preset("tensorwise").output
    builders = {
        COPY: partial(copy_step, wide),
        "GEMM": lambda: lambda call: pairs[call][0] @ pairs[call][1].t(),
        TORCH_GEMM: lambda: Product(settings, fast, side, side, side).torchs(),
        OURS: lambda: Product(settings, fast, side, side, side).ours(),
    }
    results = Race(settings).run("ceilings", f"side {side}", builders)
    copy, gemm, *fp8_gemms = (result.value for result in results)
    fp8_gemm = min(filter(None, fp8_gemms), default=None)
    work = (COPY_BYTES * wide[0][0].numel(), 2 * side**3, 2 * side**3)
    times = (copy, gemm, fp8_gemm)
    return Ceilings(
        *(amount / (time or torch.nan) for amount, time in zip(work, times, strict=True))
    )
