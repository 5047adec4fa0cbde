"""Inductor's async tensor parallelism fuses our collectives with our GEMMs.

Symmetric memory needs GPUs with NVLink. Here torch's fused operators run their own CUDA code,
which divides the matrices and the scales, over plain collectives.
"""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_support import FP8_STYLES, STOCK_STYLES, convert, mesh_of, varied, whole
from torch import nn
from torch.distributed import _symmetric_memory as symmetric
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module

GATHER, SCATTER = "fused_all_gather_scaled_matmul", "fused_scaled_matmul_reduce_scatter"


def gather_and_consume(shard, consume, gathered, group, is_needed=True):
    dist.all_gather_into_tensor(gathered.view(torch.uint8), shard.contiguous().view(torch.uint8))
    for rank, rows in enumerate(gathered.chunk(dist.get_world_size())):
        consume(rows, rank)


def produce_and_exchange(produce, received, group):
    own, ranks = torch.empty_like(received), dist.get_world_size()
    for rank, rows in enumerate(own.chunk(ranks)):
        produce(rank, rows)
    dist.all_gather(everyones := [torch.empty_like(own) for _ in range(ranks)], own)
    received.copy_(torch.cat([each.chunk(ranks)[dist.get_rank()] for each in everyones]))


def scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out):
    """torch's takes no row scales on a CPU."""
    assert (scale_a.shape, scale_b.shape) in [((), ()), ((len(a), 1), (1, b.shape[1]))]
    assert (a.stride(1), b.stride(0)) == (1, 1)
    out.copy_((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias))


@contextlib.contextmanager
def pipelining():
    """Yields how often each fused operator has run."""

    def counted(name):
        def run(*arguments):
            counts[name] += 1
            with (
                mock.patch.object(symmetric, "_is_test_mode", False),
                mock.patch.object(torch.ops.aten._scaled_mm, "out", scaled_mm),
            ):
                return getattr(symmetric, f"_{name}")(*arguments)

        return run

    counts = Counter()
    with (
        torch.library._scoped_library("symm_mem", "IMPL") as library,
        symmetric._test_mode(),
        torch._inductor.config.patch(_micro_pipeline_tp=True, fx_graph_cache=False),
        mock.patch.object(symmetric, "_pipelined_all_gather_and_consume", gather_and_consume),
        mock.patch.object(symmetric, "_pipelined_produce_and_all2all", produce_and_exchange),
    ):
        for name in (GATHER, SCATTER):
            library.impl(name, counted(name), "CPU")
        yield counts


def until_code_generation(module, inputs):
    """All of Inductor's passes over the graphs, which then run as they are. That is quick."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
    from torch._inductor.virtualized import V

    def run_passes(graph, inputs, **options):
        view_to_reshape(graph)
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            post_grad_passes(graph, is_inference=False)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    return compile_fx(module, inputs, inner_compile=run_passes)


def outputs_and_gradients(recipe, styles, shape, backend=None, bias=False, dtype=torch.float32):
    torch.manual_seed(0)
    # Every backend rounds this activation alike, so that all casts give the same bytes.
    mlp = varied(nn.Sequential(nn.Linear(32, 64, bias), nn.ReLU(), nn.Linear(64, 32, bias)))
    (_, colwise, rowwise), tokens = styles, Shard(len(shape) - 1)
    plan = {"0": colwise(input_layouts=tokens), "2": rowwise(output_layouts=tokens)}
    parallelize_module(convert(mlp.to(dtype), recipe, fsdp_all_gather=False), mesh_of("cpu"), plan)
    torch.manual_seed(dist.get_rank())
    x = (torch.randn(*shape, 32) * torch.rand(*shape, 1)).to(dtype).requires_grad_()
    output = (torch.compile(mlp, backend=backend, fullgraph=True) if backend else mlp)(x)
    output.backward(torch.randn(output.shape, dtype=dtype))
    return [output + 0, x.grad + 0, *(whole(weight.grad) for weight in mlp.parameters())]


def fused_in(recipe, styles, shape, tolerance=1e-5, **options):
    expected = outputs_and_gradients(recipe, styles, shape, **options)
    with pipelining() as counts:
        actual = outputs_and_gradients(recipe, styles, shape, until_code_generation, **options)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()
    return counts[GATHER], counts[SCATTER]


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "shape"),
    [("tensorwise", (2, 16)), ("tensorwise", (32,)), ("rowwise", (3, 16)), ("delayed", (1, 16))],
)
def test_both_collectives_fuse_in_forward_and_in_backward(device, recipe, shape):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchfp8")
        assert fused_in(recipe, FP8_STYLES, shape) == (2, 2)


@pytest.mark.ranks(2)
def test_a_bias_in_bf16(device):
    options = {"tolerance": 2e-2, "bias": True, "dtype": torch.bfloat16}
    assert fused_in("tensorwise", FP8_STYLES, (2, 16), **options) == (2, 2)


@pytest.mark.ranks(2)
def test_the_stock_styles_gather_before_the_cast_and_fuse_the_scatters(device):
    assert fused_in("rowwise", STOCK_STYLES, (2, 16)) == (0, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "shape", "reason"),
    [("mxfp8", (1, 32), "does not pipeline e4m3/1x32"), ("tensorwise", (1, 9), "multiples of 16")],
)
def test_a_gemm_that_torch_cannot_fuse_stays_ours_and_says_why(device, recipe, shape, reason):
    with pytest.warns(UserWarning, match=f"leaves an FP8 GEMM unfused.*{reason}"):
        assert fused_in(recipe, FP8_STYLES, shape, tolerance=0) == (0, 0)
