"""The kernels that could run the two products of an expert layer's backward."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

import torchfp8
from benchmarks.floors import Ceilings
from benchmarks.measure import (
    RELATIVE_ERROR,
    Builder,
    Measurement,
    Race,
    Step,
    guarded,
    relative_error,
)
from benchmarks.mixtures import MIXTRAL, OLMOE, QWEN3, Mixture
from benchmarks.rivals import OURS
from benchmarks.settings import Settings

ops = torch.ops.torchfp8

TABLE = "Grouped GEMMs of the experts' backward, rowwise"
BF16, TORCH = "torch._grouped_mm, bf16", "torch._scaled_grouped_mm"
RECIPE = torchfp8.Recipe.preset("rowwise")
LONG_SIDE = 2048


class Product:
    """For each expert, A [m, k] times the transpose of B [n, k].

    The operands' values are exact in FP8 and in bf16, so every rival multiplies the same ones.
    """

    def __init__(self, device: torch.device, mixture: Mixture, weight: str, role: str) -> None:
        self.device, self.mixture, self.gemm = device, mixture, getattr(RECIPE, role)
        self.gives_stack = role == "grad_weight"
        (inputs, outputs), rows = mixture.weight_shapes()[weight], mixture.rows
        sides = (outputs, inputs, rows) if self.gives_stack else (rows, inputs, outputs)
        self.m, self.n, self.k = sides
        size = "x".join(map(str, sides))
        self.case = f"{mixture.name} {weight} {role}, {mixture.experts} of {size}"

    @cached_property
    def operands(self) -> list[tuple[Tensor, Tensor]]:
        """The values [experts, lines, k] and the scales [experts, lines, 1] of A, then of B."""
        casts = []
        for lines, scaling in ((self.m, self.gemm.a), (self.n, self.gemm.b)):
            shape = (self.mixture.experts, lines, self.k)
            x = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
            cast = torchfp8.quantize(x, scaling)
            casts.append((cast.dequantize(), cast.scale.reshape(*shape[:2], 1)))
        return casts

    def expected(self) -> Tensor:
        (a, _), (b, _) = self.operands
        stack = a.float() @ b.float().mT
        return stack if self.gives_stack else stack.flatten(0, 1)

    def side_by_side(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """As torch takes them: the groups lie along k, or along A's rows."""
        if self.gives_stack:
            return a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1).mT
        return a.flatten(0, 1), b.mT

    def in_bf16(self) -> Step:
        a, b = self.side_by_side(*(values for values, _ in self.operands))
        offsets = self.mixture.offsets(self.device)
        return lambda call: torch._grouped_mm(a, b, offsets)

    def torchs(self, fast_accum: bool) -> Step:
        codes = self.side_by_side(*(values / scale.bfloat16() for values, scale in self.operands))
        a, b = (x.to(torch.float8_e4m3fn) for x in codes)
        a_scale, b_scale = (scale.flatten() for _, scale in self.operands)
        b_scale = b_scale if self.gives_stack else b_scale.view(-1, self.n)
        arguments = (a, b, a_scale, b_scale, self.mixture.offsets(self.device))
        return lambda call: torch._scaled_grouped_mm(
            *arguments, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
        )

    def ours(self, avoids_spills: bool) -> Step:
        """See Note [The spilling tile]. A layer avoids it only at widths that would take it."""
        groups, gemm = self.mixture.experts, self.gemm
        table = ops._group_table(self.mixture.offsets(self.device), groups * self.mixture.rows)
        (a, _), (b, _) = self.operands
        if self.gives_stack:
            size = (groups, self.m, self.n)
            a_cast, b_cast = (
                ops._grouped_quantize(
                    x.mT.flatten(0, 1), table, groups, None, scaling.text, None, depth
                )[2:]
                for x, scaling, depth in (
                    (a, gemm.a, LONG_SIDE * groups * avoids_spills),
                    (b, gemm.b, 0),
                )
            )
        else:
            size = (groups * self.m, self.n)
            a_cast = ops._grouped_quantize(a.flatten(0, 1), table, groups, gemm.a.text, None)[:2]
            b_cast = ops._grouped_quantize(b, None, groups, gemm.b.text, None)[:2]
        arguments = (*a_cast, gemm.a.text, *b_cast, gemm.b.text, table, size, torch.bfloat16)
        fast_accum = avoids_spills and not self.gives_stack
        return lambda call: ops._grouped_scaled_mm.default(*arguments, fast_accum)


def race(settings: Settings, ceilings: Ceilings, gemms: Product) -> Iterator[Measurement]:
    absent = None if settings.capability == (9, 0) else "needs sm_90"
    builders: dict[str, Builder] = {
        BF16: gemms.in_bf16,
        TORCH: absent or partial(gemms.torchs, False),
        f"{TORCH}, fast": absent or partial(gemms.torchs, True),
        OURS: partial(gemms.ours, False),
        f"{OURS}, {'long operand' if gemms.gives_stack else 'fast'}": partial(gemms.ours, True),
    }
    flops = 2 * gemms.mixture.experts * gemms.m * gemms.n * gemms.k
    rivals = Race(settings, checked=True)
    for result in rivals.run(TABLE, gemms.case, builders):
        rate = ceilings.flops_per_second if result.rival == BF16 else ceilings.fp8_flops_per_second
        result.floor = flops / rate
        if result.value is not None:
            with guarded(result):
                error = relative_error(rivals.steps[result.rival](0), gemms.expected())
                result.details[RELATIVE_ERROR] = error
        yield result


def backward_products(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    for mixture in (each.at(settings.sizes) for each in (QWEN3, OLMOE, MIXTRAL)):
        for role, weight in product(("grad_input", "grad_weight"), mixture.weight_shapes()):
            yield from race(settings, ceilings, Product(settings.device, mixture, weight, role))
