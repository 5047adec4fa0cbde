"""How a tensor's values follow from others', so that a part of it takes only parts of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

#: A range of indexes for each dimension.
Box = tuple[range, ...]
#: For each dimension of an operand, the result's dimension that runs along it. None if every
#: element of the result may need all of it.
Axes = tuple[int | None, ...]

BANDS = 64
SMALL = 2**16  # A tensor of this many elements is not worth cutting.


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor, device: torch.device | None = None) -> Layout:
        return Layout(x.shape, x.stride(), x.dtype, device or x.device)

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


class Formula:
    """Its values never change, nor do the tensors that it reads."""

    def __init__(
        self, like: Layout, operands: Sequence[tuple[Formula, Axes]], cuts: Iterable[int] = ()
    ) -> None:
        """`_computed` must take a part of each dimension in `cuts` or in an operand's axes."""
        self.like, self.shape, self.dtype, self.device = like, like.shape, like.dtype, like.device
        self.box: Box = tuple(map(range, self.shape))
        #: For each such dimension, the elements here and upstream that a cut along it divides.
        self.cuts: dict[int, float] = dict.fromkeys(cuts, self.shape.numel())
        for x, axes in operands:
            for own, dim in enumerate(axes):
                if dim is not None:
                    # Before a reshape, the dimension may be too short for all of the halvings.
                    share = _halvings(x.shape[own]) / max(_halvings(self.shape[dim]), 1)
                    upstream = min(share, 1) * x.cuts.get(own, 0)
                    self.cuts[dim] = self.cuts.get(dim, self.shape.numel()) + upstream
        inputs = [x for x, _ in operands]
        #: How many products lie between a base weight and this. -inf if it reads no such weight.
        self.weight_depth: float = max([-math.inf, *(x.weight_depth for x in inputs)])
        #: The most elements to compute at once.
        self.band: int = max(SMALL, like.shape.numel() // BANDS, *(x.band for x in inputs))
        #: Whether it is too slow to compute again for each band of a product.
        self.is_costly: bool = any(x.is_costly for x in inputs)
        #: The cuts that divide all such work upstream. Any other cut repeats it.
        self.strips: set[int] = set(self.cuts)
        #: For each formula that reads this one, whether it may read a piece twice.
        self._readers: WeakKeyDictionary[Formula, bool] = WeakKeyDictionary()
        for x, axes in operands:
            x._readers[self] = self in x._readers or any(dim not in axes for dim in self.cuts)
            if x.is_costly:
                self.strips &= {axes[own] for own in x.strips}
        self._last: tuple[Box, Tensor] | None = None

    def _computed(self, box: Box) -> Tensor:
        raise NotImplementedError

    def _dims_to_cut(self, box: Box) -> list[int]:
        return list(self.cuts) if size_of(box) > self.band else []

    def values(self, box: Box | None = None) -> Tensor:
        """A new tensor."""
        if box is None and self.weight_depth > 0:
            # Kept weights upstream are computed before this takes memory, so two are held at most.
            self.piece(tuple(x[:1] for x in self.box))
        box = box or self.box
        out = torch.empty([len(x) for x in box], dtype=self.dtype, device=self.device)
        self.fill(out, box)
        return out

    def in_place_of(self, old: Formula) -> Formula:
        """A multiplied weight is kept whole, or each further adapter would multiply the work."""
        return Kept(self) if old.weight_depth == 0 and self.weight_depth > 0 else self

    def piece(self, box: Box) -> Tensor:
        """Read-only. It is kept if it may be read again."""
        wide = tuple(x if dim in self.cuts else self.box[dim] for dim, x in enumerate(box))
        if self._last is not None and self._last[0] == wide:
            return part_of(self._last[1], wide, box)
        self._last = None
        values = self._computed(wide) if self._dim_to_cut(wide) is None else self.values(wide)
        if wide != box or len(self._readers) > 1 or any(self._readers.values()):
            self._last = wide, values
        return part_of(values, wide, box)

    def _dim_to_cut(self, box: Box) -> int | None:
        dims = sorted(dim for dim in self._dims_to_cut(box) if len(box[dim]) > 1)
        return max(dims, key=lambda dim: (dim in self.strips, self.cuts[dim]), default=None)

    def fill(self, out: Tensor, box: Box) -> None:
        if (dim := self._dim_to_cut(box)) is None:
            out.copy_(self.piece(box))
            return
        middle = len(box[dim]) // 2
        for half in (box[dim][:middle], box[dim][middle:]):
            own = (*box[:dim], half, *box[dim + 1 :])
            self.fill(part_of(out, box, own), own)


class Held(Formula):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(Layout.of(tensor), ())
        self.tensor = tensor

    def _computed(self, box: Box) -> Tensor:
        return self.tensor


class Kept(Formula):
    """Computed whole when it is first read. It then lets go of what it was computed from."""

    def __init__(self, source: Formula) -> None:
        super().__init__(source.like, ())
        self.source, self.weight_depth = source, 0

    def _computed(self, box: Box) -> Tensor:
        if not isinstance(self.source, Held):
            self.source = Held(self.source.values())
        return self.source.tensor


class Applied(Formula):
    """A function of its operands, which gives a box of the result from the boxes along it."""

    def __init__(
        self, like: Layout, function: Callable[..., Tensor], *operands: tuple[Formula, Axes]
    ) -> None:
        super().__init__(like, operands)
        self._function, self._operands = function, operands

    def _computed(self, box: Box) -> Tensor:
        return self._function(*(x.piece(box_along(x, axes, box)) for x, axes in self._operands))

    def _dims_to_cut(self, box: Box) -> list[int]:
        """A band of a product's rows needs all of its right operand, so its columns are cut too."""
        large = [axes for x, axes in self._operands if size_of(box_along(x, axes, box)) > self.band]
        return super()._dims_to_cut(box) + [x for axes in large for x in axes if x is not None]


class Located(Formula):
    """A function of the box itself, which reads what it needs of `source`."""

    def __init__(
        self,
        like: Layout,
        function: Callable[[Box], Tensor],
        source: Formula | None = None,
        axes: Axes | None = None,
        cuts: Iterable[int] | None = None,
    ) -> None:
        every = tuple(range(len(like.shape)))
        operands = [(source, every if axes is None else axes)] if source else []
        super().__init__(like, operands, cuts or every)
        self._function = function

    def _computed(self, box: Box) -> Tensor:
        return self._function(box)


class Reshaped(Formula):
    def __init__(self, like: Layout, source: Formula) -> None:
        # A dimension can be cut if one of the source's has as many elements before it.
        starts = {math.prod(source.shape[:dim]): dim for dim in range(len(source.shape))}
        before = {dim: math.prod(like.shape[:dim]) for dim, n in enumerate(like.shape) if n > 1}
        self._dims = {dim: starts[count] for dim, count in before.items() if count in starts}
        along = {source_dim: dim for dim, source_dim in self._dims.items()}
        super().__init__(like, [(source, tuple(map(along.get, range(len(source.shape)))))])
        self._source = source
        if any(source.shape[own] < min(like.shape[dim], BANDS) for own, dim in along.items()):
            source._readers[self] = True  # Several bands need one piece.

    def _computed(self, box: Box) -> Tensor:
        # Each of `_dims` starts a run of dimensions with as many elements in both shapes.
        runs = _runs(self.shape, self._dims), _runs(self._source.shape, self._dims.values())
        needed, wanted, covered = list(self._source.box), [], []
        for (dim, source_dim), step, source_step in zip(self._dims.items(), *runs, strict=True):
            wanted.append(flat := range(box[dim].start * step, box[dim].stop * step))
            first, end = flat.start // source_step, -(-flat.stop // source_step)
            needed[source_dim] = range(first, end)
            covered.append(range(first * source_step, end * source_step))
        values = self._source.piece(tuple(needed)).reshape([len(x) for x in covered])
        return part_of(values, covered, wanted).reshape([len(x) for x in box])


def _halvings(size: int) -> int:
    return (min(size, BANDS) - 1).bit_length()


def _runs(shape: Sequence[int], firsts: Iterable[int]) -> list[int]:
    """For each run of dimensions, the elements in one index of its first."""
    return [math.prod(shape[dim + 1 : end]) for dim, end in pairwise([*firsts, len(shape)])]


def is_large(x: Tensor) -> bool:
    return x.numel() > SMALL and x.layout == torch.strided


def box_along(operand: Formula, axes: Axes, box: Box) -> Box:
    pairs = zip(operand.box, axes, strict=True)
    return tuple(whole if dim is None else box[dim] for whole, dim in pairs)


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def part_of(tensor: Tensor, whole: Sequence[range], part: Sequence[range]) -> Tensor:
    """A view, of a tensor that holds the box `whole`."""
    pairs = zip(whole, part, strict=True)
    return tensor[tuple(slice(x.start - of.start, x.stop - of.start) for of, x in pairs)]
