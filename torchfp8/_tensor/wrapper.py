"""Tensors with no memory of their own, and how an operator runs on their values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._torch_compat import tensor_without_memory, written_by

if TYPE_CHECKING:
    import numpy as np
    from torch._ops import OpOverload

Self = TypeVar("Self", bound="Wrapper")

_FIX = "Call .dequantize() first, or for part of a stored weight, convert_from_float8(model)."
NO_MEMORY = f"a Float8Tensor, or a view of one, has no memory to share. {_FIX}"
# These give views, though their schemas do not say so.
_UNDECLARED_VIEWS = (torch.ops.aten.unsafe_split, torch.ops.aten.unsafe_split_with_sizes)


class Wrapper(Tensor):
    """Keeps its contents in the tensors that `part_names` names. It is read-only by default."""

    part_names: tuple[str, ...]

    def in_high_precision(self) -> Tensor:
        """The values, outside autograd."""
        raise NotImplementedError

    def parts(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in self.part_names}

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that needs no values, else None."""

    def _partial_view(self, values: Tensor) -> Tensor:
        return DequantizedView(values)

    def check_writable(self, operation: object) -> None:
        raise RuntimeError(
            f"{operation} would write into a Float8Tensor, which is read-only, as its views are. "
            + _FIX
        )

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    def _assign(self, value: Tensor) -> None:
        self.check_writable("assigning .data")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, composites such as linear and reshape arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Wrapper))
        is_view = func.is_view or func.overloadpacket in _UNDECLARED_VIEWS
        targets = [x for x in written_by(func, args, kwargs) if isinstance(x, Wrapper)]
        for target in targets:
            target.check_writable(func)
        with _mode_for_views_of(first) if is_view else nullcontext():
            if (result := first._on_parts(func, args, kwargs)) is not None:
                return result
            result = _on_values(func, args, kwargs, targets)
            return tree_map_only(Tensor, first._partial_view, result) if is_view else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self._assign(value)
        elif name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def data_ptr(self) -> int:
        """Zero, by which torch knows a tensor that has no memory."""
        return 0

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(NO_MEMORY)

    def share_memory_(self: Self) -> Self:
        for part in self.parts().values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts().values())

    def tolist(self) -> Any:
        return self.in_high_precision().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = force  # Without `force`, the caller expects shared memory.
        return array

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else repr(self)


class DequantizedView(Wrapper):
    """A view of a Float8Tensor that cuts through its tiles, and so holds a copy of the values.

    A write to an ordinary tensor in its place would never reach the Float8Tensor.
    """

    elements: Tensor
    part_names = ("elements",)

    @staticmethod
    def __new__(cls: type[DequantizedView], elements: Tensor) -> DequantizedView:
        layout = elements.shape, elements.stride(), elements.dtype, elements.device
        view = tensor_without_memory(cls, *layout, NO_MEMORY)
        view.elements = elements
        return view

    def in_high_precision(self) -> Tensor:
        return self.elements

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.to(dtype or self.dtype, copy=True)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.elements.clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DequantizedView({self.elements})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["elements"], None

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: None, size: Sequence[int], stride: Sequence[int]
    ) -> DequantizedView:
        return DequantizedView(parts["elements"])


def values_of(x: Tensor) -> Tensor:
    return x.in_high_precision() if isinstance(x, Wrapper) else x


def _mode_for_views_of(base: Tensor) -> AbstractContextManager[object]:
    """A view shares its base's version counter, which an inference tensor cannot hold."""
    needs_counter = torch.is_inference_mode_enabled() and not base.is_inference()
    return torch.inference_mode(False) if needs_counter else nullcontext()


def _on_values(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Wrapper]
) -> Any:
    """Then gives each of `targets` what the operator wrote to its values."""
    written = {id(x): x.in_high_precision() for x in targets}
    args, kwargs = tree_map_only(
        Wrapper, lambda x: written[id(x)] if id(x) in written else values_of(x), (args, kwargs)
    )
    result = func(*args, **kwargs)
    if not targets:
        return result
    if func.namespace == "c10d":  # As in DDP's first broadcast. Its last result is the work.
        (result[-1] if isinstance(result, tuple) else result).wait()
    for target in targets:
        target.write(written[id(target)])
    owners = {id(written[id(x)]): x for x in targets}
    return tree_map_only(Tensor, lambda x: owners.get(id(x), x), result)
