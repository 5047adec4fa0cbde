"""Runs code so that its large tensors are formulas. A write replaces a formula, and no values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._tensor.wrapper import Wrapper
from torchfp8._torch_compat import tensor_without_memory, written_by
from torchfp8.hf._merging import formula, operators
from torchfp8.hf._merging.formula import Applied, Axes, Formula, Held, Layout, Reshaped

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

_REFUSAL = (
    "this adapter's merge needs a weight's memory, which an export does not give it. "
    "Export the result of model.merge_and_unload()."
)
_SHORT_PRODUCT = 64  # Up to this inner dimension, a product is about as quick as a copy.


@dataclass
class _Memory:
    """What a tensor shares with its views. A write gives it a new formula."""

    formula: Formula


class _Shared:
    """An ordinary tensor's memory, which other code may still write to."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def formula(self) -> Formula:
        return Held(self._tensor.clone())

    @formula.setter
    def formula(self, new: Formula) -> None:
        self._tensor.copy_(new.values())


class _View:
    """Reads and writes its parent's formula. Without `axes` it is a reshape."""

    def __init__(
        self, parent: Deferred, like: Layout, view: Callable[[Tensor], Tensor], axes: Axes | None
    ) -> None:
        self._parent, self._parent_like = parent.memory, Layout.of(parent)
        self._like, self._view, self._axes = like, view, axes

    @property
    def formula(self) -> Formula:
        if self._axes is None:
            return Reshaped(self._like, self._parent.formula)
        return Applied(self._like, self._view, (self._parent.formula, self._axes))

    @formula.setter
    def formula(self, new: Formula) -> None:
        if (axes := self._axes) is None:
            self._parent.formula = Reshaped(self._parent_like, new)
            return
        view = self._view

        def written(whole: Tensor, part: Tensor) -> Tensor:
            view(whole := whole.clone()).copy_(part)
            return whole

        kept = tuple(None if to is None else dim for dim, to in enumerate(axes))
        back = tuple(axes.index(dim) if dim in axes else None for dim in range(len(new.shape)))
        operands = (self._parent.formula, kept), (new, back)
        self._parent.formula = Applied(self._parent_like, written, *operands)


class Deferred(Wrapper):
    """An operator that has no formula runs at once, on a copy of all its values."""

    memory: _Memory | _Shared | _View
    part_names = ()

    @staticmethod
    def __new__(cls: type[Deferred], like: Layout, memory: _Memory | _Shared | _View) -> Deferred:
        tensor = tensor_without_memory(cls, *like, _REFUSAL)
        tensor.memory = memory
        return tensor

    @staticmethod
    def of(like: Layout, values: Formula) -> Deferred:
        return Deferred(like, _Memory(values))

    def in_high_precision(self) -> Tensor:
        out, own = torch.empty_like(_on_meta(self), device=self.device), self.memory.formula
        own.fill(out, own.box)
        return out

    def _on_parts(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is aten.as_strided.default:
            raise NotImplementedError(f"{func}: {_REFUSAL}")
        if func in (aten.detach.default, aten.alias.default):
            return Deferred(Layout.of(self), self.memory)
        if (func.is_view or func in operators.RESHAPES) and self is args[0]:
            return _viewed(func, args, kwargs)
        return _deferred(func, args, kwargs)

    def check_writable(self, operation: object) -> None:
        if torch.Tag.inplace_view in getattr(operation, "tags", ()):
            raise NotImplementedError(f"{operation}: {_REFUSAL}")

    def write(self, values: Tensor) -> None:
        self.memory.formula = Held(values)

    def _assign(self, value: Tensor) -> None:
        if not isinstance(value, Deferred):
            value = Deferred(Layout.of(value), _Shared(value.detach()))
        Tensor.__setattr__(self, "data", value)
        self.memory = value.memory


class Deferring(TorchDispatchMode):
    """Also defers what is large but made of small tensors, such as the product of two factors."""

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = None if types or func.is_view else _deferred(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result


def _on_meta(x: Tensor) -> Tensor:
    return Layout.of(x).on_meta()


def _viewed(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, *rest = args

    def view_at(index: int, meta: Tensor) -> Deferred:
        def view(tensor: Tensor) -> Tensor:
            return tree_leaves(func(tensor.resolve_conj(), *rest, **kwargs))[index]

        (axes,), like = operators.axes_of(func, args, [x], meta.shape), Layout.of(meta, x.device)
        return Deferred(like, _View(x, like, view, None if func in operators.RESHAPES else axes))

    metas = func(_on_meta(x), *rest, **kwargs)
    return view_at(0, metas) if isinstance(metas, Tensor) else [*starmap(view_at, enumerate(metas))]


def _deferred(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The operator's result, or None if it is better run at once."""
    operands = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    if (like := _layout_of_result(func, args, kwargs, operands)) is None:
        return None
    # Ordinary operands are copied, since they may change before the formula is computed.
    copied = sum(x.numel() for x in operands if not isinstance(x, Deferred))
    largest = max([like.shape.numel(), *(x.numel() for x in operands if isinstance(x, Deferred))])
    if largest <= max(formula.SMALL, 2 * copied):
        return None
    if func in operators.DIAGONALS:
        blocks = operators.diagonal_blocks(func, args, kwargs)
        return None if blocks is None else Deferred.of(like, operators.block_diagonal(like, blocks))
    inputs = [x.memory.formula if isinstance(x, Deferred) else Held(x.clone()) for x in operands]
    if is_product := func in operators.PRODUCTS:
        inputs = [Held(x.values()) if x.is_costly else x for x in inputs]
    axes = operators.axes_of(func, args, operands, like.shape)
    writes = bool(written_by(func, args, kwargs))
    function = partial(_called, func, tree_map_only(Tensor, lambda _: ..., args), kwargs, writes)
    result = Applied(like, function, *zip(inputs, axes, strict=True))
    result.is_costly |= is_product and operands[0].shape[-1] > _SHORT_PRODUCT
    if writes:
        args[0].memory.formula = result
        return args[0]
    tensor = Deferred.of(like, result)
    return tensor if tensor.numel() > result.band else tensor.in_high_precision()


def _layout_of_result(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Tensor]
) -> Layout | None:
    """None unless a formula can give it."""
    is_known = operators.has_axes(func) or func in operators.DIAGONALS
    if not is_known or any(isinstance(x, Tensor) for x in tree_leaves(kwargs)):
        return None
    if any(x.layout != torch.strided for x in operands):
        return None
    if any(x is not args[0] or not isinstance(x, Deferred) for x in written_by(func, args, kwargs)):
        return None
    options = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    try:
        meta = func(*tree_map_only(Tensor, _on_meta, args), **options)
    except RuntimeError:  # It needs values, or the run at once will say what is wrong.
        return None
    # A scalar may lie on the CPU beside tensors that do not.
    device = kwargs.get("device") or max(operands, key=lambda x: x.dim() > 0).device
    return Layout.of(meta, device) if isinstance(meta, Tensor) else None


def _called(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], writes: bool, *pieces: Tensor
) -> Tensor:
    """`args` has an ellipsis for each of `pieces`."""
    given = iter([pieces[0].clone(), *pieces[1:]] if writes else pieces)
    return func(*tree_map_only(type(...), lambda _: next(given), args), **kwargs)
