"""Tensors with no memory of their own, which can be read and not written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor

from torchfp8._torch_compat import tensor_without_memory, written_by

if TYPE_CHECKING:
    import numpy as np
    from torch._ops import OpOverload

Wrapper = TypeVar("Wrapper", bound="ReadOnlyTensor")
Kind = TypeVar("Kind", bound=Tensor)
# Takes an operator and its arguments. None leaves the operator to run on the values.
Handler = Callable[..., object]

_FIX = "Call .dequantize() first, or for part of a stored weight, convert_from_float8(model)."
_NO_MEMORY = f"a Float8Tensor, or a view of one, has no memory to share. {_FIX}"
# These give views, though their schemas do not say so.
_UNDECLARED_VIEWS = (torch.ops.aten.unsafe_split, torch.ops.aten.unsafe_split_with_sizes)


class ReadOnlyTensor(Tensor):
    """A subclass keeps its contents in other tensors, which `__tensor_flatten__` names."""

    @classmethod
    def _shaped_like(cls: type[Wrapper], part: Tensor, dtype: torch.dtype) -> Wrapper:
        return tensor_without_memory(cls, part.shape, part.stride(), dtype, part.device, _NO_MEMORY)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        raise NotImplementedError

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> Tensor:
        raise NotImplementedError

    def _plain(self) -> Tensor:
        """The values, to be read, outside autograd."""
        raise NotImplementedError

    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.__tensor_flatten__()[0]}

    def __setitem__(self, index: object, value: object) -> NoReturn:
        refuse_write("item assignment")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write("assigning .data")

    def data_ptr(self) -> int:
        """Zero, by which torch knows a tensor that has no memory."""
        return 0

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(_NO_MEMORY)

    def share_memory_(self: Wrapper) -> Wrapper:
        for part in self._parts().values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts().values())

    def tolist(self) -> Any:
        return self.detach().dequantize().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = force  # Without `force`, the caller expects shared memory.
        return array

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if spec else repr(self)


class DequantizedView(ReadOnlyTensor):
    """A view of a Float8Tensor that cuts through its tiles, and so holds a copy of the values.

    A write to an ordinary tensor in its place would never reach the Float8Tensor.
    """

    elements: Tensor

    @staticmethod
    def __new__(cls: type[DequantizedView], elements: Tensor) -> DequantizedView:
        view = cls._shaped_like(elements, elements.dtype)
        view.elements = elements
        return view

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return run(func, args, kwargs or {}, None)

    def _plain(self) -> Tensor:
        return self.elements

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.to(dtype or self.dtype, copy=True)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().dequantize().requires_grad_(self.requires_grad)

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


def run(
    func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], handler: Handler | None
) -> Any:
    """Runs an operator that has a read-only tensor among its arguments."""
    if any(isinstance(each, ReadOnlyTensor) for each in written_by(func, args, kwargs)):
        refuse_write(str(func))
    is_view = func.is_view or func.overloadpacket in _UNDECLARED_VIEWS
    result = None if handler is None else handler(func, *args, **kwargs)
    if result is None:
        # Under inference_mode, composites such as linear and reshape arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        named = {name: _unwrapped(value) for name, value in kwargs.items()}
        result = func(*_unwrapped(args), **named)
        if is_view:
            result = map_tensors(Tensor, DequantizedView, result)
    if is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        # A view shares its base's version counter, which an inference tensor cannot hold.
        with torch.inference_mode(False):
            result = map_tensors(ReadOnlyTensor, _rewrapped, result)
    return result


def map_tensors(kind: type[Kind], function: Callable[[Kind], Tensor], value: object) -> Any:
    """Applies `function` to the tensors of one kind in an operator's arguments or results."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map_tensors(kind, function, each) for each in value)
    return function(value) if isinstance(value, kind) else value


def refuse_write(operation: str) -> NoReturn:
    raise RuntimeError(
        f"{operation} would write into a Float8Tensor, which is read-only, as its views are. {_FIX}"
    )


def _unwrapped(value: object) -> Any:
    return map_tensors(ReadOnlyTensor, lambda x: x._plain(), value)


def _rewrapped(x: ReadOnlyTensor) -> Tensor:
    return x.__tensor_unflatten__(x._parts(), x.__tensor_flatten__()[1], x.shape, x.stride())
