"""The plugin for the Trainer."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchfp8.lightning._packages import TRAINER_BASES
from torchfp8.lightning._plugin import DEEPSPEED_REFUSAL, Float8Plugin

BY_RANK = "scaling_by_rank"


class Float8Precision(Float8Plugin, *TRAINER_BASES):  # type: ignore[misc]
    """FP8 for `Trainer(plugins=...)`, in place of `TransformerEnginePrecision`.

    Args:
        weights_dtype: The dtype of parameters and inputs.
        recipe: A preset's name, a `Recipe`, or a mapping of the arguments of `Recipe.delayed`.
            None is "tensorwise".
        replace_layers: None converts linear layers and norms at set-up, True also in
            `init_module`, and False never. A model that has an FP8 layer is not converted further.
        fallback_compute_dtype: The autocast dtype for all that is not FP8. None is `weights_dtype`.
    """

    def convert_module(self, module: nn.Module) -> nn.Module:
        strategy = getattr(getattr(module, "_trainer", None), "strategy", None)
        if any(cls.__name__ == "DeepSpeedStrategy" for cls in type(strategy).__mro__):
            raise TypeError(DEEPSPEED_REFUSAL)
        self._models.clear()  # A Trainer runs one model at a time.
        return super().convert_module(module)

    def pre_backward(self, tensor: Tensor, module: nn.Module | None) -> Tensor:
        # Fabric accepts this class, and would fail further on with no hint.
        if getattr(module, "_trainer", None) is None:
            raise TypeError("Float8Precision is for a Trainer. Give Fabric FabricFloat8Precision.")
        return super().pre_backward(tensor, module)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        # MixedPrecision refuses fused optimizers even where there is nothing to unscale.
        after = Float8Precision if self.scaler is not None else TRAINER_BASES[0]
        super(after, self).clip_gradients(optimizer, *args, **kwargs)  # type: ignore[arg-type]

    def _clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        # Each package clips only for its own LightningModule, and is silent about the other's.
        for base in TRAINER_BASES:
            base._clip_gradients(self, *args, **kwargs)  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds the other ranks' histories, since only rank 0's checkpoint is written."""
        state = checkpoint.get(type(self).__qualname__, {})
        if "scaling" in state and _world_size() > 1:
            state[BY_RANK] = [None] * _world_size()
            dist.all_gather_object(state[BY_RANK], state["scaling"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # With another number of ranks, all start from rank 0's.
        if len(state_dict.get(BY_RANK, ())) == _world_size():
            state_dict = {**state_dict, "scaling": state_dict[BY_RANK][dist.get_rank()]}
        super().load_state_dict(state_dict)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
