"""Keeps FP8 weights across the microbatches of one optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchfp8._native import _C
from torchfp8._nn.projection import projections


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Casts each weight of `model` once within the block, instead of twice for each microbatch.

    It costs two bytes for each weight until the block ends. A weight is cast anew after any
    in-place change or optimizer step. A write through `.data` outside an optimizer cannot be
    seen, so make it outside the block. Compiled, sharded and parametrized layers cast as usual.
    """
    # Held here, no storage's address can pass to another while it serves as a key.
    storages = [
        parameter.untyped_storage()
        for _, module, _ in projections(model)
        for parameter in module.parameters(recurse=False)
        if type(parameter) is nn.Parameter and parameter.dim() == 2
    ]
    if not storages:
        raise ValueError(
            f"this {type(model).__name__} has no FP8 layer with a plain weight to reuse. "
            "Call convert_to_float8 first; under FSDP2 or tensor parallel, leave reuse_weights out."
        )
    keys = [storage._cdata for storage in storages]
    _C.keep_weight_casts(keys)
    try:
        # Fused optimizers, and those that write to `.data`, leave versions as they were.
        with register_optimizer_step_post_hook(lambda *_: _C.drop_weight_casts()):
            yield
    finally:
        _C.release_weight_casts(keys)
