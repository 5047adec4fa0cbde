"""Optimizers with small state write weights in unusual ways, and each write must be seen."""

import contextlib
import io

import pytest
import torch
from small_optimizers import NAMES, optimizer_class
from support import assert_identical
from torch import nn

import torchfp8

WIDTH = 64  # torchao keeps the state of a smaller weight in high precision.


def model_on(device, recipe="tensorwise"):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, WIDTH, False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, False)
    return torchfp8.convert_to_float8(nn.Sequential(*layers).to(device, torch.bfloat16), recipe)


def backward(model, seed):
    x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed))
    loss = (model(x.to(model[0].weight)).float() - 0.5).square().mean()
    loss.backward()
    return loss.detach()


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        losses += [backward(model, 2 * step), backward(model, 2 * step + 1)]
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


@pytest.mark.parametrize("name", NAMES)
def test_reused_weights_follow_each_step(device, name):
    plain, reusing = model_on(device), model_on(device)
    with optimizer_class(name, device) as make:
        expected = train(plain, make(plain.parameters(), 3e-2), range(3))
        with torchfp8.reuse_weights(reusing):
            assert_identical(train(reusing, make(reusing.parameters(), 3e-2), range(3)), expected)
    assert not torch.equal(plain[0].weight, model_on(device)[0].weight)


def test_reused_weights_follow_steps_that_are_taken_in_backward(device):
    flashoptim = pytest.importorskip("flashoptim")

    def losses(block):
        model = model_on(device)
        flashoptim.enable_gradient_release(model, optimizer := make(model.parameters(), 3e-2))
        with block(model):
            result = torch.stack([backward(model, 0) for _ in range(3)])
        assert len(optimizer.state) == len(result.unique()) - 1 == 2
        return result

    with optimizer_class("FlashAdamW", device) as make:
        assert_identical(losses(torchfp8.reuse_weights), losses(contextlib.nullcontext))


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_is_identical(device, name):
    whole, resumed, file = model_on(device, "delayed"), model_on(device, "delayed"), io.BytesIO()
    with optimizer_class(name, device) as make:
        train(whole, optimizer := make(whole.parameters(), 3e-2), range(2))
        states = whole.state_dict(), optimizer.state_dict(), torchfp8.scaling_state_dict(whole)
        torch.save(states, file)
        expected = train(whole, optimizer, range(2, 4))

        weights, moments, histories = torch.load(io.BytesIO(file.getvalue()))
        resumed.load_state_dict(weights)
        (optimizer := make(resumed.parameters(), 3e-2)).load_state_dict(moments)
        torchfp8.load_scaling_state_dict(resumed, histories)
        assert_identical(train(resumed, optimizer, range(2, 4)), expected)
