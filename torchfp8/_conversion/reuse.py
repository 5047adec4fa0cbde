"""Keeps FP8 weights across the microbatches of one optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchfp8._conversion.sites import Site, converted_sites
from torchfp8._state.reuse import ReusedWeight


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Casts each weight of `model` once within the block, instead of twice for each microbatch.

    It costs two bytes for each weight until the block ends. A weight is cast anew after any write
    or a replacement, so the block may span the training loop.
    Compiled, sharded, parametrized and selectively checkpointed layers cast as usual.

    Example:
        with torchfp8.reuse_weights(model):
            for microbatch in microbatches:
                model(microbatch).loss.backward()
    """
    plain = [(site, state) for site, state in converted_sites(model) if _is_plain(site)]
    if not plain:
        raise ValueError(
            f"this {type(model).__name__} has no FP8 layer with a plain weight to reuse. "
            "Call convert_to_float8 first; under FSDP2 or tensor parallel, leave reuse_weights out."
        )
    # An outer block keeps its own.
    kept = [(site, state, ReusedWeight()) for site, state in plain if state.reuse is None]

    # An optimizer may write through pointers that it took before the weight was watched.
    def before_step(optimizer: Optimizer, *_: object) -> None:
        stepped = [x for group in optimizer.param_groups for x in group["params"]]
        storages = {x.untyped_storage() for x in stepped if x.layout == torch.strided}
        # Tensors that are no parameters are master copies, and nothing says of which weights.
        has_copies = not all(isinstance(x, nn.Parameter) for x in stepped)
        for site, state, _reused in kept:
            weight: Tensor = getattr(site.module, site.parameter)
            trains = weight.requires_grad or weight.grad is not None
            if trains and (has_copies or weight.untyped_storage() in storages):
                for member in state.stack or (state,):  # The first keeps the casts of them all.
                    if member.reuse is not None:
                        member.reuse.pause_for(optimizer)

    def after_step(optimizer: Optimizer, *_: object) -> None:
        for _site, state, _reused in kept:
            for member in state.stack or (state,):
                if member.reuse is not None:
                    member.reuse.resume_after(optimizer)

    try:
        for _, state, reused in kept:
            state.reuse = reused
        with (
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
        ):
            yield
    finally:
        for _, state, _ in kept:
            state.reuse = None


def _is_plain(site: Site) -> bool:
    own = dict(site.module.named_parameters(recurse=False))
    return type(own.get(site.parameter)) is nn.Parameter
