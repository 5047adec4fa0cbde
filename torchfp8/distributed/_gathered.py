"""Tensors that look like high precision to autograd, but were gathered as FP8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_ALIASES = (aten.detach.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


class Gathered(Tensor):
    """Read-only. FP8 layers take its parts as they are; other operators get its values.

    A subclass names its parts, which become attributes, and describes them with a hashable layout.
    """

    layout_of_parts: Any
    part_names: tuple[str, ...]

    @staticmethod
    def __new__(
        cls: type[Gathered], parts: dict[str, Tensor], layout: Any, shape: Sequence[int], dtype: Any
    ) -> Any:
        device = next(iter(parts.values())).device
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(tensor).update(parts, part_names=tuple(parts), layout_of_parts=layout)
        return tensor

    def values_in_high_precision(self) -> Tensor:
        raise NotImplementedError

    def keeps_parts_as(self, shape: torch.Size) -> bool:
        return shape == self.shape

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shape = _shape_of_view(func, args)
        if shape is not None and args[0].keeps_parts_as(shape):
            x = args[0]
            parts = {name: getattr(x, name) for name in x.part_names}
            return type(x)(parts, x.layout_of_parts, shape, x.dtype)
        if any(isinstance(target, Gathered) for target in written_by(func, args, kwargs)):
            raise RuntimeError(
                f"{func} writes to a tensor that was gathered as FP8, which is read-only. Call "
                "reshard() before changing a weight, or clone() an activation."
            )
        args, kwargs = tree_map_only(Gathered, values_of, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, torch.dtype]]:
        return list(self.part_names), (self.layout_of_parts, self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: tuple[Any, torch.dtype], size: Any, stride: Any
    ) -> Gathered:
        return cls(parts, context[0], size, context[1])


def values_of(x: Tensor) -> Tensor:
    return x.values_in_high_precision() if isinstance(x, Gathered) else x


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an operator writes to."""
    targets: list[Any] = []
    if func._schema.is_mutable:
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                targets += value if isinstance(value, (list, tuple)) else [value]
    return targets


def _shape_of_view(func: Any, args: tuple[Any, ...]) -> torch.Size | None:
    """The result's shape, if `func` keeps all elements in their order."""
    if func in _ALIASES:
        return args[0].shape
    if func in _RESHAPES:
        return torch.Size(torch._prims_common.infer_size(args[1], args[0].numel()))
    if func is aten.as_strided.default:
        x, size, stride, *offset = args
        if x.shape == tuple(size) and x.stride() == tuple(stride) and not any(offset):
            return x.shape
    return None
