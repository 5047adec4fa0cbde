"""What a converted site knows about the ranks that it is spread over."""

from __future__ import annotations

import itertools
import warnings
import weakref
from typing import Any

import torch

from torchfp8._state.site_state import SiteState
from torchfp8.distributed._collectives import Groups

# On the module, since a parallel style may come before conversion.
SCATTER_ATTRIBUTE = "_scatters_output_along"

_layer_ids = itertools.count()
_by_layer_id: weakref.WeakValueDictionary[int, ParallelState] = weakref.WeakValueDictionary()


class ParallelState:
    """A copy keeps the settings, and is not sharded."""

    def __init__(self, site: SiteState) -> None:
        self.site = site
        self.fp8_gather = False
        self.scatter_dim: int | None = None  # Along which Float8RowwiseParallel divides the output.

        # By these, tensors and compiled graphs name the layer without being tied to it.
        self.layer_id = next(_layer_ids)
        with torch.inference_mode(False):
            self.layer_id_tensor = torch.tensor(self.layer_id, device="cpu")
        _by_layer_id[self.layer_id] = self

        self.record: Any = None  # A Record, once FSDP2 has sharded the weight.
        self.unclaimed_id = 0  # Of a DTensor with no record. A weakref would stop `Module.to`.
        self.replaced: Any = None  # A stored weight, while `fully_shard` is sharding it.
        self.shard: Any = None  # A WeightShard, while the weight is gathered as FP8.
        self.obstacle: str | None = None  # Why this weight is gathered in high precision, or None.
        self.warned_of: str | None = None
        self.shares_stack_scale = False

        # For delayed scaling.
        self.mesh_groups: Groups = ()
        self.has_shared_history = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("site", "fp8_gather", "scatter_dim")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ParallelState.__init__(self, state["site"])
        vars(self).update(state)

    def converted_together(self) -> list[ParallelState]:
        """The layers that were converted with this one. They share collectives."""
        return [parallel_state(site) for site in self.site.group]

    def gathers_fp8(self) -> bool:
        return self.shard is not None

    def master_shard(self) -> torch.Tensor | None:
        return None if self.shard is None else self.shard.master

    def gather_note(self) -> str | None:
        if not self.fp8_gather:
            return None
        if self.obstacle is not None:
            return f"gathered in high precision: {self.obstacle}"
        if self.shard is None:
            return "not sharded by FSDP2"
        return "gathered as FP8"

    def warn_of_gather(self) -> None:
        """Called where it becomes clear that the weight does not travel as FP8."""
        if (note := self.gather_note()) not in (None, self.warned_of, "gathered as FP8"):
            self.warned_of = note
            warnings.warn(
                f"torchfp8: fsdp_all_gather=True, but a weight is {note}. "
                "print(torchfp8.summary(model)) names the layers.",
                stacklevel=2,
            )


def parallel_state(site: SiteState) -> ParallelState:
    assert isinstance(site.parallel, ParallelState)
    return site.parallel


def state_of_layer(layer_id: int) -> ParallelState | None:
    return _by_layer_id.get(layer_id)
