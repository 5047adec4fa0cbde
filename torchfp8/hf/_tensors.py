"""A model's tensors as an export takes them: whole, with adapters merged, one layer at a time."""

import copy
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchfp8._conversion.names import without_torch_wrappers
from torchfp8._nn.projection import is_dtensor
from torchfp8._tensor.float8_tensor import is_stored
from torchfp8._tensor.stored import stored_in
from torchfp8._tensor.wrapper import values_of
from torchfp8.hf._merging.adapted import Adapted, Decoded
from torchfp8.hf._merging.deferred import Deferred, Deferring
from torchfp8.hf._merging.formula import Formula, Held, Layout, is_large


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters themselves, so that no stored weight is dequantized."""
    modules, state = dict(model.named_modules()), model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(
                f"{key} is offloaded or empty. Save the whole model, then run: "
                "python -m torchfp8.hf export SOURCE DESTINATION"
            )
    for layer in _tuner_layers(model):
        if (owner := getattr(layer.forward, "__self__", layer)) is not layer:
            raise TypeError(f"{type(owner).__name__} runs the adapters, so they cannot be merged.")
        _check_no_dora_scales_a_bias(layer)
    return {without_torch_wrappers(key, modules): x for key, x in state.items()}


def adapter_settings(model: nn.Module) -> list[object]:
    """What decides a merge besides the tensors: which adapters are on, and their scalings."""
    settings: list[object] = []
    for layer in filter(_adapts, model.modules()):
        merged = getattr(layer, "merged_adapters", None)
        settings += layer.active_adapters, layer.disable_adapters, merged
        settings += (x for x in tree_leaves(vars(layer)) if isinstance(x, float))
    return settings


def merged_tensors(model: nn.Module, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`state` as it would be after PEFT's merge_and_unload. Each sharded tensor is a collective."""
    modules = dict(model.named_modules())
    adapted = {
        without_torch_wrappers(name, modules): x for name, x in modules.items() if _adapts(x)
    }

    def outermost(key: str) -> str | None:
        prefixes = itertools.accumulate(key.split("."), lambda a, b: f"{a}.{b}")
        return next((prefix for prefix in prefixes if prefix in adapted), None)

    for name, keys in itertools.groupby(state, outermost):
        if name is None:
            yield from ((key, _whole(state[key])) for key in keys)
        else:
            yield from ((f"{name}.{key}", x) for key, x in _merged(adapted[name]).items())


def load_whole_adapter(model: nn.Module, directory: Path) -> None:
    """transformers 5.17 leaves out `modules_to_save`, trainable tokens and DoRA's magnitudes."""
    import peft

    saved = peft.load_peft_weights(str(directory), device="cpu")
    saved = {key.removeprefix("base_model.model."): x for key, x in saved.items()}
    try:
        result: Any = peft.set_peft_model_state_dict(model, saved)
    except KeyError as error:
        raise ValueError(f"the adapter in {directory} lacks {error}.") from error
    # transformers has loaded LoRA's factors, also under the older names that only it knows.
    if unread := [x for x in result.unexpected_keys if ".lora_A." not in x and ".lora_B." not in x]:
        raise ValueError(f"the adapter in {directory} has {unread[0]}, which fits no weight.")


def _whole(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    if stored_in(tensor) is not None:
        from torchfp8.distributed._fsdp.stored import gathered  # It imports DTensor.

        return gathered(tensor)
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def _adapts(module: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))


def _tuner_layers(module: nn.Module) -> list[Any]:
    """The outer ones first."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return [x for x in module.modules() if tuners and isinstance(x, tuners.BaseTunerLayer)]


def _check_no_dora_scales_a_bias(outer: nn.Module) -> None:
    """Its forward scales the `lora_bias` of the adapters before it, and PEFT's merge does not."""
    biased = None
    for layer in reversed(_tuner_layers(outer)):
        for name in () if layer.merged or layer.disable_adapters else layer.active_adapters:
            if biased and getattr(layer, "use_dora", {}).get(name):
                raise ValueError(
                    f"the DoRA {name!r} scales the lora_bias of {biased!r}, which PEFT cannot "
                    "merge. Export with one of them active."
                )
            biased = name if getattr(layer, "lora_bias", {}).get(name) else biased


def _whole_copy(module: nn.Module) -> nn.Module:
    """Its parameters may share memory with the module's. FSDP2 refuses `deepcopy`."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = nn.Parameter(_whole(parameter).detach(), False)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _whole_copy(child)
    for name in getattr(module, "other_param_names", ()):  # FRoD does not register its own.
        if isinstance(vars(module).get(name), nn.Module):
            twin._modules[name] = _whole_copy(vars(twin).pop(name))
    return twin


def _merged(adapted: nn.Module) -> dict[str, Tensor]:
    """The state of the layer within PEFT's wrappers."""
    layer = _whole_copy(adapted)
    bases: dict[Tensor, tuple[Tensor, Formula]] = {}

    def writable(x: Tensor) -> Tensor:
        values = Decoded(x) if is_stored(x) else Held(x.detach()) if is_large(x) else None
        own = x.clone() if values is None else Deferred.of(Layout.of(x), values)
        own = nn.Parameter(own, False) if isinstance(x, nn.Parameter) else own
        if values is not None:
            bases[own] = x, values
        return own

    def result(x: Tensor) -> Tensor:
        if x not in bases:
            return values_of(x)
        (base, before), after = bases[x], cast(Deferred, x).memory.formula
        return base if after is before else Adapted(base, after)

    # In inference mode, a mode would see composite operators whole.
    with torch.inference_mode(False), torch.no_grad():
        for module in layer.modules():  # PEFT merges in place.
            for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
                module._parameters[name] = writable(x)  # type: ignore[assignment]
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = writable(buffer)
        for each in _tuner_layers(layer):
            if (weight := getattr(each.get_base_layer(), "weight", None)) in bases:
                bases[weight][1].weight_depth = 0  # Unlike an adapter's own tensors.
        with Deferring():
            for each in _tuner_layers(layer):
                if each.merged and each.disable_adapters:
                    each.unmerge()
            layer = _merged_by_peft(layer)
    return {key: result(x) for key, x in layer.state_dict(keep_vars=True).items()}


def _merged_by_peft(layer: Any) -> nn.Module:
    """Wrappers may be nested, and an outer one adapts what the inner ones give."""
    if not _adapts(layer):
        return layer
    is_on, cls = not layer.disable_adapters, type(layer)
    if hasattr(cls, "unload_and_optionally_merge_module") and not hasattr(cls, "get_param"):
        return _merged_by_peft(layer.unload_and_optionally_merge_module(is_on, False, None))
    weight = getattr(layer.get_base_layer(), "weight", None)
    if weight is not None and hasattr(layer, "_unmerged_base_weight"):
        # DoRA's norm is of the bare weight. PEFT would unmerge only this layer's adapters to get
        # it, and do so again for each DoRA.
        layer._cache_store("unmerged_base_weight", weight.clone())
    layer.base_layer = _merged_by_peft(layer.base_layer)
    if is_on and not layer.merged:
        layer.merge()
    return layer.base_layer
