"""The private names that pickles of earlier releases hold, and what answers to each today.

A line may change its right side, and never goes. tests/released loads such pickles, and its
globals.txt lists every name, those that have not moved included.
"""

import functools
import importlib
import pkgutil
import sys
import types

MOVED = {
    "_autocast:autocast": "_state.autocast:autocast",
    "_classes:_blank_converted": "_conversion.classes:_blank_converted",
    "_fusion.forwards:Consumer": "_conversion.fusion.forwards:Consumer",
    "_fusion.producers:_blank_fused": "_conversion.fusion.producers:_blank_fused",
    "_fusion.scopes:_close": "_conversion.fusion.scopes:_close",
    "_fusion.scopes:_open": "_conversion.fusion.scopes:_open",
    "_history:AmaxState": "_state.history:AmaxState",
    "_layers:large_enough": "_conversion.sites:large_enough",
    "_linear:Float8Linear": "_nn.linear:Float8Linear",
    "_matmul:scaled_mm": "_tensor.matmul:scaled_mm",
    "_monitor:OperandRecord": "_diagnostics.monitor:OperandRecord",
    "_monitor:Report": "_diagnostics.monitor:Report",
    "_monitor:_Tally": "_diagnostics.monitor:_Tally",
    "_monitor:monitor": "_diagnostics.monitor:monitor",
    "_parallel:precompute_scales": "distributed._parallel:precompute_scales",
    "_projection:Projection": "_nn.projection:Projection",
    "_regions:Setting": "_state.regions:Setting",
    "_reuse:reuse_weights": "_conversion.reuse:reuse_weights",
    "_scaling_state:load_scaling_state_dict": "_conversion.scaling_state:load_scaling_state_dict",
    "_scaling_state:scaling_state_dict": "_conversion.scaling_state:scaling_state_dict",
    "_sharing:Family": "distributed._parallel_state:Family",
    "_sharing:Sharing": "distributed._parallel_state:Sharing",
    "_summary:LayerRecord": "_diagnostics.summary:LayerRecord",
    "_summary:Summary": "_diagnostics.summary:Summary",
    "_summary:summary": "_diagnostics.summary:summary",
    "_tensor:Float8Tensor": "_tensor.float8_tensor:Float8Tensor",
    "_tensor:_rebuild": "_tensor.float8_tensor:_rebuild",
    "_tensor:quantize": "_tensor.float8_tensor:quantize",
    "distributed._fsdp:_make_entry_plain": "distributed._fsdp.adoption:_make_entry_plain",
    "distributed._styles:Float8ColwiseParallel": "distributed:Float8ColwiseParallel",
    "distributed._styles:Float8RowwiseParallel": "distributed:Float8RowwiseParallel",
    "distributed._styles:PrepareFloat8ModuleInput": "distributed:PrepareFloat8ModuleInput",
}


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
