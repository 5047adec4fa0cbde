"""The private names that pickles of earlier releases hold, and what answers to each today.

A line may change its right side, and never goes. tests/released loads such pickles.
"""

import pkgutil
import sys
import types

MOVED = {
    "_classes:_blank_converted": "_conversion.classes:_blank_converted",
    "_fusion.forwards:Consumer": "_conversion.fusion.forwards:Consumer",
    "_fusion.producers:_blank_fused": "_conversion.fusion.producers:_blank_fused",
    "_fusion.scopes:_close": "_conversion.fusion.scopes:_close",
    "_fusion.scopes:_open": "_conversion.fusion.scopes:_open",
    "_history:AmaxState": "_state.history:AmaxState",
    "_linear:Float8Linear": "_nn.linear:Float8Linear",
    "_monitor:OperandRecord": "_diagnostics.monitor:OperandRecord",
    "_projection:Projection": "_nn.projection:Projection",
    "_sharing:Family": "distributed._parallel_state:Family",
    "_sharing:Sharing": "distributed._parallel_state:Sharing",
    "_summary:LayerRecord": "_diagnostics.summary:LayerRecord",
    "_summary:Summary": "_diagnostics.summary:Summary",
    "_tensor:_rebuild": "_tensor.float8_tensor:_rebuild",
}


def install() -> None:
    for old, new in MOVED.items():
        module, _, name = old.partition(":")
        setattr(_module(f"torchfp8.{module}"), name, pkgutil.resolve_name(f"torchfp8.{new}"))


def _module(name: str) -> types.ModuleType:
    """The module of that name, which is made up, with its parents, if it no longer exists."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]
