"""The private names that pickles of earlier releases hold, and what answers to each today.

When a name moves again, update its row; never delete one. tests/released loads such pickles, and
its globals.txt lists every name, those that have not moved included.
"""

import functools
import importlib
import pkgutil
import sys
import types
from typing import Any

import torch

from torchfp8._state.site_state import AutocastStates, SiteState
from torchfp8.distributed._parallel import ParallelSite

MOVED = {
    "_autocast:autocast": "_state.autocast:autocast",
    "_classes:_blank_converted": "_conversion.adapters:blank_converted",
    "_conversion.fusion.forwards:blank_fused": "_conversion.fusion.swap:blank_fused",
    "_conversion.known_code:allow_shared_casts": "_conversion.sharing:allow_shared_casts",
    "_convert:_block_fast_path": "_apply:_block_fast_path",
    "_fusion.forwards:Consumer": "_released_names:Dropped",
    "_fusion.producers:_blank_fused": "_conversion.fusion.swap:blank_fused",
    "_fusion.scopes:_close": "_conversion.sharing:released_scope_hook",
    "_fusion.scopes:_open": "_conversion.sharing:released_scope_hook",
    "_history:AmaxState": "_state.history:AmaxState",
    "_layers:large_enough": "_conversion.selection:large_enough",
    "_linear:Float8Linear": "_nn.linear:Float8Linear",
    "_matmul:scaled_mm": "_tensor.matmul:scaled_mm",
    "_monitor:OperandRecord": "_diagnostics.tally:OperandRecord",
    "_monitor:Report": "_diagnostics.report:Report",
    "_monitor:_Tally": "_diagnostics.tally:Tally",
    "_monitor:monitor": "_diagnostics.monitor:monitor",
    "_parallel:precompute_scales": "distributed._parallel:precompute_scales",
    "_projection:Projection": "_released_names:Projection",
    "_regions:Setting": "_state.regions:Setting",
    "_reuse:reuse_weights": "_conversion.reuse:reuse_weights",
    "_scaling_state:load_scaling_state_dict": "_conversion.scaling_state:load_scaling_state_dict",
    "_scaling_state:scaling_state_dict": "_conversion.scaling_state:scaling_state_dict",
    "_sharing:Family": "_state.site_state:SiteGroup",
    "_state.site_state:Cohort": "_state.site_state:SiteGroup",
    "_sharing:Sharing": "_released_names:Dropped",
    "_summary:LayerRecord": "_diagnostics.summary:LayerRecord",
    "_summary:Summary": "_diagnostics.summary:Summary",
    "_summary:summary": "_diagnostics.summary:summary",
    "_tensor:Float8Tensor": "_tensor.float8_tensor:Float8Tensor",
    "_tensor:_rebuild": "_tensor.float8_tensor:_rebuild",
    "_tensor:quantize": "_tensor.quantizing:quantize",
    "_tensor.float8_tensor:quantize": "_tensor.quantizing:quantize",
    "_tensor.stored:_rebuild": "_tensor.float8_tensor:_rebuild_stored",
    "distributed._fsdp:_make_entry_plain": "distributed._fsdp.adoption:_make_entry_plain",
    "distributed._styles:Float8ColwiseParallel": "distributed:Float8ColwiseParallel",
    "distributed._styles:Float8RowwiseParallel": "distributed:Float8RowwiseParallel",
    "distributed._styles:PrepareFloat8ModuleInput": "distributed:PrepareFloat8ModuleInput",
}


class Dropped:
    """Takes the attributes of an object that nothing needs once it is loaded."""


class Projection(SiteState):
    """Becomes a SiteState as it loads."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        sharing, parallel = state.pop("sharing"), ParallelSite(self)
        parallel.fp8_gather, parallel.scatter_dim = sharing.fp8_gather, sharing.scatter_dim
        for_autocast = AutocastStates(torch.device("cpu"))
        for name in [name for name in state if name.startswith("_autocast_state_")]:
            setattr(for_autocast, name.replace("_autocast_state", "length"), state.pop(name))
        added = {"group": sharing.family, "parallel": parallel, "for_autocast": for_autocast}
        super().__setstate__(state | added)
        self.__class__ = SiteState  # type: ignore[assignment]


def install() -> None:
    # A name is looked up on first use, since some would import DTensor.
    for module in {old.partition(":")[0] for old in MOVED}:
        vars(_module(f"torchfp8.{module}"))["__getattr__"] = functools.partial(_resolve, module)


def _resolve(module: str, name: str) -> object:
    if (new := MOVED.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module 'torchfp8.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"torchfp8.{new}")


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made up, with its parents, if it no longer exists."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0])
        return sys.modules.setdefault(name, types.ModuleType(name))
