"""Models, steps and comparisons that the core tests share."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

PRESETS = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"]
WIDTH = 32


def mlp(device, recipe="tensorwise", dtype=torch.float32):
    """The same three-layer model on every call. With recipe=None it is unconverted."""
    torch.manual_seed(1)
    options = {"device": device, "dtype": dtype}

    def layer():
        if recipe is None:
            return nn.Linear(WIDTH, WIDTH, **options)
        return torchfp8.Float8Linear(WIDTH, WIDTH, recipe=recipe, **options)

    return nn.Sequential(layer(), nn.Tanh(), layer(), nn.Tanh(), layer())


def batch(device, step=0, tokens=24):
    """Its amax rises and falls with `step`, so that a scale from the wrong step shows."""
    x = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(step))
    return (x * (1.0, 2.3, 0.7, 3.1)[step % 4]).to(device).requires_grad_()


def take_gradients(model, x):
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    model.zero_grad()
    return gradients


def run_step(model, x, forward=None):
    """The output, then every gradient."""
    output = (model if forward is None else forward)(x)
    output.square().sum().backward()
    return [output.detach(), *take_gradients(model, x)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm().clamp(min=1e-300)).item()


def gemm_tolerance(device):
    """An H100 accumulates FP8 products with about 14 bits, and fewer under fast_accum."""
    return 1e-5 if device == "cpu" else 3e-3


class OperatorLog(TorchDispatchMode):
    """Lists the operators that run, by names such as "torchfp8.scaled_mm"."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torchfp8.Float8Tensor in types:
            return NotImplemented  # The tensor goes first, and what it calls comes back here.
        self.names.append(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))


def codes_of(data):
    """FP8 data or E8M0 scales as bytes, on the CPU."""
    return data.view(torch.uint8).cpu()
