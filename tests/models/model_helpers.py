import copy

import torch
from torch import nn

import torchfp8

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"]


def mlp(device):
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)).to(device)


def converted_copy(model, *args, **kwargs):
    return torchfp8.convert_to_float8(copy.deepcopy(model), *args, **kwargs)


def fp8_linear(x, weight, bias=None, recipe="tensorwise"):
    return torch.ops.torchfp8.linear(x, weight, bias, recipe)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_fp8_rounding_of(actual, expected, limit=0.15):
    """The lower bound fails a layer that quietly ran in high precision."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert 1e-4 < relative_error(actual, expected) < limit


def reasons(model):
    return {record.name: record.reason for record in torchfp8.summary(model)}


def converted_names(model):
    return [record.name for record in torchfp8.summary(model) if record.converted]


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
