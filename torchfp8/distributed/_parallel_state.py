"""What a converted layer knows about the ranks that it is spread over."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from torchfp8._nn.projection import Projection
    from torchfp8.distributed._fsdp.shard import WeightShard

# On the module, since a parallel style may come before conversion.
SCATTER_ATTRIBUTE = "_scatters_output_along"

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Sharing] = weakref.WeakValueDictionary()


class Family(list["Sharing"]):
    """Layers that were converted together, in one order on every rank. They share collectives."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Family, ()  # Whichever members are copied join the copy.


class DdpPeers(list["Sharing"]):
    """The layers that one DistributedDataParallel module keeps alike."""

    have_new_amaxes = False


class Sharing:
    """How one projection is spread over ranks. A copy keeps the settings and is not sharded."""

    def __init__(self, projection: Projection) -> None:
        self.projection = projection
        self.fp8_gather = False
        self.scatter_dim: int | None = None  # Along which Float8RowwiseParallel divides the output.
        self.family = Family([self])

        # By these, tensors and compiled graphs name the layer without being tied to it.
        self.number = next(_numbers)
        with torch.inference_mode(False):
            self.ticket = torch.tensor(self.number, device="cpu")
        _by_number[self.number] = self

        self.managed: Any = None  # FSDP2's record of the weight.
        self.shard: WeightShard | None = None  # Only while the weight is gathered as FP8.
        self.obstacle: str | None = None  # Why it is not.

        # For delayed scaling. Groups are process groups' names, with spaces between them.
        self.mesh_groups = ""
        self.ddp_group = ""
        self.ddp_peers: DdpPeers | None = None
        self.has_history = False

    def __getstate__(self) -> dict[str, Any]:
        kept = ("projection", "fp8_gather", "scatter_dim", "family")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Sharing.__init__(self, state["projection"])
        vars(self).update(state)
        self.family.append(self)

    def join(self, family: Family) -> None:
        self.family.remove(self)
        self.family = family
        family.append(self)


def sharing_of(number: int) -> Sharing | None:
    return _by_number.get(number)


def sharings(model: nn.Module) -> Iterator[tuple[nn.Module, Sharing]]:
    for module in model.modules():
        if (projection := vars(module).get("_float8")) is not None:
            yield module, projection.sharing
