"""Watches what FP8 does to each layer's operands, and through them to the loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._conversion.sites import converted_sites
from torchfp8._diagnostics.report import Report
from torchfp8._diagnostics.tally import Cast, Tally
from torchfp8._native import ops
from torchfp8._recipe import Gemm, Recipe
from torchfp8._state.history import OPERANDS
from torchfp8._state.site_state import Observer, SiteState
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import matrix_shape
from torchfp8._tensor.operand import CastSpec, casts_for

# An output's error is kept until backward, also under checkpointing. So it is sampled.
MOST_SAMPLED_TOKENS = 1024


@dataclass
class _Watcher:
    report: Report
    name: str
    state: SiteState
    outer: Observer | None

    def __call__(
        self, recipe: Recipe, step: Tensor | None, input: Tensor, weight: Tensor, output: Tensor
    ) -> None:
        if self.outer is not None:
            self.outer(recipe, step, input, weight, output)
        self.report._uncalled.pop(self.name, None)
        trains = output.requires_grad
        casts = _casts(recipe, trains and input.requires_grad, trains and weight.requires_grad)
        x, w = _local_matrix(input), _local_matrix(weight)
        self._measure("input", x, casts["input"], step)
        # A weight that FSDP2 gathered is already rounded, so its cast is measured on the shard.
        master = self.state.parallel.master_shard()
        uncast = w if master is None else _local_matrix(master.to(weight.device, weight.dtype))
        self._measure("weight", uncast, casts["weight"], step)
        if not trains:
            return
        tokens, error = 0 if x is None else len(x), None
        if recipe.output is not None and x is not None and w is not None and weight.dim() == 2:
            error = _output_error(recipe.output, step, x, w)

        def on_gradient(grad_output: Tensor) -> None:
            grad = _local_matrix(grad_output)
            self._measure("grad_output", grad, casts["grad_output"], step)
            # Under sequence parallelism a rank has the gradient of other tokens than its input's.
            if error is not None and grad is not None and grad.shape == (tokens, error.shape[1]):
                by_token = (_sample(grad).float() * error).sum(1).double()
                self.report._tallies[self.name, "input"].add_effect(
                    by_token.square().mean() * tokens
                )

        output.register_hook(on_gradient)

    def _measure(
        self, operand: str, matrix: Tensor | None, casts: list[Cast], step: Tensor | None
    ) -> None:
        if matrix is None or not casts:
            return
        tallies, key = self.report._tallies, (self.name, operand)
        if key not in tallies:
            tallies[key] = Tally(matrix.device)
        tallies[key].add(matrix, casts, _amax(matrix, operand, step))


@contextmanager
def monitor(model: nn.Module) -> Iterator[Report]:
    """Measures every FP8 cast of the passes that `model` runs inside the block.

    Results and delayed scaling's state are unaffected, except that fused modules run their layers
    one by one, which rounds differently. Compiled code runs eagerly meanwhile.

    Example:
        with torchfp8.monitor(model) as report:
            model(batch).loss.backward()
        print(report)
    """
    watched = [(site.name, state) for site, state in converted_sites(model)]
    if not watched:
        raise ValueError(
            f"this {type(model).__name__} has no FP8 layer. Call convert_to_float8 first."
        )
    report = Report([name for name, _ in watched])
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, state in watched:
            stack.callback(setattr, state, "observer", state.observer)
            state.observer = _Watcher(report, name, state, state.observer)
        yield report


def _casts(recipe: Recipe, has_grad_input: bool, has_grad_weight: bool) -> dict[str, list[Cast]]:
    """The casts of each operand, for the GEMMs that will run in FP8."""
    layer = casts_for(recipe.text, has_grad_input, has_grad_weight)
    casts: dict[str, list[Cast]] = {}
    for operand, spec in zip(OPERANDS, (layer.input, layer.weight, layer.grad_output), strict=True):
        # A square or whole-tensor tile gives the same values in both orientations.
        needed = CastSpec(spec.rowwise) if spec.transposes_exactly else spec
        casts[operand] = [(scaling, bool(index)) for index, scaling in enumerate(needed) if scaling]
    return casts


def _output_error(gemm: Gemm, step: Tensor | None, input: Tensor, weight: Tensor) -> Tensor:
    """[sampled tokens, N]: what the casts add to the output."""
    x = ops._rounded(input, gemm.a.text, _amax(input, "input", step))
    w = ops._rounded(weight, gemm.b.text, _amax(weight, "weight", step))
    # As a sum of small terms, it keeps its precision where matmuls may use TF32.
    with torch.autocast(input.device.type, enabled=False):
        error = (_sample(x) - _sample(input)) @ w.T + _sample(input).float() @ (w - weight).T
    return error.bfloat16()


def _sample(matrix: Tensor) -> Tensor:
    """Evenly spaced rows. An odd stride does not keep meeting the same place in each sequence."""
    return matrix[:: -(-len(matrix) // MOST_SAMPLED_TOKENS) | 1]


def _amax(matrix: Tensor, operand: str, step: Tensor | None) -> Tensor | None:
    """What delayed scaling takes in place of the measured amax."""
    return None if step is None else ops._amax_candidates(matrix, step, OPERANDS.index(operand))


def _local_matrix(operand: Tensor) -> Tensor | None:
    """This rank's part of the operand, as an ordinary matrix. None if it has no values."""
    if operand.is_meta:
        return None
    local: Any = operand.detach()
    if hasattr(local, "to_local"):
        local = local.to_local()
    if local.numel() == 0:
        return None
    if isinstance(local, Float8Tensor) and local.kind is Kind.GATHERED_WEIGHT:
        local = local.decoded()  # Any other read would warn.
    plain = local if type(local) is Tensor else local.contiguous() * 1
    return plain.reshape(matrix_shape(plain.shape))
