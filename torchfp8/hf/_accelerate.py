"""Delayed scaling's histories as one object, for checkpoints that only one rank writes."""

import sys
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
        refuse_accelerates_fp8()
        self.model = model

    def state_dict(self) -> dict[str, list[dict[str, Tensor]]]:
        """Every rank's histories. All ranks must call it."""
        by_rank = [scaling_state_dict(self.model)] * _world_size()
        if len(by_rank) > 1:
            dist.all_gather_object(by_rank, by_rank[0])
        # Ranks that share their histories hold one object, which is then written once.
        return {BY_RANK: [by_rank[0] if _are_equal(x, by_rank[0]) else x for x in by_rank]}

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


def refuse_accelerates_fp8() -> None:
    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized() and state.AcceleratorState().mixed_precision == "fp8":
        raise ValueError(
            'Accelerate has mixed_precision="fp8", which would replace torchfp8\'s layers with '
            'another library\'s. Use "bf16" in its config, in `accelerate launch` and in '
            "ACCELERATE_MIXED_PRECISION."
        )


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
