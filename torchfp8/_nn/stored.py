"""What a module does for its weights that are stored in FP8, beside multiplying them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._nn.projection import is_dtensor
from torchfp8._tensor.entry import Entry
from torchfp8._tensor.float8_tensor import Float8Tensor, is_stored
from torchfp8._tensor.stored import store, stored_in, stored_like


class StoresWeights(nn.Module):
    """Its state dictionary holds plain tensors, and its stored weights stay stored."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, parameter, stored in stored_parameters(self):
                destination[prefix + name] = _entry_for(parameter, stored)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # As the last hook, it runs after those that rename keys, and after FSDP2 has resharded.
        with self.register_load_state_dict_pre_hook(_store_entries):
            super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # torch would swap them, which fails once a graph or a compiler has seen them.
        whole = {name: x for name, x, stored in stored_parameters(self) if x is stored}
        moved = {name: _applied(fn, x) for name, x in whole.items()}
        try:
            self._parameters.update(dict.fromkeys(whole))
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(whole)  # type: ignore[arg-type]
        for name, value in moved.items():
            if value is not whole[name]:
                replace_frozen(self, name, value)
        return self


def stored_parameters(module: nn.Module) -> list[tuple[str, Tensor, Float8Tensor]]:
    """Each one's name, the parameter, and the stored weight or shard that it is or holds."""
    own = module.named_parameters(recurse=False)
    return [(name, x, stored) for name, x in own if (stored := stored_in(x)) is not None]


def replace_frozen(module: nn.Module, name: str, value: Tensor) -> None:
    """Keeps the parameter's object where torch can, so that no optimizer holds on to the old."""
    old, new = module.get_parameter(name), nn.Parameter(value, requires_grad=False)
    own = (*getattr(old, "part_names", ()), "part_names", "form", "kind", "writes", "_is_param")
    vars(new).update({key: x for key, x in vars(old).items() if key not in own})
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        setattr(module, name, new)


def _applied(fn: Callable[[Tensor], Tensor], weight: Any) -> Tensor:
    with torch.no_grad():
        result = fn(weight)
    if is_stored(result) or result.dtype != weight.dtype:
        return result
    return store(result, weight.form)  # This is to_empty.


def _store_entries(module: nn.Module, entries: dict[str, Any], prefix: str, *_: object) -> None:
    """torch hands each module a copy of the dictionary, and reports entries that do not fit."""
    for name, parameter, stored in stored_parameters(module):
        entry = entries.get(prefix + name)
        if isinstance(entry, Tensor) and entry.shape == parameter.shape:
            entries[prefix + name] = _to_load(parameter, stored, entry)


def _entry_for(parameter: Tensor, stored: Any) -> Tensor:
    """It is on the CPU, since PEFT takes the whole dictionary to save an adapter."""
    if is_dtensor(parameter):
        return stored.entry_for(parameter)
    weight = stored.detach()  # Conversion may swap the parameter.
    return Entry.of(
        lambda: weight.in_high_precision().to("meta" if weight.is_meta else "cpu"),
        lambda values: weight.copy_(stored_like(weight, values)),
    )


def _to_load(parameter: Tensor, stored: Any, values: Tensor) -> Tensor:
    if is_dtensor(parameter):
        return stored.holding(parameter, values)
    return stored_like(stored, values)
