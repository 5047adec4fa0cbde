"""Stored weights under DDP and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_support import batches, convert, loss_of, mesh_of, shard, stack, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import torchfp8

# Shards that are even and need no padding, then uneven ones that split tiles.
WIDTHS = (32, 64, 131, 32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def stored(model, recipe="tensorwise", **options):
    """Its biases train."""
    for block in model:
        block[0].weight.requires_grad_(False)
    return convert(model, recipe, store_frozen=True, **{"fsdp_all_gather": False} | options)


def results(model, batch):
    loss = loss_of(model, batch)
    batch.grad = None
    loss.backward()
    return loss.detach(), batch.grad


def full_state(model):
    return {name: whole(value).cpu() for name, value in model.state_dict().items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_fsdp_shards_and_gathers_the_bytes(device, recipe):
    reference = stored(stack(device, WIDTHS), recipe, fsdp_all_gather=recipe == "rowwise")
    model = shard(copy.deepcopy(reference), device)
    for batch in batches(device, 32, 2):
        assert_equal(results(model, batch), results(reference, batch))
    assert_equal(full_state(model), full_state(reference))
    for block, (rows, columns) in zip(model, [(32, 32), (66, 64), (16, 131)], strict=True):
        record = block[0]._float8.parallel.record.param
        assert record._sharded_param_data.rowwise_data.untyped_storage().nbytes() == rows * columns
        assert [(x.dtype, x.numel()) for x in record.all_gather_outputs] == [
            (torch.uint8, 2 * rows * columns)
        ]
        assert record.unsharded_param.rowwise_data.untyped_storage().nbytes() == 0
    assert "gathered in high precision" not in str(torchfp8.summary(model))
    assert all(each.notes[0].startswith("stored as") for each in torchfp8.summary(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("start", ["meta", "running", "assign", "broadcast", "dcp", "dcp and load"])
def test_a_sharded_model_loads_a_state_dict(device, start, tmp_path):
    source, batch = stack(device, WIDTHS), batches(device, 32, 1)[0]
    for parameter in source.parameters():
        parameter.data = 3 * parameter.data.flip(0)
    model = shard(stored(stack("meta" if start == "meta" else device, WIDTHS), "blockwise"), device)
    if start == "meta":
        model.to_empty(device=device)
    else:
        results(model, batch)
    if start == "assign":
        model.load_state_dict(shard(copy.deepcopy(source), device).state_dict(), assign=True)
    elif start.startswith("dcp"):
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
        if start == "dcp and load":
            model.load_state_dict(state)
    else:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=start == "broadcast")
        set_model_state_dict(model, copy.deepcopy(source.state_dict()), options=options)
    for _ in range(2):
        assert_equal(results(model, batch), results(stored(source, "blockwise"), batch))
    assert_equal(full_state(model), full_state(source))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["load", "assign", "dcp", "broadcast"])
def test_a_load_of_its_own_values_keeps_scales_that_a_publisher_chose(device, way, tmp_path):
    reference, batch = stored(stack(device, WIDTHS), "rowwise"), batches(device, 32, 1)[0]
    for block in reference:
        block[0].weight.rowwise_scale.mul_(1.3)
    model = shard(copy.deepcopy(reference), device)
    if way == "dcp":
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    elif way == "broadcast":
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, copy.deepcopy(reference.state_dict()), options=options)
    else:
        model.load_state_dict(model.state_dict(), assign=way == "assign")
    assert_equal(results(model, batch), results(reference, batch))
    assert_equal(full_state(model), full_state(reference))


@pytest.mark.ranks(2)
def test_mixed_precision_offload_and_compile(device):
    reference = stored(stack(device, WIDTHS), "rowwise")
    model = copy.deepcopy(reference)
    for block in model:
        block.compile(backend="aot_eager")
    policy, offload = MixedPrecisionPolicy(torch.bfloat16), CPUOffloadPolicy(device == "cuda")
    shard(model, device, mp_policy=policy, offload_policy=offload)
    reference.bfloat16()
    for batch in batches(device, 32, 2):
        batch = batch.detach().bfloat16().requires_grad_()
        assert_equal(results(model, batch), results(reference, batch))


@pytest.mark.ranks(2)
def test_what_fsdp_cannot_do_is_refused(device):
    model = shard(stored(stack(device, WIDTHS)), device)
    with pytest.raises(RuntimeError, match="only by load_state_dict"):
        model[0][0].weight.mul_(2)
    with pytest.raises(ValueError, match="stored in FP8 and sharded"):
        torchfp8.convert_from_float8(model)
    model[0].unshard()
    with pytest.raises(RuntimeError, match="only by load_state_dict"):
        model[0][0].weight.data += 1
    with pytest.raises(ValueError, match="along dimension 1"):
        fully_shard(
            stored(stack(device, (32, 32))),
            mesh=mesh_of(device),
            shard_placement_fn=lambda x: Shard(x.dim() - 1),
        )
    with pytest.warns(UserWarning, match="stored no weight"):
        late = stored(shard(stack(device, WIDTHS), device))
    assert "store it before fully_shard" in torchfp8.summary(late)[0].notes[0]

    unlike = stack(device, WIDTHS)
    unlike[0][0].weight.data *= 1 + dist.get_rank()
    with pytest.raises(RuntimeError, match="ranks stored different weights"):
        shard(stored(unlike), device)(batches(device, 32, 1)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("alone_in_its_bucket", [False, True])
def test_ddp_gives_every_rank_the_first_ones_bytes(device, alone_in_its_bucket):
    reference, model = (stack(device, (32, 48)).bfloat16() for _ in range(2))
    if dist.get_rank() > 0:
        model[0][0].reset_parameters()
    for each in (reference, model):
        stored(each)
        if alone_in_its_bucket:  # DDP groups by dtype, and broadcasts a single tensor in place.
            each[0][0].bias = nn.Parameter(each[0][0].bias.float())
    wrapped = nn.parallel.DistributedDataParallel(model)
    for name in ("rowwise_data", "rowwise_scale"):
        assert_equal(getattr(model[0][0].weight, name), getattr(reference[0][0].weight, name))
    batch = batches(device, 32, 1, seed=0)[0]
    with torch.autocast(device, torch.bfloat16):
        assert_equal(results(wrapped, batch), results(reference, batch))
    assert_equal(model[0][0].bias.grad, reference[0][0].bias.grad)
