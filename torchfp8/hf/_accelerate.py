"""Delayed scaling's histories as one object, for checkpoints that only one rank writes."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from torchfp8._conversion.scaling_state import load_scaling_state_dict, scaling_state_dict

BY_RANK = "scaling_by_rank"


class ScalingState:
    """A model's delayed histories, for `Accelerator.register_for_checkpointing`.

    Example:
        accelerator.register_for_checkpointing(torchfp8.hf.ScalingState(model))
        accelerator.save_state("checkpoint")
        accelerator.load_state("checkpoint")
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
        self.model = model

    def state_dict(self) -> dict[str, list[dict[str, Tensor]]]:
        """Every rank's histories. All ranks must call it."""
        by_rank = [scaling_state_dict(self.model)] * _world_size()
        if len(by_rank) > 1:
            dist.all_gather_object(by_rank, by_rank[0])
        return {BY_RANK: by_rank}

    def load_state_dict(self, state: Mapping[str, Sequence[Mapping[str, Tensor]]]) -> None:
        """With another number of ranks than was saved, all start from rank 0's."""
        if not isinstance(state, Mapping) or not state.get(BY_RANK):
            raise ValueError(
                f"state has no {BY_RANK!r}. Pass what ScalingState.state_dict returned, and "
                "register objects in the order in which they were saved."
            )
        by_rank = state[BY_RANK]
        rank = dist.get_rank() if len(by_rank) == _world_size() > 1 else 0
        load_scaling_state_dict(self.model, by_rank[rank])


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
