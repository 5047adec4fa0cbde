"""Saves and restores delayed scaling's histories. docs/recipes.md describes the format."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchfp8._conversion.sites import converted_sites
from torchfp8._recipe import LONGEST_HISTORY
from torchfp8._state.history import OPERANDS, AmaxState
from torchfp8._state.site_state import SiteState

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
_OWN_KEY = "amax_history"
_AUTOCAST_KEY = re.compile(r"(?:(?P<layer>.+)\.)?autocast_amax_history_(?P<length>[1-9][0-9]*)")
# What torch.compile, activation checkpointing and FSDP1 call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def scaling_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A copy, on the CPU, of the amax histories that `model.state_dict()` leaves out.

    Save it beside the model's and the optimizer's state to resume a run exactly.
    """
    result = {VERSION_KEY: torch.tensor(FORMAT_VERSION, device="cpu")}
    for name, layer in _layers(model).items():
        for state in layer.amax_states():
            history = state.settled_history().cpu()
            if state is layer.amax_state or history.any():
                result[_key(name, layer, state)] = history
    return result


def load_scaling_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Restores what `scaling_state_dict` returned. If it does not fit, nothing is changed."""
    layers = _layers(model)
    _check_version(state)
    lengths = {
        _key(name, layer, layer.amax_state): len(layer.amax_state.history)
        for name, layer in layers.items()
        if layer.amax_state is not None
    }
    for_autocast = []
    for key in state:
        match = _AUTOCAST_KEY.fullmatch(str(key))
        if match and (layer := layers.get(match["layer"] or "")) is not None:
            lengths[key] = min(int(match["length"]), LONGEST_HISTORY)
            for_autocast.append((layer, lengths[key]))
    _check_histories(state, lengths)

    for layer, length in for_autocast:
        layer.autocast_state(length)
    for name, layer in layers.items():
        for target in layer.amax_states():
            target.restore(state.get(_key(name, layer, target)))


def _layers(model: nn.Module) -> dict[str, SiteState]:
    """The sites' states, by the names that they would have without wrappers."""
    converted, modules = converted_sites(model), dict(model.named_modules())
    layers = {}
    for site, layer in converted:
        parts = site.name.split(".")
        kept = (
            part
            for depth, part in enumerate(parts)
            if part not in _WRAPPED
            and not isinstance(modules.get(".".join(parts[:depth])), _DATA_PARALLEL)
        )
        layers[".".join(kept)] = layer
    return layers


def _key(name: str, layer: SiteState, state: AmaxState) -> str:
    is_own = state is layer.amax_state
    leaf = _OWN_KEY if is_own else f"autocast_{_OWN_KEY}_{len(state.history)}"
    return f"{name}.{leaf}" if name else leaf


def _check_version(state: Mapping[str, Tensor]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}. Pass what torchfp8.scaling_state_dict returned."
        )
    if VERSION_KEY not in state:
        raise ValueError(
            f"state has no {VERSION_KEY!r}. Pass what torchfp8.scaling_state_dict returned."
        )
    version = state[VERSION_KEY]
    number = version.tolist() if isinstance(version, Tensor) else version
    if number != FORMAT_VERSION:
        raise ValueError(
            f"{VERSION_KEY} is {number!r}, and this torchfp8 reads version {FORMAT_VERSION}. "
            "Upgrade torchfp8, or resume without the scaling state."
        )


def _check_histories(state: Mapping[str, Tensor], lengths: dict[str, int]) -> None:
    faults = [
        f"{key} matches no layer with a delayed recipe"
        for key in state
        if key != VERSION_KEY and key not in lengths
    ]
    for key, length in lengths.items():
        if fault := _fault_in(state.get(key), length):
            faults.append(f"{key} {fault}")
    if faults:
        raise ValueError(
            "the scaling state does not fit this model, so nothing was loaded:\n  "
            + "\n  ".join(faults)
            + "\nConvert the model as it was when the state was saved, or resume without the state."
        )


def _fault_in(history: object, length: int) -> str | None:
    if history is None:
        return "is missing"
    if not isinstance(history, Tensor):
        return f"is a {type(history).__name__}, not a tensor"
    if history.dtype != torch.float32:
        return f"is {history.dtype}, not torch.float32"
    if history.shape != (length, len(OPERANDS)):
        return (
            f"has shape {tuple(history.shape)}, and amax_history_len={length} needs "
            f"{(length, len(OPERANDS))}"
        )
    if history.is_meta:
        return "is on the meta device"
    if not (history.isfinite() & (history >= 0)).all():
        return "holds a negative or non-finite amax"
    return None
