"""A stored weight's entry in a state dictionary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class Entry(Tensor):
    """A dequantized copy, with memory of its own, which passes a write on to the weight.

    Any other entry is the parameter's own memory, and `dcp.load` relies on that. Views of it are
    entries too. Whatever else is made of it is an ordinary tensor, as is its pickle.
    """

    after_write: Callable[[], object]

    @staticmethod
    def of(make: Callable[[], Tensor], load: Callable[[Tensor], object]) -> "Entry":
        """`load` is given all of the values after each write."""
        with torch.inference_mode(False):  # So that it counts its writes.
            values = make()
            return _entry(values, lambda: load(values))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        entries = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Entry)]

        def as_view(result: Tensor) -> Tensor:
            if type(result) is Tensor and result.layout == torch.strided:
                for each in entries:
                    if result.untyped_storage() is each.untyped_storage():
                        return _entry(result, each.after_write)
            return result

        with torch._C.DisableTorchFunctionSubclass():
            counted = [(x, x._version) for x in entries if not x.is_inference()]
            result = func(*args, **kwargs or {})
            for each, version in counted:
                if each._version != version:
                    each.after_write()
            return tree_map_only(Tensor, as_view, result)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "_is_param":
            super().__setattr__(name, value)
            return
        # nn.Parameter marks a subclass so. Another model's training must not reach the weight.
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain().clone()


def _entry(values: Tensor, after_write: Callable[[], object]) -> Entry:
    entry = values.as_subclass(Entry)
    entry.after_write = after_write
    return entry
