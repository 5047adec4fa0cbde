"""torchao's call after each optimizer step under FSDP2."""

from torch import nn

import torchfp8


def precompute_float8_dynamic_scale_for_fsdp(module: nn.Module) -> None:
    """The same as `torchfp8.precompute_scales`.

    Example:
        loss.backward()
        optimizer.step()
        precompute_float8_dynamic_scale_for_fsdp(model)
    """
    torchfp8.precompute_scales(module)
