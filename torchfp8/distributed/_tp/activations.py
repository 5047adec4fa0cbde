"""Gathers an activation or a gradient as FP8, from ranks that each hold some of its tokens."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from torchfp8._native import _C, ops
from torchfp8._scaling import Scaling
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind
from torchfp8._tensor.form import Form, ceil_div
from torchfp8._tensor.operand import INPUT, LINE, WHOLE, CastSpec, Operand, casts_for, parts_of
from torchfp8.distributed._casts import AxisSharding, Cast, MatrixSharding
from torchfp8.distributed._collectives import (
    Groups,
    RowSharding,
    concatenated,
    gather_rows,
    groups_of,
    reduce_amax,
)
from torchfp8.distributed._tp import pipelining


def has_divided_tokens(x: DTensor) -> bool:
    placements = x.placements
    return len(placements) == 1 and any(placements[0].is_shard(dim) for dim in range(x.ndim - 1))


def gather_casts(x: DTensor, spec: CastSpec, delayed_amaxes: Tensor | None, role: int) -> Operand:
    """The casts of all of `x`, byte for byte, with one all-gather."""
    if spec.rowwise is not None and spec.transposes_exactly:
        rowwise = gather_casts(x, CastSpec(spec.rowwise), delayed_amaxes, role)
        data, scale = ops._transpose(*rowwise[:2], spec.rowwise.text)
        return rowwise._replace(colwise_data=data, colwise_scale=scale)
    mesh, dim = x.device_mesh, x.placements[0].dim  # type: ignore[attr-defined]
    groups, rank, ranks = groups_of(mesh), mesh.get_local_rank(), mesh.size()
    inner, local = math.prod(x.shape[dim + 1 : -1]), x._local_tensor
    chunk = ceil_div(x.shape[dim], ranks) * inner
    row_sharding = RowSharding(
        math.prod(x.shape[:dim]), x.shape[dim] * inner, chunk, ranks, x.shape[-1]
    )
    local = local.reshape(row_sharding.outer, local.shape[dim] * inner, row_sharding.width)
    local = row_sharding.padded(local)

    sides = [(scaling, bool(turned)) for turned, scaling in enumerate(spec) if scaling]
    intact = CastSpec(*map(partial(_if_intact, row_sharding), spec, (False, True)))
    casts = Cast(intact, MatrixSharding(rows=AxisSharding(groups)), delayed_amaxes, role).of(local)

    group, decoded = mesh.get_group().group_name, {}
    if pipelining.is_on() and _is_plain_matrix(row_sharding, spec.rowwise):
        decoded[False] = _gather_for_pipelining(casts, row_sharding, sides.pop(0)[0], group)
    sizes, scales, pieces = [], [], []
    for scaling, turned in sides:
        layout = row_sharding, scaling.text, turned
        data, scale = casts[2:4] if turned else casts[:2]
        travels = intact[turned] is not None and scaling.tile[turned] != 0
        if intact[turned] is None:
            data, scale = _cast_in_place_of_whole(
                local, row_sharding, scaling, turned, rank, groups
            )
            sent = [ops._cut_payload(data, rank, *layout)]
        else:
            sent = ops._to_payload(data, scale if travels else None, *layout)
        pieces += sent
        sizes.append(sum(each.numel() for each in sent))
        scales.append(None if travels else scale)
    if sides:
        parts = gather_rows(concatenated(pieces)[None], ranks, group).split(sizes, dim=1)
        for (scaling, turned), part, scale in zip(sides, parts, scales, strict=True):
            decoded[turned] = ops._from_payloads(part, scale, row_sharding, scaling.text, turned)
    both: list[Any] = [x for turned in (False, True) for x in decoded.get(turned, (None, None))]
    return Operand(*both)._replace(block_amax=casts.block_amax)


def _is_plain_matrix(row_sharding: RowSharding, scaling: Scaling | None) -> bool:
    """Whether each rank's cast is some rows of the whole one, with no padding and no tiles."""
    outer, length, chunk, ranks, width = row_sharding
    is_padded = chunk * ranks != length or outer * chunk % _C.PADDING or width % _C.PADDING
    return scaling is not None and scaling.tile in (WHOLE, LINE) and not is_padded


def _gather_for_pipelining(
    casts: Operand, row_sharding: RowSharding, scaling: Scaling, group: str
) -> tuple[Tensor, Tensor]:
    """The data travels alone, so that a GEMM can begin on each rank's rows as they arrive."""
    outer, _, chunk, ranks, _ = row_sharding

    def gathered(rows: Tensor) -> Tensor:
        by_rank = gather_rows(rows, ranks, group)
        if outer == 1:
            return by_rank
        return by_rank.view(ranks, outer, chunk, -1).transpose(0, 1).flatten(0, 2)

    data, scale = casts[:2]
    assert data is not None and scale is not None  # noqa: PT018
    scale = scale if scaling.tile == WHOLE else gathered(scale.view(-1, 1)).view(-1)
    return gathered(data.view(torch.uint8)), scale


def _if_intact(sharding: RowSharding, scaling: Scaling | None, transposed: bool) -> Scaling | None:
    """None if the ranks split its tiles."""
    side = scaling.tile[transposed] if scaling else 0  # In rows of the untransposed matrix.
    return None if side > 1 and (sharding.chunk % side or sharding.length % side) else scaling


def _cast_in_place_of_whole(
    local: Tensor,
    sharding: RowSharding,
    scaling: Scaling,
    transposed: bool,
    rank: int,
    groups: Groups,
) -> tuple[Tensor, Tensor]:
    """Quantizes the whole matrix with zeros for other ranks' tokens, but with the true amaxes."""
    _, length, chunk, ranks, width = sharding
    whole = functional.pad(local, (0, 0, rank * chunk, (ranks - rank - 1) * chunk))[:, :length]
    matrix = whole.reshape(-1, width)
    matrix = matrix.t() if transposed else matrix
    amax = reduce_amax(ops.amax(matrix, scaling.tile), groups)
    return ops.quantize(matrix, scaling.text, None, amax)[:2]


class GatherInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, spec: CastSpec, delayed_amaxes: Tensor | None) -> DTensor:
        ctx.placements = x.placements
        operand = gather_casts(x, spec, delayed_amaxes, INPUT)
        assert spec.rowwise is not None
        form = Form(spec.rowwise, tuple(x.shape), colwise=spec.colwise)
        local = Float8Tensor.of(parts_of(operand), form, x.dtype, Kind.ACTIVATION)
        return DTensor.from_local(local, x.device_mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor | None, ...]:
        return grad.redistribute(placements=ctx.placements), None, None


@torch.compiler.allow_in_graph
def gather_input(x: DTensor, recipe: str, trains: bool, delayed_amaxes: Tensor | None) -> DTensor:
    """Replicates `x` as FP8, for layers whose weights train or not. Its gradient is not FP8."""
    return GatherInput.apply(x, casts_for(recipe, False, trains).input, delayed_amaxes)
