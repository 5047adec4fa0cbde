"""Runs code so that its large tensors are formulas. A write replaces a formula, and no values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchfp8._tensor.wrapper import Wrapper
from torchfp8._torch_compat import tensor_without_memory, written_by
from torchfp8.hf._merging import formula, located, operators
from torchfp8.hf._merging.formula import Applied, Formula, Held, Layout
from torchfp8.hf._merging.memory import Memory, Own, Shared, View

if TYPE_CHECKING:
    from torch._ops import OpOverload

aten = torch.ops.aten

_REFUSAL = (
    "this adapter's merge needs a weight's memory, which an export does not give it. "
    "Export the result of model.merge_and_unload()."
)


class Deferred(Wrapper):
    """An operator that has no formula runs at once, on a copy of all its values."""

    memory: Memory
    part_names = ()

    @staticmethod
    def __new__(cls: type[Deferred], like: Layout, memory: Memory) -> Deferred:
        tensor = tensor_without_memory(cls, *like, _REFUSAL)
        tensor.memory = memory
        return tensor

    @staticmethod
    def of(like: Layout, values: Formula) -> Deferred:
        return Deferred(like, Own(values))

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
            value = Deferred(Layout.of(value), Shared(value.detach()))
        elif isinstance(value.memory, Own) and isinstance(self.memory, Own):
            value.memory.formula = value.memory.formula.in_place_of(self.memory.formula)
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

        def rule(parent: Formula) -> Formula | None:
            return _located(func, like, parent, *rest)

        own_axes = None if func in operators.RESHAPES else axes
        return Deferred(like, View(x.memory, Layout.of(x), like, view, own_axes, rule))

    metas = func(_on_meta(x), *rest, **kwargs)
    return view_at(0, metas) if isinstance(metas, Tensor) else [*starmap(view_at, enumerate(metas))]


def _located(func: OpOverload, like: Layout, *args: Any) -> Formula | None:
    return located.RULES[func](like, *args) if func in located.RULES else None


def _deferred(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The operator's result, or None if it is better run at once."""
    if func is aten._to_dense.default and len(args) == 1:
        return _densified(args[0])
    if func is aten.add_.Tensor and isinstance(args[1], Tensor) and args[0].shape == args[1].shape:
        args = args[0], args[1] if (dense := _densified(args[1])) is None else dense
    operands = _tensors_in(args)
    if (like := _layout_of_result(func, args, kwargs, operands)) is None:
        return None
    # Ordinary operands are copied, since they may change before the formula is computed.
    copied = sum(_unexpanded(x).numel() for x in operands if not isinstance(x, Deferred))
    largest = max([like.shape.numel(), *(x.numel() for x in operands if isinstance(x, Deferred))])
    if largest <= max(formula.SMALL, 2 * copied):
        return None
    formulas = tree_map_only(Tensor, _formula_of, args)
    if (result := _located(func, like, *formulas)) is None:
        if not operators.has_axes(func):
            return None
        inputs = [x for x in tree_leaves(formulas) if isinstance(x, Formula)]
        applied = partial(_applied, func, args, kwargs, like)
        for index in reversed(range(len(inputs))):
            if inputs[index].is_costly and not applied(inputs).strips:  # Any cut would repeat it.
                inputs[index] = Held(inputs[index].values())
        result = applied(inputs)
    if written_by(func, args, kwargs):
        args[0].memory.formula = result
        return args[0]
    tensor = Deferred.of(like, result)
    return tensor if tensor.numel() > result.band else tensor.in_high_precision()


def _applied(
    func: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    like: Layout,
    inputs: list[Formula],
) -> Formula:
    if func in operators.PRODUCTS:
        return operators.Product(like, func, *inputs)
    axes = operators.axes_of(func, args, _tensors_in(args), like.shape)
    writes = bool(written_by(func, args, kwargs))
    function = partial(_called, func, tree_map_only(Tensor, lambda _: ..., args), kwargs, writes)
    return Applied(like, function, *zip(inputs, axes, strict=True))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _densified(x: Tensor) -> Deferred | None:
    if x.layout == torch.strided or x.numel() <= formula.SMALL:
        return None
    like = Layout.of(torch.empty(x.shape, dtype=x.dtype, device="meta"), x.device)
    return None if (values := located.densified(x, like)) is None else Deferred.of(like, values)


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _formula_of(x: Tensor) -> Formula:
    if isinstance(x, Deferred):
        return x.memory.formula
    return Held(_unexpanded(x).clone().expand_as(x))


def _layout_of_result(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Tensor]
) -> Layout | None:
    """None unless a formula can give it."""
    is_known = operators.has_axes(func) or func in located.RULES
    if not is_known or _tensors_in(kwargs):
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
