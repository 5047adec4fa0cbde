"""The forwards of fused norms and MLPs.

Each leaves the work to its original class where the operators would not repeat it exactly, where
FP8 is off, and when compiled: Inductor fuses the original with the amax that follows it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._conversion.fusion.patterns import GatedMlp, LlamaNorm, is_silu
from torchfp8._conversion.sites import DTYPES
from torchfp8._native import _C, ops
from torchfp8._nn.projection import Projection
from torchfp8._recipe import Recipe
from torchfp8._scaling import Scaling
from torchfp8._state.autocast import current_setting

# What `nn.RMSNorm(eps=None)` adds, whatever the input's dtype.
_DEFAULT_EPSILON = torch.finfo(torch.float32).eps
# The norms that autocast runs in fp32, by device.
_WIDENED_BY_AUTOCAST = {
    (name, device.lower())
    for name in ("layer_norm", "rms_norm")
    for device in ("CPU", "CUDA")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device}")
}


@dataclass(eq=False)
class Consumer:
    """The FP8 layer that a fused module probably feeds. It decides which amaxes are reported."""

    projection: Projection | None

    def reports(self) -> tuple[str, str] | None:
        """What to report of an input and of an output's gradient. None where FP8 is off."""
        recipe = None if self.projection is None else self.projection.recipe
        if (setting := current_setting(self)) is not None:
            if not setting.enabled:
                return None
            recipe = recipe and (setting.recipe or recipe)
        if recipe is None or recipe.history is not None:
            return "none", "none"
        if recipe.text not in _reports:
            _reports[recipe.text] = _reports_for(recipe)
        return _reports[recipe.text]


_reports: dict[str, tuple[str, str]] = {}


def _reports_for(recipe: Recipe) -> tuple[str, str]:
    def report(*scalings: Scaling | None) -> str:
        tiles = {scaling.tile for scaling in scalings if scaling is not None}
        return "lines" if (1, 0) in tiles else "tensor" if (0, 0) in tiles else "none"

    output, grad_input, grad_weight = recipe.output, recipe.grad_input, recipe.grad_weight
    return (
        report(output.a if output else None, grad_weight.b if grad_weight else None),
        report(grad_input.a if grad_input else None, grad_weight.a if grad_weight else None),
    )


def fits_norm_kernel(width: int) -> bool:
    return 0 < width <= _C.WIDEST_NORM and width % _C.NORM_WIDTH_MULTIPLE == 0


def _are_plain(first: Any, *others: Any) -> bool:
    """Whether these are ordinary tensors of one dtype. Any but the first may be None."""
    return (
        type(first) is Tensor
        and first.dtype in DTYPES
        and (first.is_cuda or first.is_cpu)
        and first.layout == torch.strided
        and not first.is_nested
        and all(
            other is None or (type(other) in (Tensor, nn.Parameter) and other.dtype == first.dtype)
            for other in others
        )
    )


class Fused(nn.Module):
    """What all fused modules share."""

    _float8_consumer: Consumer

    def _float8_reports(self) -> tuple[str, str] | None:
        return None if torch.compiler.is_compiling() else self._float8_consumer.reports()


class _TorchNorm(Fused):
    def _float8_norm(self: Any, name: str, x: Any, bias: Any) -> Tensor | None:
        reports = self._float8_reports()
        if reports is None or not _are_plain(x) or x.shape[-1:] != self.normalized_shape:
            return None
        weight, device = self.weight, x.device.type
        if (name, device) in _WIDENED_BY_AUTOCAST and torch.is_autocast_enabled(device):
            x, weight, bias = (each if each is None else each.float() for each in (x, weight, bias))
        if not _are_plain(x, weight, bias):
            return None
        epsilon = _DEFAULT_EPSILON if self.eps is None else self.eps
        centered = name == "layer_norm"
        return ops._norm.default(x, weight, bias, epsilon, centered, torch.float32, reports[0])


class LayerNormForward(_TorchNorm):
    def forward(self: Any, input: Tensor) -> Tensor:
        output = self._float8_norm("layer_norm", input, self.bias)
        return super().forward(input) if output is None else output


class RMSNormForward(_TorchNorm):
    def forward(self: Any, x: Tensor) -> Tensor:
        output = self._float8_norm("rms_norm", x, None)
        return super().forward(x) if output is None else output


class LlamaNormForward(Fused):
    _float8_pattern: LlamaNorm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        reports, inputs = self._float8_reports(), (*args, *kwargs.values())
        if reports is not None and len(inputs) == 1:
            x, pattern = inputs[0], self._float8_pattern
            weight, epsilon = getattr(self, pattern.weight), getattr(self, pattern.epsilon)
            if _are_plain(x, weight) and weight.dim() == 1 and x.shape[-1:] == weight.shape:
                rounding = x.dtype if pattern.rounds_before_weight else torch.float32
                return ops._norm.default(x, weight, None, epsilon, False, rounding, reports[0])
        return super().forward(*args, **kwargs)


class GatedMlpForward(Fused):
    _float8_pattern: GatedMlp

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        reports, inputs = self._float8_reports(), (*args, *kwargs.values())
        if reports is None or len(inputs) != 1 or not self._float8_applies_silu():
            return super().forward(*args, **kwargs)
        pattern = self._float8_pattern
        if pattern.up_runs_first:  # The order decides what each layer's dropout draws.
            up, gate = getattr(self, pattern.up)(*inputs), getattr(self, pattern.gate)(*inputs)
        else:
            gate, up = getattr(self, pattern.gate)(*inputs), getattr(self, pattern.up)(*inputs)
        if _are_plain(gate, up) and gate.dim() > 0 and gate.shape == up.shape:
            hidden = ops._swiglu.default(gate, up, *reports)
        else:
            hidden = F.silu(gate) * up
        del gate, up
        return getattr(self, pattern.down)(hidden)

    def _float8_applies_silu(self) -> bool:
        name = self._float8_pattern.activation
        return name is None or is_silu(getattr(self, name))
