import copy

import pytest
import torch
from support import PRESETS, WIDTH, assert_identical, batch, run_step, tanh_mlp
from torch._dynamo.utils import counters

import torchfp8
from torchfp8 import Recipe

RECIPES = [*PRESETS, Recipe.delayed(amax_compute_algo=lambda amaxes: amaxes.amax(0))]
pytestmark = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def _needs_cuda(device):
    if device != "cuda":
        pytest.skip("only CUDA has graphs and host synchronisation")


def test_a_step_never_waits_for_the_device(device, recipe):
    model, batches = tanh_mlp(device, recipe), [batch(device, step) for step in range(3)]
    run_step(model, batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run_step(model, x) for x in batches[1:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in results[-1])


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_captures_graphs(device, recipe):
    if recipe not in ("tensorwise", "delayed"):
        pytest.skip("compiling is slow, and the other recipes add no state")
    # One layer without a bias, so that Inductor has no arithmetic of its own.
    model = torchfp8.Float8Linear(WIDTH, WIDTH, False, device, recipe=recipe)
    expected = copy.deepcopy(model)
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    skips = counters["inductor"]["cudagraph_skips"]
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        actual = run_step(model, batch(device, step), forward)
        assert_identical(actual, run_step(expected, batch(device, step)))
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_replays_equal_eager_steps_also_after_a_load(device, recipe):
    model, expected, x = tanh_mlp(device, recipe), tanh_mlp(device, recipe), batch(device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(model, x)
    torch.cuda.current_stream().wait_stream(stream)
    run_step(expected, batch(device))
    state = torchfp8.scaling_state_dict(expected)
    x.grad = None
    with torch.cuda.graph(graph, stream=stream):
        results = run_step(model, x)

    for _ in range(2):
        for step in range(1, 5):
            x.detach().copy_(batch(device, step).detach())
            graph.replay()
            assert_identical(results, run_step(expected, batch(device, step)))
        assert_identical(torchfp8.scaling_state_dict(model), torchfp8.scaling_state_dict(expected))
        torchfp8.load_scaling_state_dict(model, state)
        torchfp8.load_scaling_state_dict(expected, state)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")
def test_experts_run_under_reduce_overhead_on_any_route(device, recipe):
    if recipe not in ("rowwise", "rowwise_with_gw_hp", "blockwise"):
        pytest.skip("compiling is slow, and these take every route")
    weight = torch.randn(3, WIDTH, WIDTH, device=device, requires_grad=True)
    compiled = torch.compile(torchfp8.grouped_linear, mode="reduce-overhead", fullgraph=True)
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x, offsets = batch(device, step), torch.tensor([step, 9, 24], device=device).int()
        actual, expected = (
            (y := layer(x, weight, offsets, recipe), *torch.autograd.grad(y.sum(), (x, weight)))
            for layer in (compiled, torchfp8.grouped_linear)
        )
        assert_identical(actual, expected)
