"""A model's tensors as an export takes them: whole, with adapters merged, one layer at a time."""

import copy
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchfp8._conversion.names import without_torch_wrappers
from torchfp8._nn.projection import is_dtensor
from torchfp8._tensor.float8_tensor import is_stored
from torchfp8._tensor.stored import stored_in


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
            with warnings.catch_warnings():  # The write is to a copy, which is stored at once.
                warnings.filterwarnings("ignore", "torchfp8: a weight that is stored")
                layer = _merged(adapted[name])
            yield from layer.state_dict(prefix=f"{name}.", keep_vars=True).items()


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
    """One that may be merged. FSDP2 refuses `deepcopy`."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        twin._parameters[name] = nn.Parameter(copy.deepcopy(_whole(parameter).detach()), False)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _whole_copy(child)
    return twin


def _merged(adapted: nn.Module) -> nn.Module:
    layer: Any = _whole_copy(adapted)
    while _adapts(layer):
        is_on = not layer.disable_adapters
        is_on_parameter = hasattr(type(layer), "get_param")  # A ParamWrapper, as of experts.
        if hasattr(type(layer), "unload_and_optionally_merge_module") and not is_on_parameter:
            layer = layer.unload_and_optionally_merge_module(is_on, False, None)
            continue
        if is_on and not layer.merged and is_on_parameter and is_stored(layer.get_param()):
            _merge_beside_bytes(layer)
        elif is_on and not layer.merged:
            layer.merge()
        elif layer.merged and not is_on:
            layer.unmerge()
        layer = layer.base_layer
    return layer


def _merge_beside_bytes(wrapper: Any) -> None:
    """As a write would, without the many copies of a whole stack that its checks take."""
    parameters, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    stored = parameters[name]
    parameters[name] = values = nn.Parameter(stored.in_high_precision(), False)
    wrapper.merge()
    if not values.equal(stored):
        stored.writes.matrix = stored.form.matrix_of(values.detach())
    parameters[name] = stored
