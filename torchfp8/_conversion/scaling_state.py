"""Saves and restores delayed scaling's histories. docs/recipes.md describes the format."""

import re
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchfp8._conversion import adapters, classes
from torchfp8._conversion.names import without_torch_wrappers
from torchfp8._conversion.selection import default_exclusion
from torchfp8._conversion.sites import Site, sites
from torchfp8._recipe import LONGEST_HISTORY
from torchfp8._state.history import OPERANDS, AmaxState
from torchfp8._state.site_state import SiteState, attribute_for

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
_OWN_KEY = "amax_history"
_AUTOCAST_KEY = re.compile(r"autocast_amax_history_(?P<length>[1-9][0-9]*)")


def scaling_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A copy, on the CPU, of the amax histories that `model.state_dict()` leaves out.

    Save it beside the model's and the optimizer's state to resume a run exactly.

    Example:
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpoint["scaling"] = torchfp8.scaling_state_dict(model)
        torch.save(checkpoint, "run.pt")
    """
    result = {VERSION_KEY: torch.tensor(FORMAT_VERSION, device="cpu")}
    for name, site in _sites_by_name(model).items():
        if (layer := site.state) is None:
            result |= {
                _key(name, leaf): x.cpu().clone() for leaf, x in unused_histories(site).items()
            }
            continue
        for state in layer.amax_states():
            history = state.settled_history().cpu()
            if state is layer.amax_state or history.any():
                result[_key(name, _leaf(layer, state))] = history
    return result


def load_scaling_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Restores what `scaling_state_dict` returned. If it does not fit, nothing is changed.

    A layer that the default leaves in high precision keeps its history, saves it again, and takes
    it up if it is converted later.

    Example:
        checkpoint = torch.load("run.pt")
        model.load_state_dict(checkpoint["model"])
        torchfp8.load_scaling_state_dict(model, checkpoint["scaling"])
    """
    by_name = _sites_by_name(model)
    _check_version(state)
    lengths = {
        _key(name, _OWN_KEY): len(site.state.amax_state.history)
        for name, site in by_name.items()
        if site.state is not None and site.state.amax_state is not None
    }
    unsaved = {_key(name, _OWN_KEY) for name, site in by_name.items() if _is_recent(site)}
    unsaved = unsaved & lengths.keys() if unsaved.isdisjoint(state) else set()
    histories: dict[str, dict[str, Tensor]] = {name: {} for name in by_name}
    for key, history in state.items():
        name, _, leaf = str(key).rpartition(".")
        site, match = by_name.get(name), _AUTOCAST_KEY.fullmatch(leaf)
        if site is None or not (match or leaf == _OWN_KEY):
            continue
        if site.state is None and not default_exclusion(site):
            continue
        if match:
            lengths[key] = min(int(match["length"]), LONGEST_HISTORY)
        elif site.state is None:
            lengths[key] = len(history) if isinstance(history, Tensor) and history.dim() else 1
        histories[name][leaf] = history
    _check_histories(state, {key: length for key, length in lengths.items() if key not in unsaved})
    _warn([name for name, site in by_name.items() if histories[name] and not site.state], unsaved)

    for name, site in by_name.items():
        drop_unused_histories(site)
        if site.state is not None:
            _restore(site.state, histories[name])
        elif histories[name]:
            kept = {leaf: x.detach().clone() for leaf, x in histories[name].items()}
            vars(site.module)[_unused_attribute(site)] = kept


def unused_histories(site: Site) -> dict[str, Tensor]:
    return vars(site.module).get(_unused_attribute(site), {})


def drop_unused_histories(site: Site) -> None:
    vars(site.module).pop(_unused_attribute(site), None)


def take_up_unused_histories(site: Site, layer: SiteState) -> None:
    """Gives a site that has just been converted those that suit its recipe."""
    if histories := dict(unused_histories(site)):
        own = layer.amax_state
        if own is None or _fault_in(histories.get(_OWN_KEY), len(own.history)):
            histories.pop(_OWN_KEY, None)
        _restore(layer, histories)
        drop_unused_histories(site)


def _unused_attribute(site: Site) -> str:
    """Where an unconverted site keeps its loaded histories, by their keys' last parts."""
    return f"{attribute_for(site.parameter)}_unused_histories"


def _restore(layer: SiteState, histories: Mapping[str, Tensor]) -> None:
    for leaf in histories.keys() - {_OWN_KEY}:
        layer.autocast_state(len(histories[leaf]))
    for target in layer.amax_states():
        target.load(histories.get(_leaf(layer, target)))
    layer.parallel.has_shared_history = False


def _is_recent(site: Site) -> bool:
    """Whether the default converts it, and an earlier release, with this format, may not have."""
    owners = (site.module, *(parent for parent, _ in site.parents))
    is_redirected = adapters.has_own_forward(classes.original_class(site.module))
    return is_redirected or any(isinstance(owner, nn.MultiheadAttention) for owner in owners)


def _warn(unconverted: list[str], unsaved: set[str]) -> None:
    if unconverted:
        warnings.warn(
            f"The saved run had {len(unconverted)} layer(s) in FP8, such as "
            f"{unconverted[0]}, that are now in high precision. Their histories are kept. To "
            "repeat that run exactly, convert with a filter_fn that takes them.",
            stacklevel=3,
        )
    if unsaved:
        warnings.warn(
            f"The scaling state has no history for {len(unsaved)} weight(s) that now run in FP8, "
            f"such as {min(unsaved).rpartition('.')[0]}, so they start new ones. To repeat the "
            "saved run exactly, leave them out with skip=.",
            stacklevel=3,
        )


def _sites_by_name(model: nn.Module) -> dict[str, Site]:
    found, modules = sites(model), dict(model.named_modules())
    return {without_torch_wrappers(site.name, modules): site for site in found}


def _leaf(layer: SiteState, state: AmaxState) -> str:
    return _OWN_KEY if state is layer.amax_state else f"autocast_{_OWN_KEY}_{len(state.history)}"


def _key(name: str, leaf: str) -> str:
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
