"""What users run on an unconverted model also works on a converted one."""

from functools import partial

import pytest
import torch
from support import PRESETS, assert_identical, converted_copy, gradients, mlp, relative_error
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchfp8


def flops(function, x):
    with FlopCounterMode(display=False) as counter:
        output = function(x)
        if output.requires_grad:
            output.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_flops_are_those_of_the_unconverted_model(device, recipe, mode):
    plain, x = mlp(device), torch.randn(2, 8, 32, device=device)
    model = converted_copy(plain, recipe)
    with mode():
        assert flops(model, x) == flops(plain, x) > 0


@pytest.mark.parametrize("trains", [False, True])
def test_the_fused_loss_counts_the_heads_flops(device, trains):
    hidden, labels = torch.randn(2, 8, 32, device=device), torch.randint(48, (2, 8), device=device)
    weight = torch.randn(48, 32, device=device, requires_grad=trains)
    hidden.requires_grad_()
    fused = flops(lambda x: torchfp8.linear_cross_entropy(x, weight, labels), hidden)
    assert fused == flops(lambda x: x @ weight.T, hidden)


@pytest.mark.parametrize("recipe", PRESETS)
def test_a_selective_checkpoint_that_saves_scaled_mm_repeats_no_gemm(device, recipe):
    x = torch.randn(16, 32, device=device)

    def run(*saved):
        model = converted_copy(plain, recipe)
        contexts = partial(create_selective_checkpoint_contexts, list(saved))
        count = flops(partial(checkpoint, model, use_reentrant=False, context_fn=contexts), x)
        return count, gradients(model)

    plain, unsaved = mlp(device), torch.ops.aten.mm.default
    whole = converted_copy(plain, recipe)
    expected = flops(whole, x)
    count, grads = run(unsaved, torch.ops.torchfp8.scaled_mm.default)
    assert count == expected < run()[0]
    assert_identical(grads, gradients(whole))


def test_torchaos_quantize_names_the_way_that_works():
    quantization = pytest.importorskip("torchao.quantization")
    plain, x = mlp("cpu"), torch.randn(4, 32)
    model = converted_copy(plain)
    with pytest.raises(TypeError, match="convert_from_float8"):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert_identical(model.state_dict(), plain.state_dict())
    quantization.quantize_(torchfp8.convert_from_float8(model), quantization.Int8WeightOnlyConfig())
    assert 0 < relative_error(model(x), plain(x)) < 0.02


def test_experts_count_a_dense_layers_flops():
    x, weight = torch.randn(256, 32, requires_grad=True), torch.randn(2, 48, 32, requires_grad=True)
    offsets = torch.tensor([128, 256], dtype=torch.int32)
    counted = flops(lambda x: torchfp8.grouped_linear(x, weight, offsets), x)
    dense = flops(lambda x: x @ weight[0].T, x)
    assert (
        dense <= counted <= 1.1 * dense
    )  # The weight's gradient has room for each group's padding.
