"""Single operators: the machine's ceilings, `quantize`, the transposes and `scaled_mm`."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from benchmarks.floors import Ceilings, Orientations, cast_bytes, operand_scalings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.rivals import OURS, TORCHAO, Rival, builders_of, in_both_modes, in_mode
from benchmarks.settings import Settings
from torchfp8 import Recipe, Scaling

ops = torch.ops.torchfp8

QUANTIZE = "quantize to both orientations, bf16"
TRANSPOSE = "Transposing a weight's FP8 codes"
SCALED_MM = "scaled_mm"
CEILINGS = "Ceilings"
COPY, TORCH_GEMM = "copy", "torch._scaled_mm"
COPY_BYTES = 4  # A bf16 element, read and written.
TORCHAO_CASTS = ("tensorwise", "rowwise")
TRANSPOSED_RECIPES = ("tensorwise", "blockwise", "mxfp8")


def copy_step(pool: Pool) -> Step:
    copies = [torch.empty_like(x) for (x,) in pool.sets]
    return lambda call: copies[call % len(copies)].copy_(pool[call][0])


def quantize_step(pool: Pool, orientations: Orientations, delayed: bool) -> Step:
    rows, columns = (scaling.text for scaling in orientations)
    # Delayed scaling is given its amax, and measures the next one on the way.
    amax = ops.amax(pool[0][0]) if delayed else None
    return lambda call: ops.quantize.default(pool[call][0], rows, columns, amax, amax, delayed)


def torchao_quantize_step(settings: Settings, pool: Pool, rival: Rival) -> Step:
    """Both casts in the layouts that GEMMs take, as torchao's Linear makes them."""
    from torchao.float8 import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    config = LinearMMConfig()
    by_line = {
        "scaling_granularity": ScalingGranularity.AXISWISE,
        "round_scales_to_power_of_2": True,
    }

    def cast(x: Tensor, **options: object) -> Tensor:
        return hp_tensor_to_float8_dynamic(x, torch.float8_e4m3fn, config, **options)

    def both(x: Tensor) -> tuple[Tensor, ...]:
        if rival.recipe == "rowwise":
            rows, columns = (cast(x, axiswise_dim=dim, **by_line) for dim in (-1, 0))
        else:
            rows = columns = cast(x)
        return rows._data, rows._scale, columns._data.t().contiguous(), columns._scale

    function = in_mode(settings, rival, both)
    return lambda call: function(*pool[call])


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
    peers = in_both_modes(*(Rival(TORCHAO, x) for x in settings.recipes if x in TORCHAO_CASTS))
    for width in (sizes.block.dim, sizes.block.hidden_dim):
        pool = Pool(settings, (sizes.tokens, width), dtype=torch.bfloat16)
        builders, moved = {COPY: partial(copy_step, pool)}, {COPY: COPY_BYTES}
        for name, orientations, delayed in two_way_casts(settings.recipes):
            builders[name] = partial(quantize_step, pool, orientations, delayed)
            moved[name] = cast_bytes(orientations, torch.bfloat16.itemsize, delayed)
        builders |= builders_of(settings, peers, partial(torchao_quantize_step, settings, pool))
        moved |= {peer.name: moved[Rival(OURS, peer.recipe).name] for peer in peers}
        results = Race(settings).run(QUANTIZE, f"{sizes.tokens}x{width}", builders)
        copy_time = results[0].value  # This very copy, not the ceiling, is what they are held to.
        for result in results:
            result.floor = copy_time and copy_time * moved[result.rival] / COPY_BYTES
            result.details["bytes per element"] = moved[result.rival]
        yield from results


def transpose_step(settings: Settings, pool: Pool, rival: Rival) -> Step:
    """Ours turns a recipe's cast of the weight. The others take only the codes, as bytes."""
    text = Recipe.preset(rival.recipe or "tensorwise").output.b.text
    casts = [ops.quantize(x, text)[:2] for (x,) in pool.sets]
    if rival.library == OURS:
        return lambda call: ops._transpose.default(*casts[call % len(casts)], text)
    codes = [data.view(torch.uint8) for data, _ in casts]
    move = in_mode(settings, rival, lambda x: x.t().contiguous())
    move = torch.clone if rival.library == COPY else move
    return lambda call: move(codes[call % len(codes)])


def transposes(settings: Settings, _: Ceilings | None) -> Iterator[Measurement]:
    block = settings.sizes.block
    ours = [Rival(OURS, name) for name in settings.recipes if name in TRANSPOSED_RECIPES]
    rivals = [Rival(COPY), *in_both_modes(Rival("torch")), *ours]
    for shape in ((block.hidden_dim, block.dim), (block.dim, block.hidden_dim)):
        pool = Pool(settings, shape, dtype=torch.bfloat16)
        builders = builders_of(settings, rivals, partial(transpose_step, settings, pool))
        results = Race(settings).run(TRANSPOSE, "{}x{}".format(*shape), builders)
        for result in results:
            result.floor = results[0].value
            yield result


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
        self.new_pool = partial(Pool, settings, (m, k), (n, k), dtype=torch.bfloat16)

    @cached_property
    def operands(self) -> list[tuple[Tensor, ...]]:
        gemm = self.gemm
        # Quantizing halves a pool's bytes, so it takes two to outgrow the cache.
        pairs = (pair for _ in range(2) for pair in self.new_pool().sets)
        return [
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


def ceiling_times(settings: Settings, _: Ceilings | None = None) -> list[Measurement]:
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
    return Race(settings).run(CEILINGS, f"side {side}", builders)


def ceilings_from(results: Iterable[Measurement], settings: Settings) -> Ceilings:
    """A ceiling that was not measured is NaN, and so are the floors that need it."""
    side = settings.sizes.ceiling_side
    copy, gemm, *fp8_gemms = (result.value for result in results)
    fp8_gemm = min(filter(None, fp8_gemms), default=None)
    work = (COPY_BYTES * 4 * side**2, 2 * side**3, 2 * side**3)
    times = (copy, gemm, fp8_gemm)
    return Ceilings(
        *(amount / (time or torch.nan) for amount, time in zip(work, times, strict=True))
    )


def measure_ceilings(settings: Settings) -> Ceilings:
    return ceilings_from(ceiling_times(settings), settings)
