import pytest
import torch
from support import PRESETS, WIDTH, assert_identical, batch, run_step
from torch._dynamo.testing import CompileCounterWithBackend

from torchfp8 import Float8Linear

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt"),
]


def layer_pair(device, recipe, dtype=torch.float32):
    compiled, eager = (
        Float8Linear(WIDTH, 21, True, device, dtype, recipe=recipe) for _ in range(2)
    )
    eager.load_state_dict(compiled.state_dict())
    return compiled, eager


@pytest.mark.parametrize("recipe", PRESETS)
def test_inductor_compiles_one_full_graph_for_every_token_count(device, recipe):
    layer, eager = layer_pair(device, recipe)
    counter = CompileCounterWithBackend("inductor")
    forward = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for step, tokens in enumerate((197, 129, 256, 1000)):
        *actual, bias_grad = run_step(layer, batch(device, step, tokens), forward)
        *expected, eager_bias_grad = run_step(eager, batch(device, step, tokens))
        assert_identical(actual, expected)
        torch.testing.assert_close(bias_grad, eager_bias_grad)  # Inductor sums in its own order.
    assert counter.frame_count == 1


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_leading_dimensions_under_torch_autocast(device, recipe):
    layer, eager = layer_pair(device, recipe)
    counter = CompileCounterWithBackend("aot_eager")
    forward = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for leading in ((3, 7), (2, 64), (5, 2)):
        x = torch.randn(*leading, WIDTH, device=device)
        actual, expected = (
            run_step(model, x.clone().requires_grad_(), torch.autocast(device, torch.bfloat16)(f))
            for model, f in ((layer, forward), (eager, eager))
        )
        assert_identical(actual, expected)
    assert counter.frame_count == 1


def test_torch_specialises_only_no_token_one_token_and_one_block_of_128(device):
    layer, eager = layer_pair(device, "tensorwise")
    counter = CompileCounterWithBackend("aot_eager")
    forward = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (0, 1, 24, 2, 16, 128, 129, 256, 5000):
        actual = run_step(layer, batch(device, 0, tokens), forward)
        assert_identical(actual, run_step(eager, batch(device, 0, tokens)))
    assert counter.frame_count <= 4


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "mxfp8"])
def test_a_compiled_layer_keeps_as_little_as_an_eager_one(device, recipe):
    layer = Float8Linear(256, 512, device=device, dtype=torch.bfloat16, recipe=recipe)
    x = torch.ones(1024, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    forward = torch.compile(layer, backend="aot_eager_decomp_partition", fullgraph=True)
    output = forward(x)
    saved = output.grad_fn.saved_tensors
    kept = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr())
    assert 0.5 <= kept / x.nbytes <= (0.53 if recipe == "mxfp8" else 0.52)


def test_a_graph_that_inference_mode_compiled(device):
    layer, eager = layer_pair(device, "delayed")
    with torch.inference_mode():
        x = batch(device)
        assert_identical(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), eager(x))
