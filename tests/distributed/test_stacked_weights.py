"""FSDP2 gathers a linear layer's stacked weight as FP8, whichever dimension it cuts."""

import pytest
import torch
from parallel_support import Block, batches, convert, loss_of, notes, shard, whole
from support import StackedLinear, assert_identical
from torch import nn
from torch.distributed.tensor import Shard

pytestmark = pytest.mark.ranks(2)


def stacked_and_flat(device, rows):
    torch.manual_seed(0)
    stacked, flat = StackedLinear(32, rows), nn.Linear(32, 2 * rows, bias=False)
    stacked.weight.data *= 2 ** -(3 * torch.rand(2, rows, 1))  # Another row's scale would show.
    flat.weight.data = stacked.weight.data.flatten(0, 1).clone()
    return [nn.Sequential(Block(layer)).to(device) for layer in (stacked, flat)]


def step(model, device):
    [batch] = batches(device, 32, steps=1)
    loss = loss_of(model, batch)
    loss.backward()
    return [loss, batch.grad, whole(model[0][0].weight.grad).flatten()]


@pytest.mark.parametrize(
    ("recipe", "axis"),
    [("tensorwise", 0), ("tensorwise", 1), ("rowwise", 0), ("rowwise", 1), ("blockwise", 0)],
)
def test_it_trains_as_the_flat_matrix_does(device, recipe, axis):
    stacked, flat = (convert(x, recipe) for x in stacked_and_flat(device, 128))
    shard(stacked, device, shard_placement_fn=lambda _: Shard(axis))
    assert notes(stacked) == ["gathered as FP8"]
    assert_identical(step(stacked, device), step(shard(flat, device), device))


def test_tiles_of_a_stack_that_is_cut_through_travel_in_high_precision(device):
    stacked, flat = stacked_and_flat(device, 256)
    with pytest.warns(UserWarning, match="each matrix of its stack is sharded"):
        shard(convert(stacked, "blockwise"), device, shard_placement_fn=lambda _: Shard(1))
    shard(convert(flat, "blockwise"), device)
    assert_identical(step(stacked, device), step(flat, device))
