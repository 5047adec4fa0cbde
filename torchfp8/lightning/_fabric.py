"""The plugin for Fabric."""

from typing import Any

from torch import Tensor, nn

from torchfp8.lightning._packages import FABRIC_BASES
from torchfp8.lightning._plugin import DEEPSPEED_REFUSAL, Float8Plugin


class FabricFloat8Precision(Float8Plugin, *FABRIC_BASES):  # type: ignore[misc]
    """FP8 for `Fabric(plugins=...)`. It takes the arguments of `Float8Precision`.

    To checkpoint delayed histories and the loss scale, put the plugin in the state that goes to
    `fabric.save` and `fabric.load`.
    """

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        # This is the first that a Fabric plugin sees of the strategy.
        if type(model).__module__.startswith("deepspeed."):
            raise TypeError(DEEPSPEED_REFUSAL)
        super().backward(tensor, model, *args, **kwargs)
