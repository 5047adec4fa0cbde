"""Gathers an activation or a gradient as FP8, from ranks that each hold some of its tokens."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling, parse_scaling
from torchfp8._tensor.float8_tensor import matrix_shape
from torchfp8._tensor.layout import ceil_div
from torchfp8.distributed import _casts, _wire
from torchfp8.distributed._casts import INPUT, Amaxes, Casts, Cut, Cuts, Fp8, Wanted
from torchfp8.distributed._collectives import Groups, gather_bytes, groups_of, reduce_amax
from torchfp8.distributed._gathered import Gathered
from torchfp8.distributed._wire import Division, Wire


class GatheredActivation(Gathered):
    """A layer's input in the orientations that its recipe needs."""

    layout_of_parts: Wanted
    rows: Tensor
    rows_scale: Tensor
    columns: Tensor
    columns_scale: Tensor

    def casts(self) -> Casts:
        rows, columns = self.layout_of_parts
        return Casts(
            Fp8(self.rows, self.rows_scale, rows.text) if rows else None,
            Fp8(self.columns, self.columns_scale, columns.text) if columns else None,
            getattr(self, "measured", None),
        )

    def keeps_parts_as(self, shape: torch.Size) -> bool:
        return shape[-1:] == self.shape[-1:]

    def values_in_high_precision(self) -> Tensor:
        rows, columns = matrix_shape(self.shape)
        values = ops._dequantize(*self.casts().rows, self.dtype)  # type: ignore[misc]
        return values[:rows, :columns].reshape(self.shape).contiguous()


def has_divided_tokens(x: DTensor) -> bool:
    placements = x.placements
    return len(placements) == 1 and any(placements[0].is_shard(dim) for dim in range(x.ndim - 1))


def gather_casts(x: DTensor, wanted: Wanted, step: Tensor | None, operand: int) -> Casts:
    """What `cast` would give for all of `x`, byte for byte, with one all-gather."""
    if wanted.transposes_exactly:
        casts = gather_casts(x, Wanted(wanted.rows), step, operand)
        assert casts.rows is not None and wanted.rows is not None  # noqa: PT018
        return casts._replace(
            columns=_casts.transpose(casts.rows, wanted.rows, *matrix_shape(x.shape))
        )
    mesh, dim = x.device_mesh, x.placements[0].dim  # type: ignore[attr-defined]
    groups, rank, ranks = groups_of(mesh, [0]), mesh.get_local_rank(), mesh.size()
    inner, local = math.prod(x.shape[dim + 1 : -1]), x._local_tensor
    chunk = ceil_div(x.shape[dim], ranks) * inner
    division = Division(math.prod(x.shape[:dim]), x.shape[dim] * inner, chunk, ranks, x.shape[-1])
    local = local.reshape(division.outer, local.shape[dim] * inner, division.width)
    local = division.padded(local)

    sides = [(scaling, bool(turned)) for turned, scaling in enumerate(wanted) if scaling]
    split = {turned: _splits_tiles(division, scaling, turned) for scaling, turned in sides}
    intact = Wanted(*(None if split.get(bool(i)) else scaling for i, scaling in enumerate(wanted)))
    amaxes = _casts.measure(local, intact, Cuts(rows=Cut(groups)), step, operand)
    casts = _casts.cast(local, intact, amaxes, records=step is not None)

    wires, scales, pieces = [], [], []
    for scaling, turned in sides:
        is_own = not split[turned] and _wire.rows_in_tile(scaling, turned) != 0
        wire = Wire(division, scaling, turned, carries_scales=is_own)
        quantized: Any = casts[turned]
        if split[turned]:
            quantized = _cast_in_place_of_whole(local, wire, rank, groups)
            pieces.append(wire.encode_part(quantized, rank))
        else:
            pieces += wire.encode(quantized)
        wires.append(wire)
        scales.append(None if is_own else quantized.scale)
    payloads = gather_bytes(_wire.concatenated(pieces), ranks, mesh.get_group().group_name)
    parts = payloads.split([wire.size for wire in wires], dim=1)
    decoded = {
        wire.transposed: wire.decode(part, scale)
        for wire, part, scale in zip(wires, parts, scales, strict=True)
    }
    return Casts(decoded.get(False), decoded.get(True), casts.measured)


def _splits_tiles(division: Division, scaling: Scaling, transposed: bool) -> bool:
    side = _wire.rows_in_tile(scaling, transposed)
    return side > 1 and bool(division.chunk % side or division.length % side)


def _cast_in_place_of_whole(local: Tensor, wire: Wire, rank: int, groups: Groups) -> Fp8:
    """Quantizes the whole matrix with zeros for other ranks' tokens, but with the true amaxes."""
    _, length, chunk, ranks, width = wire.division
    whole = functional.pad(local, (0, 0, rank * chunk, (ranks - rank - 1) * chunk))[:, :length]
    matrix = whole.reshape(-1, width)
    matrix = matrix.t() if wire.transposed else matrix
    amax = reduce_amax(ops.amax(matrix, wire.scaling.tile), groups)
    return _casts.cast(matrix, Wanted(wire.scaling), Amaxes(amax)).rows  # type: ignore[return-value]


class _GatherInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, wanted: Wanted, step: Tensor | None) -> DTensor:
        ctx.placements = x.placements
        casts, parts = gather_casts(x, wanted, step, INPUT), {}
        for name, operand in (("rows", casts.rows), ("columns", casts.columns)):
            if operand is not None:
                parts.update({name: operand.data, f"{name}_scale": operand.scale})
        if casts.measured is not None:
            parts["measured"] = casts.measured
        local = GatheredActivation(parts, wanted, x.shape, x.dtype)
        return DTensor.from_local(local, x.device_mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None]:
        return grad.redistribute(placements=ctx.placements), None, None


@torch.compiler.allow_in_graph
def gather_input(x: DTensor, rows: str, columns: str | None, step: Tensor | None) -> DTensor:
    """Replicates `x` as FP8. Its gradient comes back in high precision."""
    wanted = Wanted(parse_scaling(rows), parse_scaling(columns) if columns else None)
    return _GatherInput.apply(x, wanted, step)
