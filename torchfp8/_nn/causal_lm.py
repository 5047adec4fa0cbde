"""Runs a transformers language model's own forward, with its head and its loss fused.

That forward is given a stand-in for the model, whose head returns `DeferredLogits` and whose loss
function finishes them. So scaling, soft-capping and auxiliary losses come from the model's own
code, and the model itself is not changed during the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._nn.linear import Float8Linear, is_linear_patched
from torchfp8._nn.loss import head_and_loss
from torchfp8._state.site_state import text_for
from torchfp8._torch_compat import hooks_around


class DeferredLogits:
    """Stands for `scale * head(hidden)`, or with a cap for `cap * tanh(scale * head(hidden))`."""

    def __init__(self, hidden: Tensor, scale: float = 1.0, cap: float | None = None) -> None:
        self.hidden, self.scale, self.cap = hidden, scale, cap

    def __mul__(self, factor: float) -> DeferredLogits:
        if not isinstance(factor, (int, float)):
            _refuse("a product with a tensor")
        if self.cap is None:
            return DeferredLogits(self.hidden, self.scale * factor)
        return DeferredLogits(self.hidden, self.scale, self.cap * factor)

    def __truediv__(self, divisor: float) -> DeferredLogits:
        return self * (1 / divisor)

    def contiguous(self) -> DeferredLogits:
        return self

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[DeferredLogits, ...] = (),
        kwargs: object = None,
    ) -> DeferredLogits:
        if func is not torch.tanh or args[0].cap is not None:
            _refuse(func.__name__)
        return DeferredLogits(args[0].hidden, args[0].scale, 1.0)

    def loss(self, head: nn.Linear, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
        text = None
        if isinstance(head, Float8Linear) and (recipe := head._float8.recipe_in_effect()):
            head._float8.mark_run()
            text = text_for(recipe, [head._float8])

        def forward(hidden: Tensor) -> Tensor:
            bias: Tensor | None = head.bias
            scale = self.scale * (self.cap or 1.0)
            if not math.isclose(scale, 1.0):
                hidden, bias = hidden * scale, None if bias is None else bias * scale
            targets = labels.flatten().to(hidden.device)
            return head_and_loss(
                hidden, head.weight, targets, bias, ignore_index, reduction, self.cap, text
            )

        hidden = self.hidden.flatten(0, -2)
        return _call_sharded(head, forward, hidden) if list(hooks_around(head)) else forward(hidden)


class ModelStandIn:
    """The model, but for its head and its loss function."""

    def __init__(self, model: nn.Module, head: nn.Linear) -> None:
        self._model, self._head = model, head

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(hidden)

    def loss_function(
        self,
        logits: DeferredLogits,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        """Takes what transformers' ForCausalLMLoss takes."""
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        if num_items_in_batch is None:
            return logits.loss(self._head, shift_labels, ignore_index, "mean")
        total = logits.loss(self._head, shift_labels, ignore_index, "sum")
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(total.device)
        return total / num_items_in_batch


def without_logits(output: Mapping[str, object] | tuple[object, ...]) -> object:
    """A model's output, as transformers builds it when a field is None."""
    if isinstance(output, tuple):
        return tuple(each for each in output if not isinstance(each, DeferredLogits))
    return type(output)(**{name: each for name, each in output.items() if name != "logits"})


# These gather the weight, or share amaxes, and leave the result alone.
_SHARDING_HOOKS = ("torch.distributed.fsdp.", "torchfp8.distributed._fsdp.")


def head_obstacle(head: nn.Module) -> str | None:
    """Why calling `head` may do more than `F.linear` with its weight and bias."""
    if type(head).forward not in (nn.Linear.forward, Float8Linear.forward):
        return f"its head is a {type(head).__module__}.{type(head).__name__}"
    if "forward" in head.__dict__:
        return "its head's forward is replaced on the instance"
    if type(head).__call__ is not nn.Module.__call__ or is_linear_patched():
        return "nn.Linear is patched"
    for hook in list(hooks_around(head)):  # Dynamo cannot leave this generator early.
        if not (getattr(hook, "__module__", None) or "").startswith(_SHARDING_HOOKS):
            return "its head has a hook or is tensor-parallel"
    for parameter in head.parameters():
        if not type(parameter).__module__.startswith(("torch.", "torchfp8.")):
            return f"its head's weight is a {type(parameter).__name__}"
    return None


def _call_sharded(head: nn.Linear, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """FSDP2 gathers the weight of a head that is its own unit only during a call of that head."""
    head.__dict__["forward"] = forward
    try:
        return head(hidden)
    finally:
        del head.__dict__["forward"]


def _refuse(operation: str) -> NoReturn:
    raise NotImplementedError(
        f"this model's forward applies {operation} to its logits, which fuse_loss cannot defer. "
        "Convert it with fuse_loss=False."
    )
