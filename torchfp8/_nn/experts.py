"""The forwards of modules that hold their experts as 3-D parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchfp8._native import ops
from torchfp8._nn.block import are_plain
from torchfp8._nn.grouped import project_groups, runs_in_fp8
from torchfp8._nn.linear import Converted
from torchfp8._nn.projection import is_dtensor
from torchfp8._state.site_state import attribute_for
from torchfp8._torch_compat import (
    GROUPED_MMS,
    base_of,
    hooks_around,
    shard_of,
    show_grouped_mm_to_modes,
)

#: Unless `fuse=False`, the activation that was found to be SiLU.
FUSED_ACTIVATION = "_float8_silu"


class GatedExperts(Converted):
    """What transformers' experts share: `gate_up_proj`, an activation and `down_proj`."""

    act_fn: Callable[[Tensor], Tensor]

    def _float8_is_on(self) -> bool:
        names = ("gate_up_proj", "up_proj", "down_proj")
        return any(runs_in_fp8(getattr(self, attribute_for(name), None)) for name in names)

    def _float8_grouped(self, name: str, x: Tensor, offsets: Tensor, transposed: bool) -> Tensor:
        stored = getattr(self, name)
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            x = x.to(stored.dtype)
        weight = stored.mT if transposed else stored
        return project_groups(getattr(self, attribute_for(name), None), x, weight, offsets, stored)

    def _float8_fuses(self) -> bool:
        activation = getattr(self, FUSED_ACTIVATION, None)
        if activation is None or activation is not self.act_fn or "_apply_gate" in vars(self):
            return False
        return not isinstance(activation, nn.Module) or not (
            "forward" in vars(activation) or any(hooks_around(activation))
        )

    def _float8_gate(self, gate_up: Tensor, own_code: Callable[[Tensor], Tensor]) -> Tensor:
        if torch.compiler.is_compiling() or not (self._float8_fuses() and are_plain(gate_up)):
            return own_code(gate_up)
        return ops._activation.default(gate_up, None, "silu", True, False, "none")[0]


class RegisteredExpertsForward(GatedExperts):
    """For the classes under transformers' `use_experts_implementation`, whose flags these are."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    down_proj: Tensor
    _apply_gate: Callable[[Tensor], Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], and [T, k] twice. Under expert parallelism, an index past the last is ignored."""
        if not self._float8_is_on():
            return super().forward(hidden_states, top_k_index, top_k_weights)
        count, (tokens, choices) = self.down_proj.shape[0], top_k_index.shape
        experts, order = top_k_index.reshape(-1).sort(stable=True)
        each = torch.arange(count, dtype=experts.dtype, device=experts.device)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        experts = experts.clamp(max=count - 1)

        def project(name: str, x: Tensor) -> Tensor:
            y = self._float8_grouped(name, x, offsets, self.is_transposed)
            return y + getattr(self, f"{name}_bias")[experts].to(y.dtype) if self.has_bias else y

        rows = hidden_states[order // choices]
        if self.has_gate:
            rows = self._float8_gate(project("gate_up_proj", rows), self._apply_gate)
        else:
            rows = self.act_fn(project("up_proj", rows))
        rows = project("down_proj", rows)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        weights = top_k_weights.masked_fill(top_k_index >= count, 0).unsqueeze(-1)
        return (rows.unflatten(0, (tokens, choices)) * weights).sum(1).to(hidden_states.dtype)


class Llama4ExpertsForward(GatedExperts):
    """Llama 4 gives each expert the same number of rows."""

    down_proj: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not self._float8_is_on():
            return super().forward(hidden_states)
        count, _, width = self.down_proj.shape
        batches = hidden_states.view(count, -1, width)
        each = torch.arange(1, count + 1, dtype=torch.int32, device=batches.device)
        offsets = each * batches.shape[1]
        gate_up = self._float8_grouped("gate_up_proj", batches.flatten(0, 1), offsets, True)
        hidden = self._float8_gate(gate_up, self._float8_own_gate)
        return self._float8_grouped("down_proj", hidden, offsets, True)

    def _float8_own_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return up * self.act_fn(gate)


class RedirectedExpertsForward(Converted):
    """Runs a module's own forward, with the grouped GEMMs on its parameters computed in FP8."""

    def forward(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            show_grouped_mm_to_modes()
        with _RedirectGroupedMm(self):
            return super().forward(*args, **kwargs)


class _Origin(NamedTuple):
    """A tensor that has the values of a part of the parameter `name`."""

    tensor: Tensor
    name: str
    is_view: bool
    #: For a copy, the view of the parameter that it was made from, if directly.
    source: Tensor | None = None


_COPIES = (Tensor.to, Tensor.bfloat16, Tensor.half, Tensor.float, Tensor.type_as, Tensor.contiguous)


class _RedirectGroupedMm(TorchFunctionMode):
    """Code takes a weight's shard, casts it and transposes it before it multiplies, so this follows
    each parameter through those steps. That only decides which site a call belongs to: the product
    is always that of the tensors which the call gives.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.origins = [
            _Origin(shard_of(weight) if is_dtensor(weight) else weight, name, is_view=True)
            for name, weight in module._parameters.items()
            if weight is not None and weight.dim() == 3
        ]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_grouped_mm = func is F.grouped_mm or func in GROUPED_MMS
        output = self._redirect(*args, **kwargs) if is_grouped_mm else None
        if output is not None:
            return output
        result = func(*args, **kwargs)
        given = args[0] if args and func in _COPIES else None
        if isinstance(given, Tensor) and isinstance(result, Tensor) and result is not given:
            self._follow_copy(given, result)
        return result

    def _follow_copy(self, given: Tensor, copy: Tensor) -> None:
        if (origin := self._origin_of(given)) is not None:
            self.origins.append(
                _Origin(copy, origin.name, False, given if origin.is_view else None)
            )

    def _origin_of(self, tensor: Tensor) -> _Origin | None:
        # A view of an inference tensor does not know its base.
        by_storage = not torch.compiler.is_compiling() and tensor.is_inference()
        for origin in self.origins:
            if base_of(origin.tensor) is base_of(tensor):
                return origin
            if by_storage and origin.tensor.untyped_storage() is tensor.untyped_storage():
                return origin
        return None

    def _redirect(
        self,
        input: object = None,
        mat2: object = None,
        offs: object = None,
        bias: object = None,
        out_dtype: object = None,
        **named: object,
    ) -> Tensor | None:
        """None for a call that is no projection by a site in FP8."""
        input, mat2 = named.get("mat_a", input), named.get("mat_b", mat2)
        if not (
            isinstance(input, Tensor) and isinstance(mat2, Tensor) and isinstance(offs, Tensor)
        ):
            return None
        is_plain = bias is None and out_dtype in (None, input.dtype)
        if not (is_plain and input.dim() == 2 and mat2.dim() == 3):
            return None
        if (origin := self._origin_of(mat2)) is None:
            return None
        state = getattr(self.module, attribute_for(origin.name), None)
        if not runs_in_fp8(state):
            return None
        source = mat2 if origin.is_view else origin.source
        return project_groups(state, input, mat2.mT, offs, source).to(input.dtype)
