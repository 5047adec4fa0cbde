"""Optimizers with small state, on weights that FSDP2 gathers as FP8."""

from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from parallel_support import batches, convert, loss_of, notes, shard, stack
from small_optimizers import NAMES, optimizer_class
from support import assert_identical
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy

import torchfp8

WIDTHS = (128, 64, 128)  # torchao keeps the state of a shard under 4096 values in high precision.
RATE = 5e-2  # So that each step changes the amaxes.
# torchao 0.18 cannot step a bf16 shard, whether or not the model is converted.
SHARD_DTYPES = {"AdamWFp8": torch.float32, "FlashAdamW": torch.bfloat16}


def sharded(device, name, gathers=True, widths=WIDTHS, dtype=torch.bfloat16):
    model = stack(device, widths).to(SHARD_DTYPES[name])
    for block in model:
        block[0].bias = None
    shard(
        convert(model, fsdp_all_gather=gathers),
        device,
        mp_policy=MixedPrecisionPolicy(dtype),
    )
    assert (set(notes(model)) == {"gathered as FP8"}) == gathers
    return model


def train(model, device, after_backward, steps=range(3), loss_of=loss_of):
    losses, data = [], batches(device, WIDTHS[0], steps.stop)
    for step in steps:
        losses.append(loss := loss_of(model, data[step].bfloat16()))
        loss.backward()
        after_backward()
        model.zero_grad()
    return torch.stack(losses).detach()


def loss_with_a_block_run_twice(model, batch):
    """The second gather measures every weight again, and some amaxes wait for the next pass."""
    return (model[0](model(batch)).float() - 0.5).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kept_by", ["precompute_scales", "a second gather"])
def test_no_amax_outlives_a_step(device, name, kept_by):
    def losses(gathers):
        # Newer torch sums two uses of a plain weight in its shard's dtype, so that is the only one.
        model = sharded(device, name, gathers, dtype=SHARD_DTYPES[name])
        step = make(model.parameters(), RATE).step
        if kept_by == "a second gather":
            return train(model, device, step, loss_of=loss_with_a_block_run_twice)
        torchfp8.precompute_scales(model)
        return train(model, device, step)

    with optimizer_class(name, device) as make:
        assert_identical(losses(gathers=True), losses(gathers=False))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES[1:])
def test_no_amax_outlives_a_step_that_is_taken_in_backward(device, name):
    from flashoptim import enable_gradient_release

    def losses(gathers):
        model = sharded(device, name, gathers)
        enable_gradient_release(model, optimizer := make(model.parameters(), RATE))
        torchfp8.precompute_scales(model)
        result = train(model, device, lambda: None)
        assert len(optimizer.state) == 2
        return result

    with optimizer_class(name, device) as make:
        assert_identical(losses(gathers=True), losses(gathers=False))


@pytest.mark.ranks(2)
def test_a_look_at_a_shards_address_on_one_rank_starts_no_collective(device):
    model = sharded(device, "AdamWFp8")
    torchfp8.precompute_scales(model)
    if torch.distributed.get_rank() == 0:
        model[0][0].weight.to_local().data_ptr()
    with mock.patch("torchfp8.distributed._fsdp.shard.reduce_amax", side_effect=AssertionError):
        train(model, device, lambda: None, range(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES[:1])
def test_one_compiled_step_serves_all_weights_of_a_shape(device, name):
    def losses(gathers, backend):
        with optimizer_class(name, device, backend) as make:
            model = sharded(device, name, gathers, widths=(128,) * 4)
            torchfp8.precompute_scales(model)
            return train(model, device, make(model.parameters(), RATE).step)

    counter = CompileCounterWithBackend("aot_eager")
    assert_identical(losses(True, counter), losses(False, None))
    assert counter.frame_count == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumes_from_a_distributed_checkpoint(device, name, tmp_path):
    def start():
        model = sharded(device, name)
        return model, make(model.parameters(), RATE)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    with optimizer_class(name, device) as make:
        model, optimizer = start()
        train(model, device, optimizer.step, range(2))
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
        expected = train(model, device, optimizer.step, range(2, 4))

        model, optimizer = start()
        torchfp8.precompute_scales(model)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_identical(train(model, device, optimizer.step, range(2, 4)), expected)
