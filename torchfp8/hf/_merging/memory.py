"""What a deferred tensor has in the place of memory, and shares with its views."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from torchfp8.hf._merging.formula import Applied, Axes, Formula, Held, Layout, Reshaped


class Own:
    """A write gives it a new formula."""

    def __init__(self, first: Formula) -> None:
        self._formula = first

    @property
    def formula(self) -> Formula:
        return self._formula

    @formula.setter
    def formula(self, new: Formula) -> None:
        self._formula = new.in_place_of(self._formula)


class Shared:
    """An ordinary tensor's memory, which other code may still write to."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def formula(self) -> Formula:
        return Held(self._tensor.clone())

    @formula.setter
    def formula(self, new: Formula) -> None:
        self._tensor.copy_(new.values())


@dataclass
class View:
    """Reads and writes its parent's formula. Without `axes` it is a reshape."""

    parent: Memory
    parent_like: Layout
    like: Layout
    view: Callable[[Tensor], Tensor]
    axes: Axes | None
    #: A formula that reads less of the parent's than `axes` says, if there is one.
    rule: Callable[[Formula], Formula | None]

    @property
    def formula(self) -> Formula:
        parent = self.parent.formula
        if self.axes is None:
            return Reshaped(self.like, parent)
        return self.rule(parent) or Applied(self.like, self.view, (parent, self.axes))

    @formula.setter
    def formula(self, new: Formula) -> None:
        if (axes := self.axes) is None:
            self.parent.formula = Reshaped(self.parent_like, new)
            return
        view = self.view

        def written(whole: Tensor, part: Tensor) -> Tensor:
            view(whole := whole.clone()).copy_(part)
            return whole

        kept = tuple(None if to is None else dim for dim, to in enumerate(axes))
        back = tuple(axes.index(dim) if dim in axes else None for dim in range(len(new.shape)))
        operands = (self.parent.formula, kept), (new, back)
        self.parent.formula = Applied(self.parent_like, written, *operands)


Memory = Own | Shared | View
