"""The forwards of transformers' experts, which hold their weights as 3-D parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchfp8._native import _C, ops
from torchfp8._nn.block import are_plain, is_same
from torchfp8._nn.grouped import Stack, project_groups, run_experts
from torchfp8._nn.linear import Converted
from torchfp8._nn.stand_in import runs_only_forward
from torchfp8._state.site_state import attribute_for
from torchfp8._tensor.float8_tensor import is_stored

#: Unless `fuse=False`: the gate as the operators take it, and the attributes that it was read from.
FUSED_GATE = "_float8_gate"
_GATES_HOMES = ("transformers.", __name__)

#: A parameter's name, and two stacks whose product is added to it.
Adapters = Sequence[tuple[str, Tensor, Tensor]]


class GatedExperts(Converted):
    """What transformers' experts share: a projection, a gate or an activation, and `down_proj`.

    Llama 4's lack the flags of `use_experts_implementation`, and must gain none: PEFT reads them.
    """

    act_fn: Callable[[Tensor], Tensor]
    down_proj: Tensor
    _float8_gate: tuple[str, dict[str, Any]] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_float8_silu" in state:  # How older pickles hold it.
            vars(self)[FUSED_GATE] = "silu", {"act_fn": vars(self).pop("_float8_silu")}

    def _float8_is_on(self) -> bool:
        names = ("gate_up_proj", "up_proj", "down_proj")
        states = (getattr(self, attribute_for(name), None) for name in names)
        return any(state is not None and state.recipe_in_effect() is not None for state in states)

    def _float8_gate_text(self) -> str | None:
        """The gate as the operators take it. None if other code has since taken its place."""
        own = type(self)._apply_gate  # type: ignore[attr-defined]
        is_patched = hasattr(own, "__wrapped__") or not own.__module__.startswith(_GATES_HOMES)
        if self._float8_gate is None or is_patched or "_apply_gate" in self.__dict__:
            return None
        text, attributes = self._float8_gate
        for name, value in attributes.items():
            now = getattr(self, name)
            if now != value if isinstance(value, (int, float)) else now is not value:
                return None
            if isinstance(value, nn.Module) and not runs_only_forward(value):
                return None
        return text

    def _float8_stack(self, name: str, adapters: Adapters) -> Stack:
        stored, state = getattr(self, name), getattr(self, attribute_for(name), None)
        if parametrize.is_parametrized(self, name):
            # A cast would round a small change to a stored weight away.
            original = getattr(self.parametrizations[name], "original", None)  # type: ignore[index]
            state = None if is_stored(original) else state
        factors = [(left, right) for own, left, right in adapters if own == name]
        if getattr(self, "is_transposed", True):
            return Stack(state, stored.mT, stored, [(a.mT, b.mT) for a, b in factors])
        return Stack(state, stored, stored, [(b, a) for a, b in factors])

    def _float8_mlp(
        self, rows: Tensor, offsets: Tensor, weights: Tensor | None, adapters: Adapters
    ) -> Tensor:
        """Each expert on its rows, times the rows' `weights`, and less `down_proj`'s bias."""
        has_gate = getattr(self, "has_gate", True)
        name = "gate_up_proj" if has_gate else "up_proj"
        first, down = self._float8_stack(name, adapters), self._float8_stack("down_proj", adapters)
        bias = getattr(self, f"{name}_bias") if getattr(self, "has_bias", False) else None
        if rows.is_meta or not torch.is_autocast_enabled(rows.device.type):
            rows = rows.to(first.weight.dtype)
        gate, recipe = self._float8_gate_text(), first.recipe() or down.recipe()
        fits = down.weight.shape[2] % _C.GATE_WIDTH_MULTIPLE == 0 and are_plain(rows)
        if gate is None or recipe is None or recipe.grad_weight is None or not fits:
            x = project_groups(first, rows, offsets)
            if bias is not None:  # An index's backward would add each expert's rows one by one.
                x = x + F.embedding(_expert_of_row(offsets, len(x)), bias).to(x.dtype)
            x = self._apply_gate(x) if has_gate else self.act_fn(x)  # type: ignore[operator]
            x = x if weights is None else (x * weights.unsqueeze(1)).to(x.dtype)
            return project_groups(down, x, offsets)

        # An adapter or a monitor needs its projection's input and gradient in high precision.
        joined = [
            x if is_same(x.recipe(), recipe) and not (x.adapters or x.state.is_observed()) else None  # type: ignore[union-attr]
            for x in (first, down)
        ]
        x = project_groups(first, rows, offsets) if joined[0] is None else rows
        x = run_experts(x, offsets, recipe, joined[0], joined[1], (gate, bias, weights))
        return project_groups(down, x, offsets) if joined[1] is None else x


class RegisteredExpertsForward(GatedExperts):
    """For the classes under transformers' `use_experts_implementation`."""

    has_bias: bool
    down_proj_bias: Tensor
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        float8_adapters: Adapters = (),
    ) -> Tensor:
        """[T, H], and [T, k] twice. Under expert parallelism, an index past the last is ignored."""
        if not self._float8_is_on():
            return super().forward(hidden_states, top_k_index, top_k_weights)
        count, (tokens, choices) = self.down_proj.shape[0], top_k_index.shape
        experts, order = top_k_index.reshape(-1).sort(stable=True)
        each = torch.arange(count, dtype=experts.dtype, device=experts.device)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        places = torch.arange(tokens * choices, device=order.device)
        routing = order // choices, order.scatter(0, order, places).view(tokens, choices)
        weights = top_k_weights.masked_fill(top_k_index >= count, 0)
        of_rows = weights.reshape(-1).gather(0, order)

        rows = ops._route_rows.default(hidden_states, *routing, False)
        has_norm = getattr(self, "has_post_expert_norm", False)
        # The fused gate applies the weights, unless something that is not linear follows it.
        folds = self._float8_gate is not None and not has_norm
        rows = self._float8_mlp(rows, offsets, of_rows if folds else None, float8_adapters)
        if not folds:
            experts = experts.clamp(max=count - 1)
            if self.has_bias:
                rows = rows + F.embedding(experts, self.down_proj_bias).to(rows.dtype)
            rows = self._apply_post_expert_norm(rows, experts) if has_norm else rows
            rows = rows * of_rows.unsqueeze(1)
        output = ops._route_rows.default(rows, *routing, True)
        if self.has_bias and folds:
            chosen = weights.new_zeros(tokens, count)
            chosen = chosen.scatter_add(1, top_k_index.clamp(max=count - 1), weights)
            output = output + chosen.to(output.dtype) @ self.down_proj_bias.to(output.dtype)
        return output.to(hidden_states.dtype)


class Llama4ExpertsForward(GatedExperts):
    """Llama 4 gives each expert the same number of rows."""

    def forward(self, hidden_states: Tensor, float8_adapters: Adapters = ()) -> Tensor:
        if not self._float8_is_on():
            return super().forward(hidden_states)
        count, _, width = self.down_proj.shape
        batches = hidden_states.view(count, -1, width)
        each = torch.arange(1, count + 1, dtype=torch.int32, device=batches.device)
        offsets = each * batches.shape[1]
        return self._float8_mlp(batches.flatten(0, 1), offsets, None, float8_adapters)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return up * self.act_fn(gate)


def _expert_of_row(offsets: Tensor, rows: int) -> Tensor:
    """The rows past the last group count as the last expert's."""
    return torch.searchsorted(offsets[:-1], torch.arange(rows, device=offsets.device), right=True)
