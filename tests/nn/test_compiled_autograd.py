"""torch's compiled autograd gives the eager gradients."""

import copy

import pytest
import torch
from support import assert_identical, batch, take_gradients, tanh_mlp

from torchfp8._conversion.expert_lora import notice_later_adapters


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_each_step_reads_its_own_amaxes(device, recipe):
    notice_later_adapters()  # Dynamo builds a module, which every global hook sees half built.
    eager = tanh_mlp(device, recipe)
    compiled = copy.deepcopy(eager)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="eager")
        for step in range(3):
            results = []
            for model, run in ((eager, torch.Tensor.backward), (compiled, backward)):
                x = batch(device, step)
                run(model(x).square().sum())
                results.append(take_gradients(model, x))
                for weight in model.parameters():
                    weight.data *= 0.5
            assert_identical(*results)
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > 0
