"""Between a checkpoint's codes and scales and stored weights, with no byte changed."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchfp8._native import ops
from torchfp8._scaling import Scaling, is_mx
from torchfp8._tensor.float8_tensor import Float8Tensor, Kind, is_stored, of_codes
from torchfp8._tensor.form import Form, grid_of, grid_shape, matrix_shape, packed_scale, padded
from torchfp8._tensor.stored import store, stored_again
from torchfp8._tensor.wrapper import values_of
from torchfp8.hf._layouts import ROW, TENSOR, Scheme
from torchfp8.hf._merging.adapted import Adapted, Decoded, merged
from torchfp8.hf._regrouping import Regrouping, heights_of

_MANTISSA = 0x007FFFFF
_MAGNITUDE = 0x7F  # Of an e4m3 code.
_E4M3 = torch.finfo(torch.float8_e4m3fn)


def stored_for(weight: Tensor, scheme: Scheme, scaling: Scaling) -> Float8Tensor:
    """A matrix that is stored keeps its codes, if the scheme can. Any other gets `scaling`."""
    weight, shape = merged(weight), tuple(weight.shape)
    if is_stored(weight) and _keeps_codes(weight.form, shape, scheme):
        return stored_again(weight)
    return store(weight, Form(scaling, shape))


def encoded(stored: Float8Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The codes and scales of what `stored_for` gave."""
    grid = stored.scale.expand(grid_shape(stored.shape, scheme.scaling))
    return stored.qdata, grid.view(torch.uint8) if is_mx(scheme.scaling) else grid


def unscaled(stack: Tensor, transposed: bool) -> Tensor | None:
    """A stack's values as e4m3 with no scale, or None if one of its matrices needs scales."""
    codes = torch.empty(stack.shape, dtype=torch.float8_e4m3fn)
    matrices = unstacked(stack, len(stack), transposed)
    for own, matrix in zip(codes.mT if transposed else codes, matrices, strict=True):
        if not _suits_e4m3(values := values_of(matrix)):
            return None
        amax = values.new_full((), _E4M3.max, dtype=torch.float32)
        data, _ = ops._round_weight(values, TENSOR.text, amax=amax)
        own.view(torch.uint8).copy_(data[: len(own), : own.shape[1]])
    return codes


def _suits_e4m3(matrix: Tensor) -> bool:
    """Whether no row or column errs by more than a normal value can, and a third are normal.

    That third bounds a bell curve's error at 3.8%, and shows whether the values came from FP8.
    """
    sizes = matrix.abs()
    has_range = 3 * (sizes >= _E4M3.tiny).count_nonzero() >= sizes.count_nonzero()
    if not (has_range and sizes.max() <= _E4M3.max):  # NaN is not.
        return False
    errors = sizes.to(torch.float8_e4m3fn).to(sizes.dtype).sub_(sizes)
    return all((errors.norm(dim=x) <= sizes.norm(dim=x) * _E4M3.eps / 2).all() for x in (0, 1))


def _keeps_codes(form: Form, shape: tuple[int, ...], scheme: Scheme) -> bool:
    # A whole tensor's scale is repeated for each tile.
    is_whole = form.scaling.tile == (0, 0) and form.scaling.dtype == scheme.scaling.dtype
    fits = scheme.has_tiles_of(form.scaling) or (is_whole and not is_mx(scheme.scaling))
    return fits and form.shape == shape and not form.transposed


def decoded(
    keys: tuple[str, str],
    codes: Tensor,
    scale: Tensor,
    scalings: Sequence[Scaling],
    dtype: torch.dtype,
) -> Float8Tensor:
    """A matrix, with the first of `scalings` that fits. Errors name its key or its scales'."""
    (key, scale_key), shape = keys, tuple(codes.shape)
    if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
        raise ValueError(
            f"{key} is {codes.dtype} {shape}. With {scale_key} beside it, it must be a matrix of "
            f"{torch.float8_e4m3fn}."
        )
    is_exponent = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    for scaling in scalings:
        down, across = grid_shape(shape, scaling)
        is_grid = scale.shape in ((down, across), (down, 1, across, 1))  # The second is ModelOpt's.
        is_vector = scaling.tile[1] == 0 and scale.numel() == max(scale.shape, default=1) == down
        has_type = is_exponent or (scale.is_floating_point() and not is_mx(scaling))
        if has_type and (is_grid or is_vector):
            break
    else:
        raise ValueError(
            f"{scale_key} is {scale.dtype} {tuple(scale.shape)}. For a weight of {shape} with the "
            f"tile {scaling.tile}, it must hold {down, across} "
            f"{'exponent bytes' if is_mx(scaling) else 'floats'}."
        )
    scale = scale.reshape(down, across)
    grid = (scale.view(torch.float8_e8m0fnu) if is_exponent else scale).float()
    if not (grid.isfinite() & (grid > 0)).all():
        raise ValueError(f"{scale_key} is not finite and positive. Export the checkpoint again.")
    # Each sign's NaN is the largest byte. Masks would leave holes in the heap between the weights.
    if codes.numel() and (
        codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255
    ):
        raise ValueError(f"{key} holds NaN. Export the checkpoint again.")
    if is_mx(scaling):
        grid = _least_for_zeros(codes, scale.view(torch.uint8))
    elif (grid.view(torch.int32) & _MANTISSA).any():
        scaling = replace(scaling, rounding="none")
    # A copy is aligned for the GEMM.
    return _stored(codes.clone(), grid, Form(scaling, shape), dtype)


def _least_for_zeros(codes: Tensor, exponents: Tensor) -> Tensor:
    """Backward takes the largest of 32 rows' scales, and some writers give zeros a scale of 1."""
    magnitudes = codes.view(torch.uint8) & _MAGNITUDE
    tiles = torch.nn.functional.pad(magnitudes, (0, -codes.shape[1] % 32)).unflatten(1, (-1, 32))
    return exponents * (tiles.amax(-1) > 0)


def stacked(matrices: Iterator[Tensor], shape: Sequence[int], transposed: bool) -> Tensor:
    """Matrices that are stored alike or not at all, one below the other, as `shape`.

    It takes one at a time. Blocks that end within a matrix have no place in the grid of a stack,
    so those give values.
    """
    first = next(matrices)
    keeps_codes = is_stored(first) and len(first) % max(first.scaling.tile[0], 1) == 0
    tall = torch.empty(matrix_shape(shape), dtype=torch.uint8 if keeps_codes else first.dtype)
    scaling, grids = None, []
    for rows, matrix in zip(
        tall.split(len(first)), itertools.chain([first], matrices), strict=True
    ):
        if not (keeps_codes and is_stored(matrix)):
            rows.copy_(matrix)
            continue
        rows.copy_(matrix.qdata.view(torch.uint8))
        if scaling is None or matrix.scaling.rounding == "none":
            scaling = matrix.scaling
        if scaling.tile == TENSOR.tile:  # Each matrix's one scale becomes that of its rows.
            scaling = replace(scaling, tile=ROW.tile)
        grids.append(matrix.scale.expand(grid_shape(matrix.shape, scaling)))
    if scaling is None:
        return tall.view(*shape).mT.contiguous() if transposed else tall.view(*shape)
    return _stored(tall, torch.cat(grids), Form(scaling, tuple(shape), transposed), first.dtype)


def unstacked(stack: Tensor, count: int, transposed: bool) -> Iterator[Tensor]:
    """The reverse of `stacked`: `count` matrices, which stay stored where no tile is cut."""
    if isinstance(stack, Adapted):
        for index, base in enumerate(unstacked(stack.base, count, transposed)):
            yield stack.matrix(base, index, transposed)
        return
    shape = tuple((torch.empty(stack.shape, device="meta").mT if transposed else stack).shape)
    rows = math.prod(shape[:2]) // count
    form = stack.form if is_stored(stack) else None
    if not form or form[1:3] != (shape, transposed) or rows % max(form.scaling.tile[0], 1):
        for expert in values_of(stack):
            yield from (expert.T if transposed else expert).split(rows)
        return
    assert is_stored(stack)
    whole = Decoded(stack)
    yield from (whole.tiles(slice(index * rows, (index + 1) * rows)) for index in range(count))


def regrouped(tensors: Sequence[Tensor], regrouping: Regrouping) -> dict[str, Tensor] | None:
    """Its targets, from its sources. None unless those are stored alike, and no tile is cut."""
    stored = [x for x in tensors if is_stored(x) and not (x.is_written or x.form.transposed)]
    scalings = [x.scaling for x in stored]
    if len(stored) > 1:  # Each one's only scale becomes that of its rows.
        scalings = [replace(x, tile=ROW.tile) if x.tile == TENSOR.tile else x for x in scalings]
    if len(stored) < len(tensors) or len({(x.dtype, x.tile, is_mx(x)) for x in scalings}) > 1:
        return None
    scaling = next((x for x in scalings if x.rounding == "none"), scalings[0])
    codes = torch.cat([x.qdata.view(torch.uint8).flatten(0, -2) for x in stored])
    scales = torch.cat([_scales_of_rows(x) for x in stored])
    targets: dict[str, Tensor] = {}
    orders = regrouping.order.split(heights_of(regrouping.targets))
    for (name, shape), order in zip(regrouping.targets.items(), orders, strict=True):
        own, height = scales[order], scaling.tile[0] or len(order)
        if not torch.equal(own, own[::height].repeat_interleave(height, 0)[: len(own)]):
            return None
        form = Form(scaling, shape)
        targets[name] = _stored(codes[order], own[::height].contiguous(), form, stored[0].dtype)
    return targets


def _scales_of_rows(x: Float8Tensor) -> Tensor:
    grid, rows = grid_of(x.rowwise_scale, x.scaling, x.shape), matrix_shape(x.shape)[0]
    grid = grid.view(torch.uint8) if is_mx(x.scaling) else grid
    return grid.repeat_interleave(x.scaling.tile[0] or rows, 0)[:rows]


def _stored(codes: Tensor, grid: Tensor, form: Form, dtype: torch.dtype) -> Float8Tensor:
    return of_codes(padded(codes), packed_scale(grid, form.scaling), form, dtype, Kind.STORED)
