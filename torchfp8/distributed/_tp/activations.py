"""Gathers an activation or a gradient as FP8, from ranks that each hold some of its tokens."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from torchfp8._native import ops
from torchfp8._scaling import Scaling
from torchfp8._tensor.layout import ceil_div
from torchfp8._tensor.operand import INPUT, CastSpec, Operand, OperandTensor, casts_for, parts_of
from torchfp8.distributed import _casts, _wire
from torchfp8.distributed._casts import Cut, Cuts
from torchfp8.distributed._collectives import Groups, gather_bytes, groups_of, reduce_amax
from torchfp8.distributed._wire import Division, PayloadLayout


def has_divided_tokens(x: DTensor) -> bool:
    placements = x.placements
    return len(placements) == 1 and any(placements[0].is_shard(dim) for dim in range(x.ndim - 1))


def gather_casts(x: DTensor, spec: CastSpec, delayed_amaxes: Tensor | None, role: int) -> Operand:
    """What `cast` would give for all of `x`, byte for byte, with one all-gather."""
    if spec.rowwise is not None and spec.transposes_exactly:
        rowwise = gather_casts(x, CastSpec(spec.rowwise), delayed_amaxes, role)
        data, scale = ops._transpose(*rowwise[:2], spec.rowwise.text)
        return rowwise._replace(colwise_data=data, colwise_scale=scale)
    mesh, dim = x.device_mesh, x.placements[0].dim  # type: ignore[attr-defined]
    groups, rank, ranks = groups_of(mesh, [0]), mesh.get_local_rank(), mesh.size()
    inner, local = math.prod(x.shape[dim + 1 : -1]), x._local_tensor
    chunk = ceil_div(x.shape[dim], ranks) * inner
    division = Division(math.prod(x.shape[:dim]), x.shape[dim] * inner, chunk, ranks, x.shape[-1])
    local = local.reshape(division.outer, local.shape[dim] * inner, division.width)
    local = division.padded(local)

    sides = [(scaling, bool(turned)) for turned, scaling in enumerate(spec) if scaling]
    split = {turned: _splits_tiles(division, scaling, turned) for scaling, turned in sides}
    intact = CastSpec(*(None if split.get(bool(i)) else scaling for i, scaling in enumerate(spec)))
    amaxes = _casts.measure(local, intact, Cuts(rows=Cut(groups)), delayed_amaxes, role)
    casts = _casts.cast(local, intact, amaxes, records=delayed_amaxes is not None)

    layouts, scales, pieces = [], [], []
    for scaling, turned in sides:
        is_own = not split[turned] and _wire.rows_in_tile(scaling, turned) != 0
        layout = PayloadLayout(division, scaling, turned, carries_scales=is_own)
        scale = casts.colwise_scale if turned else casts.rowwise_scale
        if split[turned]:
            data, scale = _cast_in_place_of_whole(local, layout, rank, groups)
            pieces.append(layout.encode_part(data, rank))
        else:
            pieces += layout.encode(casts)
        layouts.append(layout)
        scales.append(None if is_own else scale)
    payloads = gather_bytes(_wire.concatenated(pieces), ranks, mesh.get_group().group_name)
    parts = payloads.split([layout.size for layout in layouts], dim=1)
    decoded = {
        layout.transposed: layout.decode(part, scale)
        for layout, part, scale in zip(layouts, parts, scales, strict=True)
    }
    both: list[Any] = [x for turned in (False, True) for x in decoded.get(turned, (None, None))]
    return Operand(*both)._replace(block_amax=casts.block_amax)


def _splits_tiles(division: Division, scaling: Scaling, transposed: bool) -> bool:
    side = _wire.rows_in_tile(scaling, transposed)
    return side > 1 and bool(division.chunk % side or division.length % side)


def _cast_in_place_of_whole(
    local: Tensor, layout: PayloadLayout, rank: int, groups: Groups
) -> tuple[Tensor, Tensor]:
    """Quantizes the whole matrix with zeros for other ranks' tokens, but with the true amaxes."""
    _, length, chunk, ranks, width = layout.division
    whole = functional.pad(local, (0, 0, rank * chunk, (ranks - rank - 1) * chunk))[:, :length]
    matrix = whole.reshape(-1, width)
    matrix = matrix.t() if layout.transposed else matrix
    amax = reduce_amax(ops.amax(matrix, layout.scaling.tile), groups)
    return ops.quantize(matrix, layout.scaling.text, None, amax)[:2]


class _GatherInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, spec: CastSpec, delayed_amaxes: Tensor | None) -> DTensor:
        ctx.placements = x.placements
        parts = parts_of(gather_casts(x, spec, delayed_amaxes, INPUT))
        local = OperandTensor(parts, spec, x.shape, x.dtype)
        return DTensor.from_local(local, x.device_mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None]:
        return grad.redistribute(placements=ctx.placements), None, None


@torch.compiler.allow_in_graph
def gather_input(x: DTensor, recipe: str, trains: bool, delayed_amaxes: Tensor | None) -> DTensor:
    """Replicates `x` as FP8, for layers whose weights train or not. Its gradient is not FP8."""
    return _GatherInput.apply(x, casts_for(recipe, False, trains).input, delayed_amaxes)
