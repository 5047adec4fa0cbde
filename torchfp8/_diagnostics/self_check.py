"""Runs every operator on a device and holds its results against a reference."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._native import _C, ops
from torchfp8._nn.block import Norm, block
from torchfp8._nn.grouped import grouped_linear
from torchfp8._nn.linear import Float8Linear
from torchfp8._recipe import PRESETS, History, Recipe, fp8_gemms
from torchfp8._scaling import transposed
from torchfp8._state.history import OPERANDS, AmaxState
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.matmul import scaled_mm
from torchfp8._tensor.operand import INPUT, Operand, casts_for
from torchfp8._tensor.quantizing import quantize

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# One shape of whole tiles and one that ends in partial ones: they take different paths.
SHAPES = ((256, 128), (197, 150))
OUT_FEATURES = 144
CLASSES = 101
LOSS_CHUNK = 64  # Tokens. Every chunk after the first adds to the weight's gradient.
# Several times the error of cuBLASLt's FP8 accumulation and of rounding to bf16.
GEMM_TOLERANCE = 1e-2
# Rounding to e5m2 and e4m3 costs a product of normal samples about 0.06.
FP8_TOLERANCE = 0.1
# An MLP's gradients pass through two such products, and take factors from a third.
MLP_TOLERANCE = 0.2
# Devices sum in different orders and have their own exp, which can move a bf16 result by one step.
PRODUCER_TOLERANCE = 1e-2
SUM_TOLERANCE = 1e-5
# Each group's end: an idle one, a single row, more than a band of 128, and spare rows.
GROUP_ENDS = (0, 1, 150, 150, 190)
GROUPS = len(GROUP_ENDS)
GROUPED_RECIPES = ("rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8")
REPORTS = ("tensor", "lines")
GEMMS = [gemm for recipe in PRESETS.values() for _, gemm in fp8_gemms(recipe)]
SCALINGS = list(dict.fromkeys(scaling for gemm in GEMMS for scaling in (gemm.a, gemm.b)))

Results = Iterable[Tensor]
# Takes an input of one of DTYPES and SHAPES, on the device to check.
Case = Callable[[Tensor], Results]


@dataclass(frozen=True)
class Check:
    name: str
    actual: Callable[[], Results]
    expected: Callable[[], Results]
    tolerance: float  # On the relative error. 0 asks for the same bytes.

    def run(self) -> tuple[bool, str]:
        """Whether the check passed, and what it found."""
        try:
            pairs = [(a.cpu(), e) for a, e in zip(self.actual(), self.expected(), strict=True)]
        except RuntimeError as error:  # The other operators are still worth reporting on.
            return False, str(error).strip()
        if self.tolerance == 0:
            differing = sum(not torch.equal(_bytes(a), _bytes(e)) for a, e in pairs)
            return not differing, f"{len(pairs) - differing} of {len(pairs)} results equal"
        worst = max(_relative_error(a, e) for a, e in pairs)
        return worst <= self.tolerance, f"error {worst:.1e}, limit {self.tolerance:.0e}"


def against_cpu(device: torch.device) -> Iterator[Check]:
    def check(name: str, case: Case, tolerance: float = 0) -> Check:
        return Check(name, partial(_run, case, device), partial(_run, case, CPU), tolerance)

    yield check("amax", _amax)
    yield check("scale", _scale)
    yield check("cast", _cast)
    yield check("quantize", _quantize)
    yield check("quantize, by-products", _quantize_by_products, SUM_TOLERANCE)
    yield check("transpose", _transpose)
    yield check("dequantize", _dequantize)
    yield check("stochastic rounding", _round_again)
    yield check("history", _history)
    yield check("norm", _norm, PRODUCER_TOLERANCE)
    yield check("rope", _rope, PRODUCER_TOLERANCE)
    yield check("activation", _activation, PRODUCER_TOLERANCE)
    yield check("cross entropy", partial(_cross_entropy, None), PRODUCER_TOLERANCE)
    # A logit that rounds the other way can move its gradient by a whole FP8 step.
    yield check("cross entropy, FP8", partial(_cross_entropy, "rowwise"), FP8_TOLERANCE)
    for name, recipe in PRESETS.items():
        yield check(f"scaled_mm {name}", partial(_scaled_mm, recipe), GEMM_TOLERANCE)
    for name, recipe in PRESETS.items():
        yield check(f"linear {name}", partial(_train, recipe), GEMM_TOLERANCE)
    yield check("linear, operator", _linear_operator, GEMM_TOLERANCE)
    yield check("grouped quantize", _grouped_quantize)
    yield check("grouped_linear, cast ahead", _experts_cast_ahead, GEMM_TOLERANCE)
    yield check("experts' gate", _gated_experts, FP8_TOLERANCE)  # As for the cross entropy.
    for name in GROUPED_RECIPES:
        yield check(f"grouped_linear {name}", partial(_experts, PRESETS[name]), GEMM_TOLERANCE)


def against_torch(device: torch.device) -> Iterator[Check]:
    for layer, case, names, tolerance in (
        ("linear", _train, PRESETS, FP8_TOLERANCE),
        ("grouped_linear", _experts, GROUPED_RECIPES, FP8_TOLERANCE),
        ("mlp", _mlp, PRESETS, MLP_TOLERANCE),
    ):
        expected = partial(_run, partial(case, None), CPU, torch.float32)
        for name in names:
            actual = partial(_run, partial(case, PRESETS[name]), device)
            yield Check(f"{layer} {name}", actual, expected, tolerance)


def _run(case: Case, device: torch.device, widened_to: torch.dtype | None = None) -> Results:
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        x = _sample(torch.empty(0, dtype=dtype, device=device), *shape)
        yield from case(x.to(widened_to))


def _bytes(x: Tensor) -> Tensor:
    return x.contiguous().reshape(-1).view(torch.uint8)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    error = ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
    return math.inf if math.isnan(error) else error


def _sample(like: Tensor, *shape: int) -> Tensor:
    """The same values on every device."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator).to(like.dtype).to(like.device)


def _with_gradients(output: Tensor, *leaves: Tensor) -> Results:
    yield output.detach()
    yield from torch.autograd.grad(output, leaves, _sample(output, *output.shape))


def _offsets(like: Tensor) -> Tensor:
    return torch.tensor(GROUP_ENDS, dtype=torch.int32, device=like.device)


def _amax(x: Tensor) -> Results:
    for scaling in SCALINGS:
        yield from (ops.amax(x, scaling.tile), ops.amax(x.t(), scaling.tile))
    stack = [x[:128], x[-128:]]
    yield from (ops._line_amax(x), ops._stack_line_amax(stack))
    yield ops._stack_amax_candidates(stack).max()


def _scale(x: Tensor) -> Results:
    for scaling in SCALINGS:
        yield from ops.scale(x.float().abs(), scaling.text)


def _cast(x: Tensor) -> Results:
    for scaling in SCALINGS:
        _, multiplier = ops.scale(ops.amax(x, scaling.tile), scaling.text)
        yield ops.cast(x, multiplier * 2, scaling.text)  # The largest values saturate.


def _quantize(x: Tensor) -> Results:
    for scaling in SCALINGS:
        rows, _, columns, *_ = ops.quantize(x, scaling.text, scaling.text)
        yield from (rows, columns)
        yield from ops._stack_quantize([x[:128], x[-128:] * 2], scaling.text, scaling.text)[:3:2]
        yield from (quantize(x, either).scale for either in (scaling, transposed(scaling)))
    for recipe in PRESETS.values():
        texts = casts_for(recipe.text).input.texts
        rows, _, columns, *_ = ops._cast_ahead([x], *texts, INPUT, None, None)
        yield from (cast for cast in (rows, columns) if cast is not None)


def _quantize_by_products(x: Tensor) -> Results:
    for scaling in SCALINGS:
        *_, block_amax, sums = ops.quantize(x, scaling.text, block_amax=True, column_sums=True)
        yield from (block_amax.max(), sums.sum(0))


def _transpose(x: Tensor) -> Results:
    for scaling in SCALINGS:
        if scaling.tile[0] != 1:
            yield from ops._transpose(*ops.quantize(x, scaling.text)[:2], scaling.text)


def _dequantize(x: Tensor) -> Results:
    for scaling in SCALINGS:
        cast = quantize(x, scaling)
        yield from (cast.dequantize(), Float8Tensor(cast.qdata, cast.scale, scaling).dequantize())


def _round_again(x: Tensor) -> Results:
    for scaling in SCALINGS:
        _, scale = ops._round_weight(x, scaling.text)
        yield ops._round_weight(x, scaling.text, scale)[0]
        yield ops._stack_quantize([x[:128], x[-128:] * 2], f"{scaling.text}/stochastic", None)[0]


def _history(x: Tensor) -> Results:
    states = [AmaxState(length, x.device) for length in (4, 2, 3)]
    for index in range(6):
        settings = History(1, amax_compute_algo="max" if index % 2 else "most_recent")
        steps = AmaxState.begin_steps(states, settings, sharing=2)
        rows = x[index:][: len(states) * len(OPERANDS)]
        amaxes = list(map(ops._amax_candidates, rows))
        ops._record_amaxes([each.pending for each in states], list(steps[:-1]), amaxes)
        yield from (steps, states[0].settled_history())


def _norm(x: Tensor) -> Results:
    x = x[:, : x.shape[1] - x.shape[1] % _C.NORM_WIDTH_MULTIPLE]
    weight, bias = _sample(x, 2, x.shape[1])
    for centered, report in itertools.product((False, True), REPORTS):
        y, statistics, amaxes = ops._norm_forward(x, weight, bias, 1e-5, centered, x.dtype, report)
        # Each device splits a tensor among its candidates in its own way.
        yield from (y, amaxes.max() if report == "tensor" else amaxes)
        yield from ops._norm_backward(x.flip(0), x, weight, statistics, centered, True, True, x)
        text = f"e4m3/{'0x0' if report == 'tensor' else '1x128'}/pow2"
        amax = amaxes if report == "tensor" else None
        step = torch.full((4,), 2.0 * centered, device=x.device)  # A zero is an empty history.
        cast = ops._norm_quantize(x, statistics, weight, bias, x.dtype, text, centered, amax, step)
        yield ops._dequantize(*cast, text, torch.float32)
    norm = Norm(weight.requires_grad_(), None, 1e-5, False, x.dtype)
    [y] = block(x.requires_grad_(), norm, residual=x)
    yield from _with_gradients(y, x, weight)


def _rope(x: Tensor) -> Results:
    for norms in (0, 2):
        packed, (cos, sin) = _sample(x, 2, 37, 9 * 48), _sample(x, 2, 1, 37, 32)
        leaves = [each.requires_grad_() for each in (packed, *_sample(x, norms, 48))]
        heads = ops._rope([packed], 48, 5, 2, cos, sin, leaves[1:], 1e-5)
        yield from _with_gradients(torch.cat(heads, 2), *leaves)


def _activation(gate: Tensor) -> Results:
    """Casts are compared as values: a device's own exp can move a code by one step."""
    kinds = {"silu": "e4m3/0x0/none", "gelu": "e4m3/1x0/pow2", "gelu_tanh": "e4m3/1x128/pow2"}
    up, grad = _sample(gate, 2, *gate.shape)
    for name, scaling in kinds.items():
        forms = f"values rows={scaling} columns={scaling}"
        results = ops._activation_forward(gate, up, name, forms, True)
        results[5:] = ops._activation_backward(grad, *results[5:], name, False, *[forms] * 3)
        for first in range(0, len(results), 5):
            values, *casts = results[first : first + 5]
            yield values
            for cast in (casts[:2], casts[2:]):
                yield ops._dequantize(*cast, scaling, torch.float32)
    packed = gate.requires_grad_()  # Gate and up, side by side.
    hidden, _ = ops._activation(packed, None, "silu", True, False, "none")
    yield from _with_gradients(hidden, packed)


def _cross_entropy(recipe: str | None, x: Tensor) -> Results:
    weight, bias = _sample(x, CLASSES, x.shape[1]) / 16, _sample(x, CLASSES)
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    labels = torch.arange(len(x), device=x.device) % CLASSES
    for softcap, chunk in ((None, 0), (2.0, LOSS_CHUNK)):
        loss = ops._linear_cross_entropy(
            x, weight, labels, bias, ignore_index=1, softcap=softcap, recipe=recipe, chunk=chunk
        )
        yield loss.detach()
        yield from torch.autograd.grad(loss, leaves)


def _scaled_mm(recipe: Recipe, x: Tensor) -> Results:
    for _, gemm in fp8_gemms(recipe):
        a, b = quantize(x, gemm.a), quantize(_sample(x, OUT_FEATURES, x.shape[1]), gemm.b)
        yield scaled_mm(a, b, bias=_sample(x, OUT_FEATURES), fast_accum=gemm.fast_accum)
        total = _sample(x, len(x), OUT_FEATURES)
        ops._add_scaled_mm(total, *a.packed(), *b.packed(), gemm.fast_accum)
        yield from (total, ops._scaled_addmm(total, *a.packed(), *b.packed(), gemm.fast_accum))


def _layer(recipe: Recipe | None, like: Tensor, inputs: int, outputs: int) -> nn.Linear:
    make = nn.Linear if recipe is None else partial(Float8Linear, recipe=recipe)
    layer = make(inputs, outputs, device=like.device, dtype=like.dtype)
    # Scaled so that an activation sees values near 1.
    layer.load_state_dict({k: _sample(like, *v.shape) / 16 for k, v in layer.state_dict().items()})
    return layer


def _train(recipe: Recipe | None, x: Tensor) -> Results:
    """A layer's output and gradients; with no recipe, those of `nn.Linear`."""
    layer = _layer(recipe, x.requires_grad_(), x.shape[1], OUT_FEATURES)
    for _ in range(2):  # The second step reads a delayed recipe's history.
        yield from _with_gradients(layer(x), x, *layer.parameters())


def _linear_operator(x: Tensor) -> Results:
    weight = _sample(x, OUT_FEATURES, x.shape[1]).requires_grad_()
    return _with_gradients(ops.linear(x.requires_grad_(), weight), x, weight)


def _mlp(recipe: Recipe | None, x: Tensor) -> Results:
    """A fused MLP's output and gradients; with no recipe, those of torch's layers."""
    gate_up = _layer(recipe, x.requires_grad_(), x.shape[1], 2 * OUT_FEATURES)
    down = _layer(recipe, x, OUT_FEATURES, CLASSES)
    layers: list[Any] = [gate_up, down]
    for _ in range(2):
        if recipe is None:
            gate, up = gate_up(x).chunk(2, dim=1)
            output = down(nn.functional.silu(gate) * up)
        else:
            [output] = block(x, None, layers, recipe, activation="silu", packed=True)
        yield from _with_gradients(output, x, gate_up.weight, down.weight)


def _grouped_quantize(x: Tensor) -> Results:
    table, stack = ops._group_table(_offsets(x), len(x)), x[:192].unflatten(0, (4, -1))
    yield from (table, ops._grouped_line_amax(x, table, GROUPS))
    for scaling in SCALINGS:
        yield ops._grouped_quantize(x, table, GROUPS, scaling.text, None)[0][: GROUP_ENDS[-1]]
        yield from ops._grouped_quantize(stack, None, len(stack), scaling.text, scaling.text)
        stored = *ops.quantize(stack, scaling.text)[:2], scaling.text
        yield from ops._requantize(*stored, stack.shape, scaling.text, True)


def _experts(recipe: Recipe | None, x: Tensor) -> Results:
    """The experts' output and gradients; with no recipe, those of a loop over them."""
    x, weight = x.requires_grad_(), _sample(x, GROUPS, OUT_FEATURES, x.shape[1]).requires_grad_()
    if recipe is None:
        matrices = (*weight, torch.zeros_like(weight[0]))  # The last is for the spare rows.
        output = torch.cat(list(map(nn.functional.linear, x.tensor_split(GROUP_ENDS), matrices)))
    else:
        output = grouped_linear(x, weight, _offsets(x), recipe)
    return _with_gradients(output, x, weight)


def _gated_experts(x: Tensor) -> Results:
    first, down = _sample(x, GROUPS, 144, x.shape[1]) / 16, _sample(x, GROUPS, CLASSES, 72)
    bias, weights = _sample(x, GROUPS, 144), _sample(x, len(x))
    leaves = [each.requires_grad_() for each in (x, first, down, bias, weights)]
    order = torch.arange(len(x), device=x.device).flip(0)
    layers = first, None, None, down, None, None
    for gate in ("silu", "silu limit=2 interleaved"):
        routed = ops._route_rows(x, order, order[:, None], False)
        output = ops._experts(routed, _offsets(x), "rowwise", *layers, gate, bias, weights)
        yield from _with_gradients(output, *leaves)


def _experts_cast_ahead(x: Tensor) -> Results:
    recipe, weight = PRESETS["rowwise"].text, _sample(x, GROUPS, OUT_FEATURES, x.shape[1])
    casts = ops._grouped_quantize(weight, None, GROUPS, *casts_for(recipe).weight.texts)
    parts = Operand(*casts)[:-1]
    output = ops._grouped_linear(x.requires_grad_(), weight, _offsets(x), recipe, parts)
    return _with_gradients(output, x)
