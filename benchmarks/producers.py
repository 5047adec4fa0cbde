"""The fused norms and the MLP's activation, each direction by itself, in bf16."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import product

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from benchmarks.floors import Ceilings, operand_scalings
from benchmarks.measure import Measurement, Pool, Race, Step
from benchmarks.rivals import OURS, Rival, builders_of, in_both_modes, in_mode
from benchmarks.settings import Settings
from torchfp8 import Recipe
from torchfp8._nn.block import Norm, block

ops = torch.ops.torchfp8

NORMS = "Norms, bf16"
ACTIVATION = "SwiGLU, bf16; torchfp8 casts its results too"
FORWARD, BACKWARD = "forward", "backward"
UNCONVERTED = in_both_modes(Rival())
EPSILON = 1e-5
# What a norm can measure for the cast that follows, by the rival's name.
REPORTS = {OURS: "none", f"{OURS}, tensor's amax": "tensor", f"{OURS}, lines' amaxes": "lines"}
KNOWN_AMAX = 64.0  # Stands for a history's, and is above any result of normal samples.

# Bytes an element. csrc/cuda/activation.cu derives those of the fused activation.
NORM_BYTES = {FORWARD: 4, BACKWARD: 6}
PLAIN_ACTIVATION_BYTES = {FORWARD: 6, BACKWARD: 10}
FUSED_ACTIVATION_BYTES = {FORWARD: 7, BACKWARD: 9}
AMAX_PASS_BYTES = 4


def autograd_step(
    function: Callable[..., Tensor], pool: Pool, direction: str, weights: Sequence[Tensor] = ()
) -> Step:
    """Each of the pool's sets holds the inputs, and last the output's gradient."""
    leaves = [[x.detach().requires_grad_() for x in (*each[:-1], *weights)] for each in pool.sets]
    if direction == FORWARD:
        return lambda call: function(*leaves[call % len(leaves)])
    graphs = [(function(*inputs), inputs) for inputs in leaves]

    def backward(call: int) -> Tensor:
        output, inputs = graphs[call % len(graphs)]
        return torch.autograd.grad(output, inputs, pool[call][-1], retain_graph=True)[0]

    return backward


def repeatable_backward() -> AbstractContextManager[None]:
    """A compiled backward that may overwrite what forward saved cannot run twice."""
    return torch._functorch.config.patch(donated_buffer=False)


def plain_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, EPSILON)
    return F.layer_norm(x, weight.shape, weight, bias, EPSILON)


def fused_norm(report: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    norm = Norm(weight, bias, EPSILON, bias is not None, torch.float32)
    return block(x, norm)[0] if report == "none" else ops._norm_forward(x, *norm, report)[0]


def norms(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    shape = tokens, dim = settings.sizes.tokens, settings.sizes.block.dim
    pool = Pool(settings, shape, shape, dtype=torch.bfloat16)
    weight, bias = torch.randn(2, dim, dtype=torch.bfloat16, device=settings.device)
    kinds = {"RMSNorm": (weight,), "LayerNorm": (weight, bias)}
    for (kind, weights), direction in product(kinds.items(), (FORWARD, BACKWARD)):
        functions = {rival.name: in_mode(settings, rival, plain_norm) for rival in UNCONVERTED}
        for name in REPORTS if direction == FORWARD else [OURS]:
            functions[name] = partial(fused_norm, REPORTS[name])
        builders = {
            name: partial(autograd_step, function, pool, direction, weights)
            for name, function in functions.items()
        }
        case = f"{kind} {direction} {tokens}x{dim}"
        with repeatable_backward():
            results = Race(settings, checked=True).run(NORMS, case, builders)
        for result in results:
            result.floor = NORM_BYTES[direction] * tokens * dim / ceilings.bytes_per_second
            yield result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def fused_activation_step(pool: Pool, direction: str, recipe: Recipe) -> Step:
    """The operators as a fused MLP calls them, in csrc/ops/autograd/block.cpp."""
    scalings, delayed = operand_scalings(recipe), recipe.history is not None
    hidden_rows, hidden_columns = (scaling.text for scaling in scalings["input"])
    amaxes = pool[0][0].new_full((4,), KNOWN_AMAX, dtype=torch.float32) if delayed else None
    measures = " block_amax" if delayed else ""
    hidden = f"rows={hidden_rows}{measures}"

    def forward(call: int) -> list[Tensor]:
        return ops._activation_forward.default(*pool[call][:2], "silu", hidden, True, amaxes)

    if direction == FORWARD:
        return forward
    saved = [forward(call)[-4:] for call in range(len(pool.sets))]
    rows, columns = scalings["gradient"]
    gradient = f"rows={rows.text} columns={columns.text}{measures}"
    options = ("silu", False, gradient, gradient, f"columns={hidden_columns}", *[amaxes] * 3)
    return lambda call: ops._activation_backward.default(
        pool[call][-1], *saved[call % len(saved)], *options
    )


def activation_step(settings: Settings, pool: Pool, direction: str, rival: Rival) -> Step:
    if rival.library == OURS:
        return fused_activation_step(pool, direction, Recipe.preset(rival.recipe))
    return autograd_step(in_mode(settings, rival, swiglu), pool, direction)


def activation_bytes(rival: Rival, direction: str) -> int:
    if rival.library != OURS:
        return PLAIN_ACTIVATION_BYTES[direction]
    recipe = Recipe.preset(rival.recipe)
    measured = recipe.history is None and 0 in recipe.output.a.tile
    return FUSED_ACTIVATION_BYTES[direction] + AMAX_PASS_BYTES * measured


def activation(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    shape = tokens, width = settings.sizes.tokens, settings.sizes.block.hidden_dim
    pool = Pool(settings, shape, shape, shape, dtype=torch.bfloat16)
    # With a weight gradient in high precision, an MLP saves no FP8.
    ours = [Rival(OURS, name) for name in settings.recipes if Recipe.preset(name).grad_weight]
    rivals = [*UNCONVERTED, *ours]
    for direction in (FORWARD, BACKWARD):
        build = partial(activation_step, settings, pool, direction)
        builders = builders_of(settings, rivals, build)
        with repeatable_backward():
            results = Race(settings).run(ACTIVATION, f"{direction} {tokens}x{width}", builders)
        for rival, result in zip(rivals, results, strict=True):
            moved = result.details["bytes per element"] = activation_bytes(rival, direction)
            result.floor = moved * tokens * width / ceilings.bytes_per_second
            yield result
