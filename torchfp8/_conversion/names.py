"""Modules' names as they would be without wrappers, and the patterns of `skip`."""

import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

# What torch.compile, activation checkpointing and FSDP1 call the module that they wrap.
_TORCH_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# What PEFT calls a layer that it adapts, and one that it has copied in order to train the copy.
_PEFT_WRAPPED = ("base_layer", "original_module", "modules_to_save", "token_adapter")

Modules = Mapping[str, nn.Module]


def without_torch_wrappers(name: str, modules: Modules) -> str:
    parts = name.split(".")
    return ".".join(
        part
        for depth, part in enumerate(parts)
        if part not in _TORCH_WRAPPED
        and not isinstance(modules.get(".".join(parts[:depth])), _DATA_PARALLEL)
    )


def without_wrappers(name: str, modules: Modules) -> str:
    """Less PEFT's too, but for the prefix that it gives the whole model."""
    parts = without_torch_wrappers(name, modules).split(".")
    return ".".join(
        part
        for before, part in zip(["", *parts], parts, strict=False)
        if part not in _PEFT_WRAPPED and before != "modules_to_save"  # The adapter's name follows.
    )


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern, as text or as a glob, is a run of whole parts of the dotted name."""
    return f".{pattern}." in f".{name}." or (
        any(wildcard in pattern for wildcard in "*?[")
        and fnmatchcase(f".{name}.", f"*.{pattern}.*")
    )


def is_adapter(name: str) -> bool:
    return not _adapter_names().isdisjoint(name.split("."))


def _adapter_names() -> set[str]:
    """The attributes under which PEFT's methods and torchtitan keep their adapters."""
    names = {"lora_A", "lora_B", "lora_a", "lora_b"}
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        for method in tuners.BaseTunerLayer.__subclasses__():
            names.update(method.adapter_layer_names)
    return names
