"""Async tensor parallelism: hands Inductor the GEMMs that it can overlap with a collective.

Its `_micro_pipeline_tp` pass knows only `aten._scaled_mm`. So a pass that runs before it rewrites
those of our GEMMs that follow an all-gather or feed a reduce-scatter, and leaves all others ours.
It gives them matrices whose rows are in the ranks' order. With a batch dimension, torch 2.11's
fused gather refuses row scales, and its fused scatter divides the batch in place of the sequence.

All of this is private in torch. tests/distributed/test_async_tensor_parallel.py is its canary.
"""

import math
import sys
import warnings
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from torchfp8._native import _C, ops
from torchfp8._scaling import parse_scaling
from torchfp8._tensor.operand import LINE, WHOLE

aten, c10d = torch.ops.aten, torch.ops._c10d_functional

# From an operand back to its gather, as `_gather_for_pipelining` writes it for a batch.
_BY_BATCH = (aten.reshape.default, aten.clone.default, aten.permute.default, aten.reshape.default)
_FOR_ROW_SCALES = (torch.bfloat16, torch.float8_e4m3fn)


def is_on() -> bool:
    config = sys.modules.get("torch._inductor.config")
    return config is not None and config._micro_pipeline_tp


@cache
def install() -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import PatternMatcherPass

    patterns: Any = PatternMatcherPass()
    patterns.apply = _rewrite
    pass_patterns.append(patterns)


def _rewrite(graph: Graph) -> None:
    from torch._inductor.fx_passes.micro_pipeline_tp import find_reduce_scatter_patterns

    if not torch._inductor.config._micro_pipeline_tp:
        return
    scatters = {each.input_node: each for each in find_reduce_scatter_patterns(graph)}
    gathers: dict[Node, list[tuple[Node, int]]] = {}
    for gemm in graph.find_nodes(op="call_function", target=ops.scaled_mm.default):
        if (found := _gather_before(gemm.args[0])) is not None:
            if _can_pipeline(gemm, found[0].all_input_nodes[0].args[2]):
                gathers.setdefault(found[0], []).append((gemm, found[1]))
        elif (scatter := scatters.get(gemm)) is not None and len(gemm.users) == 1:
            divides_tokens = scatter.scatter_dim < _value(gemm).dim() - 1
            if divides_tokens and _can_pipeline(gemm, scatter.group_name):
                _rewrite_scatter(gemm, scatter)
    for wait, gemms in gathers.items():
        _rewrite_gather(wait, gemms)


def _gather_before(node: Any) -> tuple[Node, int] | None:
    """The wait for the all-gather that gives this operand, and the size of the batch."""
    batch, chain = 1, [node]
    for target in _BY_BATCH:
        if chain[-1].target is target:
            chain.append(chain[-1].args[0])
    if len(chain) > len(_BY_BATCH) and list(chain[2].args[1]) == [1, 0, 2, 3]:
        node, batch = chain[-1], _value(chain[2]).shape[0]
    if node.target is not c10d.wait_tensor.default:
        return None
    is_gather = node.args[0].target is c10d.all_gather_into_tensor.default
    is_whole = _value(node).shape == _value(chain[0]).shape
    return (node, batch) if is_gather and is_whole and len(node.args[0].users) == 1 else None


def _can_pipeline(gemm: Any, group: Any) -> bool:
    from torch.distributed._symmetric_memory import is_symm_mem_enabled_for_group

    obstacle = _obstacle(gemm)
    if obstacle is None and not is_symm_mem_enabled_for_group(group):
        obstacle = "symmetric memory is not enabled for its process group"
    if obstacle is not None:
        message = f"async tensor parallelism leaves an FP8 GEMM unfused: {obstacle}."
        warnings.warn(f"torchfp8: {message}", stacklevel=1)
    elif _value(gemm).is_cuda:
        warnings.warn(
            "torchfp8: async tensor parallelism runs the GEMMs that it fuses in torch._scaled_mm, "
            "without torchfp8's checks of cuBLASLt. torchfp8.testing can compare the results.",
            stacklevel=1,
        )
    return obstacle is None


def _obstacle(gemm: Any) -> str | None:
    a, _, a_text, b, _, b_text, _, bias, *_ = _arguments(gemm)
    out, tiles = _value(gemm), {parse_scaling(text).tile for text in (a_text, b_text)}
    if tiles not in ({WHOLE}, {LINE}):
        return f"torch does not pipeline {a_text} x {b_text}"
    if not all(isinstance(side, int) for side in (*out.shape, *_value(a).shape)):
        return "its shape is dynamic. Compile with dynamic=False"
    if (math.prod(out.shape[:-1]), out.shape[-1]) != (len(_value(a)), len(_value(b))):
        return "its sides are not multiples of 16"
    if bias is not None and out.dtype == torch.float32:
        return "torch adds no bias to a float32 product"
    if not out.is_cuda:
        return None
    if tiles == {LINE} and (out.dtype, parse_scaling(b_text).dtype) != _FOR_ROW_SCALES:
        return "with row scales, torch needs a bfloat16 output and an e4m3 weight"
    route = _C.route(str(out.device), a_text, b_text)
    return None if route == "cuBLASLt" else f"on this GPU its route is '{route}'"


def _rewrite_gather(wait: Any, gemms: list[tuple[Node, int]]) -> None:
    gather, readers = wait.args[0], list(wait.users)
    shard, ranks, group = gather.args
    dtype = parse_scaling(gemms[0][0].args[2]).dtype  # type: ignore[arg-type]
    with wait.graph.inserting_before(wait):
        shard = _call(aten.view.dtype, shard, dtype)
        rows = _call(
            c10d.wait_tensor.default,
            _call(c10d.all_gather_into_tensor.default, shard, ranks, group),
        )
        as_bytes = _call(aten.view.dtype, rows, torch.uint8)
    for reader in readers:
        reader.replace_input_with(wait, as_bytes)
    for gemm, batch in gemms:
        with gemm.graph.inserting_before(gemm):
            product = _regrouped(_product(gemm, rows, batch, ranks), ranks, batch)
            gemm.replace_all_uses_with(_reshaped(product, _value(gemm).shape))
        _erase(gemm)
    _erase(wait)


def _rewrite_scatter(gemm: Any, scatter: Any) -> None:
    wait, shape = scatter.wait_tensor_node, _value(gemm).shape
    _, operation, ranks, group = wait.args[0].args
    batch = math.prod(shape[: scatter.scatter_dim])
    with gemm.graph.inserting_before(gemm):
        rows = _regrouped(_viewed(gemm.args[0], torch.uint8), batch, ranks)
        product = _product(gemm, _viewed(rows, parse_scaling(gemm.args[2]).dtype), batch, ranks)
        summed = _call(c10d.reduce_scatter_tensor.default, product, operation, ranks, group)
        result = _reshaped(_call(c10d.wait_tensor.default, summed), _value(wait).shape)
    # The graph may save the collective's output for backward, as well as use it.
    wait.args[0].replace_all_uses_with(result, lambda user: user is not wait)
    wait.replace_all_uses_with(result)
    _erase(wait)


def _product(gemm: Any, rows: Node, batch: int, ranks: int) -> Node:
    """`gemm` as ATen's, on `rows`, which are its first operand's in the ranks' order."""
    _, a_scale, _, b, b_scale, b_text, _, bias, dtype, fast_accum = _arguments(gemm)
    scaling = parse_scaling(b_text)
    if scaling.tile == LINE:
        a_scale = _regrouped(_reshaped(a_scale, (-1, 1)), batch, ranks)
        b_scale = _reshaped(b_scale, (1, -1))
    else:
        a_scale, b_scale = _reshaped(a_scale, ()), _reshaped(b_scale, ())
    if bias is not None and _value(bias).dtype != dtype:
        bias = _call(torch.ops.prims.convert_element_type.default, bias, dtype)
    b = _call(aten.permute.default, _viewed(b, scaling.dtype), [1, 0])
    return _call(aten._scaled_mm.default, rows, b, a_scale, b_scale, bias, None, dtype, fast_accum)


def _regrouped(matrix: Node, outer: int, inner: int) -> Node:
    """Its rows are `outer` groups of `inner` runs. They become `inner` groups of `outer` runs."""
    if 1 in (outer, inner):
        return matrix
    shape = _value(matrix).shape
    turned = _call(
        aten.permute.default, _reshaped(matrix, (outer, inner, -1, shape[1])), [1, 0, 2, 3]
    )
    return _reshaped(
        _call(aten.clone.default, turned, memory_format=torch.contiguous_format), shape
    )


def _arguments(gemm: Node) -> list[Any]:
    """A graph leaves out those that have their defaults."""
    given = gemm.args
    bias, fast_accum = given[7] if len(given) > 7 else None, len(given) > 9 and given[9]
    return [*given[:7], bias, _value(gemm).dtype, fast_accum]


def _reshaped(node: Node, shape: tuple[int, ...]) -> Node:
    return _call(aten.reshape.default, node, list(shape))


def _viewed(node: Node, dtype: torch.dtype) -> Node:
    return node if _value(node).dtype == dtype else _call(aten.view.dtype, node, dtype)


def _call(operator: Any, first: Node, *args: Any, **kwargs: Any) -> Node:
    node = first.graph.call_function(operator, (first, *args), kwargs)
    node.meta["val"] = operator(*map_arg(node.args, _value), **kwargs)
    return node


def _value(node: Node) -> torch.Tensor:
    return node.meta["val"]


def _erase(node: Node) -> None:
    """With whatever only it needed. Collectives count as side effects, so nothing else would."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if each.op == "call_function" and not each.users and not each._erased:
            _erase(each)
