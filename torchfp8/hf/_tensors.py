"""A model's tensors as an export takes them: whole, with adapters merged, one layer at a time."""

import copy
import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchfp8._conversion.names import without_torch_wrappers
from torchfp8._nn.projection import is_dtensor
from torchfp8._tensor.stored import stored_in
from torchfp8.hf._adapted import Adapted


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters themselves, so that no stored weight is dequantized."""
    modules, state = dict(model.named_modules()), model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(
                f"{key} is offloaded or empty. Save the whole model, then run: "
                "python -m torchfp8.hf export SOURCE DESTINATION"
            )
    return {without_torch_wrappers(key, modules): x for key, x in state.items()}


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


def _whole_copy(module: nn.Module) -> nn.Module:
    """Its parameters may share memory with the module's. FSDP2 refuses `deepcopy`."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = nn.Parameter(_whole(parameter).detach(), False)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _whole_copy(child)
    return twin


def _merged(adapted: nn.Module) -> dict[str, Tensor]:
    """The state of the layer within PEFT's wrappers, which may be nested."""
    layer: Any = _whole_copy(adapted)
    factors: dict[str, list[tuple[Tensor, Tensor, float]]] = defaultdict(list)
    dora = {}
    while _is_lora(layer):
        active = [] if layer.disable_adapters else layer.active_adapters
        names = [name for name in active if name in layer.lora_A]
        if any(name in layer.lora_variant for name in names):
            if factors or len(names) > 1 or not _is_dora(layer, names[0]):
                break
            dora["magnitudes"] = layer.lora_magnitude_vector[names[0]].weight
        for name in names:
            factors[getattr(layer, "parameter_name", "weight")].append(_factors(layer, name))
        layer = layer.base_layer
    state = (_merged_by_peft(layer) if _adapts(layer) else layer).state_dict(keep_vars=True)
    return state | {key: Adapted.of(state[key], own, **dora) for key, own in factors.items()}


def _is_lora(layer: Any) -> bool:
    """Whether its merge is PEFT's own, which adds products of two factors to one weight."""
    lora, cls = sys.modules["peft.tuners.lora.layer"], type(layer)

    def merges_as(known: type) -> bool:
        methods = ("merge", "get_delta_weight")
        return all(getattr(cls, x, None) is getattr(known, x) for x in methods) and not layer.merged

    if merges_as(lora.ParamWrapper) and hasattr(cls, "get_delta_factors"):
        return layer.num_experts > 1
    return merges_as(lora.Linear) and not any(layer.lora_bias.values())


def _is_dora(layer: Any, name: str) -> bool:
    from peft.tuners.lora.variants import DoraLinearVariant

    return type(layer.lora_variant[name]) is DoraLinearVariant and not layer.fan_in_fan_out


def _factors(layer: Any, name: str) -> tuple[Tensor, Tensor, float]:
    if hasattr(type(layer), "get_delta_factors"):
        return layer.get_delta_factors(name)
    left, right = layer.lora_B[name].weight, layer.lora_A[name].weight
    left, right = (right.T, left.T) if layer.fan_in_fan_out else (left, right)
    return left, right, layer.scaling[name]


def _merged_by_peft(layer: Any) -> nn.Module:
    for module in layer.modules():  # PEFT merges in place.
        module._parameters.update(copy.deepcopy(module._parameters))
    with warnings.catch_warnings():  # The write is to a copy, which is stored at once.
        warnings.filterwarnings("ignore", "torchfp8: a weight that is stored")
        while _adapts(layer):
            is_on, cls = not layer.disable_adapters, type(layer)
            if hasattr(cls, "unload_and_optionally_merge_module") and not hasattr(cls, "get_param"):
                layer = layer.unload_and_optionally_merge_module(is_on, False, None)
                continue
            if is_on and not layer.merged:
                layer.merge()
            elif layer.merged and not is_on:
                layer.unmerge()
            layer = layer.base_layer
    return layer
