"""DDP, delayed scaling's shared history, and the parity checks themselves."""

import copy

import pytest
import torch
import torch.distributed as dist
from parallel_support import (
    RECIPES,
    STOCK_STYLES,
    GatedMlp,
    batches,
    check_training,
    convert,
    histories,
    loss_of,
    mesh_of,
    parallelize_mlp,
    shard,
    stack,
)
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import register_pytree_node
from torch.utils.checkpoint import checkpoint

import torchfp8
from benchmarks.recorder import Recorder
from torchfp8.testing import assert_data_parallel_parity, assert_tensor_parallel_parity

WIDTHS = (32, 32, 32, 32)


def delayed_stack(device, **settings):
    recipe = torchfp8.Recipe.delayed(amax_history_len=4, **settings)
    return convert(stack(device, WIDTHS), recipe, fsdp_all_gather=False)


def amax_reductions(recorder):
    return [each for each in recorder.of("allreduce") if each.dtype == torch.int32]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_ddp(device, recipe):
    check_training(convert(stack(device, WIDTHS), recipe), DistributedDataParallel, device, 10)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def compiled(module):
    module.compile(backend="aot_eager")
    return module


def compiled_blocks(model):
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    return model


def reentrant(model):
    model = Checkpointed(*model)
    model.reentrant = True
    return model


DDP = DistributedDataParallel
WRAPPINGS = {
    "compiled inside": lambda model, _: DDP(compiled(model)),
    "compiled outside": lambda model, _: compiled(DDP(model)),
    "checkpointed": lambda model, _: DDP(Checkpointed(*model)),
    "reentrant": lambda model, _: DDP(reentrant(model)),
    "compiled in checkpoints": lambda model, _: DDP(Checkpointed(*compiled_blocks(model))),
    "replicate": lambda model, _: replicate(model),
    "high-precision FSDP2": shard,
    "compiled FSDP2": lambda model, device: shard(compiled_blocks(model), device),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_history_is_shared(device, wrapping):
    check_training(delayed_stack(device), lambda x: WRAPPINGS[wrapping](x, device), device, 4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_one_collective_over_the_group_that_shares_the_layer(device, wrapper):
    mesh, model = mesh_of(device, dp=2, tp=2)["tp"], delayed_stack(device)
    if wrapper == "DDP":
        model = DDP(model, process_group=mesh.get_group())
    else:
        shard(model, device, mesh)
    for batch in batches(device, 32, 2):
        with Recorder() as recorder:
            loss_of(model, batch).backward()
        assert [x.ranks for x in amax_reductions(recorder)] == [tuple(mesh.mesh.tolist())]
    first, second, third, fourth = histories(model)
    assert torch.equal(first, second)
    assert torch.equal(third, fourth)
    assert first[0, 0, 0] < third[0, 0, 0]


@pytest.mark.ranks(2)
def test_nothing_is_shared_outside_ddp_or_against_the_recipe(device):
    batch = batches(device, 32, 1)[0]
    wrapped, opted_out = DDP(delayed_stack(device)), DDP(delayed_stack(device, reduce_amax=False))
    loss_of(wrapped, batch).backward()
    with Recorder() as recorder:
        loss_of(delayed_stack(device), batch).backward()
        loss_of(opted_out, batch).backward()
        loss_of(wrapped.module, batch).backward()
        with torch.no_grad():
            wrapped(batch)
    assert not amax_reductions(recorder)
    assert not torch.equal(*histories(opted_out))


class Boxed:
    def __init__(self, value):
        self.value = value


register_pytree_node(Boxed, lambda x: ([x.value], None), lambda values, _: Boxed(*values))


class Boxing(nn.Sequential):
    def forward(self, x):
        return Boxed(super().forward(x))


@pytest.mark.ranks(2)
def test_the_history_is_shared_where_the_output_is_a_pytree_node(device):
    model = fully_shard(Boxing(*delayed_stack(device)), mesh=mesh_of(device))
    model(batches(device, 32, 1)[0]).value.sum().backward()
    assert torch.equal(*histories(model))


class OneOfEach(nn.Sequential):
    def forward(self, x):
        return self[dist.get_rank()](x)


@pytest.mark.ranks(2)
def test_ranks_may_run_different_layers(device):
    model = DDP(OneOfEach(*delayed_stack(device)), find_unused_parameters=True)
    for batch in batches(device, 32, 2):
        loss_of(model, batch).backward()
    first, second = histories(model)
    assert torch.equal(first, second)
    assert (first[:, :, 0] > 0).sum(1).tolist() == [2, 2, 0]


@pytest.mark.ranks(2)
def test_a_layer_that_ddp_ignores_keeps_its_own_history(device):
    model = delayed_stack(device)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.0.weight", "0.0.bias"])
    loss_of(DDP(model), batches(device, 32, 1)[0]).backward()
    first, second = histories(model)
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False, True, True]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fp8_gather", [False, True])
def test_a_sharded_delayed_run_resumes_exactly(device, fp8_gather):
    def build():
        recipe = torchfp8.Recipe.delayed(margin=1)
        model = shard(convert(stack(device, WIDTHS), recipe, fsdp_all_gather=fp8_gather), device)
        return model, torch.optim.SGD(model.parameters(), lr=1)

    def train(model, optimizer, data):
        for batch in data:
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
        return loss

    data, original, resumed = batches(device, 32, 4), build(), build()
    train(*original, data[:2])
    resumed[0].load_state_dict(original[0].state_dict())
    torchfp8.load_scaling_state_dict(resumed[0], torchfp8.scaling_state_dict(original[0]))
    assert train(*resumed, data[2:]) == train(*original, data[2:])


@pytest.mark.ranks(2)
def test_the_data_parallel_check_fails_on_every_rank_and_names_the_cause(device):
    def other_recipe_on_one_rank(model):
        return DDP(convert(model, "rowwise") if dist.get_rank() else model)

    model = convert(stack(device, WIDTHS))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(AssertionError, match=r"(?s)in step 0.*the gradient of 0\.0\.weight"):
        check_training(model, other_recipe_on_one_rank, device, tolerance=1e-2)
    with pytest.raises(AssertionError, match="the gradient of"):
        check_training(model, lambda unwrapped: None, device, tolerance=1e-2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    with pytest.raises(ValueError, match="batches is empty"):
        assert_data_parallel_parity(model, DDP, [], loss_of)
    with pytest.raises(ValueError, match="Call convert_to_float8 first"):
        check_training(stack(device, WIDTHS), DDP, device)
    with pytest.raises(ValueError, match="already sharded"):
        check_training(shard(model, device), DDP, device)


@pytest.mark.ranks(2)
def test_the_tensor_parallel_check_sees_fp8_missing(device):
    def parallelize(mlp):
        parallelize_mlp(torchfp8.convert_from_float8(mlp), mesh_of(device), STOCK_STYLES)

    model, x = convert(GatedMlp(32, 32).to(device)), torch.randn(8, 32).to(device)
    with pytest.raises(AssertionError, match="the output"):
        assert_tensor_parallel_parity(model, parallelize, x, mesh_of(device))
