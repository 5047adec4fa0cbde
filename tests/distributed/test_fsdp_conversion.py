"""What conversion promises still holds with `fsdp_all_gather=True`, sharded or not."""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from parallel_support import (
    batches,
    check_training,
    convert,
    loss_of,
    mesh_of,
    notes,
    shard,
    stack,
    whole,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchfp8
from benchmarks.recorder import Recorder
from torchfp8._conversion import adapters
from torchfp8._nn.linear import Converted

WIDTHS = (32, 65, 32)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def full_state(model):
    return {name: whole(value).cpu() for name, value in model.state_dict().items()}


def test_an_unsharded_model_keeps_its_plain_parameters(device):
    model = stack(device, (32, 32, 32))
    model[1][0].weight = model[0][0].weight
    parameters, batch = list(model.parameters()), batches(device, 32, 1, seed=0)[0]
    expected = convert(copy.deepcopy(model), fsdp_all_gather=False)(batch)
    convert(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert {type(x) for x in parameters} == {nn.Parameter}
    assert {type(x) for x in model.state_dict().values()} == {torch.Tensor}
    assert model[1][0].weight is model[0][0].weight
    assert notes(model) == ["not sharded by FSDP2"] * 2
    assert_equal(model(batch), expected)


def test_the_option_must_be_a_bool():
    model = stack("cpu", WIDTHS)
    with pytest.raises(TypeError, match="Pass True or False"):
        convert(model, fsdp_all_gather="no")
    assert type(model[0][0]) is nn.Linear


def test_a_copied_layer_takes_no_other_along():
    def pickled_size(module):
        torch.save(module, buffer := io.BytesIO())
        return buffer.tell()

    few, many = (convert(stack("cpu", [16] * count), "delayed") for count in (2, 9))
    assert pickled_size(many[0]) == pickled_size(few[0])


@pytest.mark.ranks(2)
def test_a_sharded_state_dict_is_plain(device):
    model = shard(convert(stack(device, WIDTHS)), device)
    unconverted = shard(stack(device, WIDTHS), device)
    for _ in range(2):
        state = model.state_dict()
        assert {(type(x), type(x.to_local())) for x in state.values()} == {(DTensor, torch.Tensor)}
        assert_equal(full_state(model), full_state(unconverted))
        loss_of(model, batches(device, 32, 1)[0]).backward()

    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], buffer := io.BytesIO())
    assert b"torchfp8" not in buffer.getvalue()
    buffer.seek(0)
    unconverted.load_state_dict(torch.load(buffer)[0])
    assert_equal(full_state(model), full_state(unconverted))


def test_safetensors(pools, device):
    pytest.importorskip("safetensors")
    pools.run(2, save_safetensors, device=device)


def save_safetensors(device):
    from safetensors.torch import load, save

    model, expected = convert(stack(device, WIDTHS)), full_state(stack(device, WIDTHS))
    assert_equal(load(save(model.state_dict())), expected)
    options = StateDictOptions(full_state_dict=True)
    assert_equal(load(save(get_model_state_dict(shard(model, device), options=options))), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_from_two_ranks_loads_on_three_and_unconverted(pools, device, tmp_path):
    weights, output = pools.run(2, train_and_save, device=device, folder=tmp_path)[0]

    unconverted = stack(device, WIDTHS)
    dcp.load({"model": unconverted.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    assert_equal({name: x.tolist() for name, x in full_state(unconverted).items()}, weights)
    assert pools.run(3, load_and_run, device=device, folder=tmp_path) == [(weights, output)] * 3


def trainer(device):
    model = shard(convert(stack(device, WIDTHS), "rowwise"), device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def outcome(model, device):
    weights = {name: x.tolist() for name, x in full_state(model).items()}
    return weights, model(batches(device, 32, 1, seed=0)[0]).tolist()


def train_and_save(device, folder):
    model, optimizer = trainer(device)
    loss_of(model, batches(device, 32, 1)[0]).backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)
    return outcome(model, device)


def load_and_run(device, folder):
    model, optimizer = trainer(device)
    model_state, optimizer_state = get_state_dict(model, optimizer)
    torchfp8.precompute_scales(model)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    return outcome(model, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed"])
def test_converting_after_sharding(device, recipe, has_run):
    def parallelize(model):
        shard(torchfp8.convert_from_float8(model), device)
        parameters = list(model.parameters())
        if has_run:
            model(torch.ones(4, 32))
        convert(model, recipe)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert set(notes(model)) == {"gathered as FP8"}

    check_training(convert(stack(device, WIDTHS), recipe), parallelize, device, precompute=True)


@pytest.mark.ranks(2)
def test_switching_recipes_and_converting_back_while_sharded(device):
    model, batch = shard(convert(stack(device, WIDTHS)), device), batches(device, 32, 1)[0]
    reference, parameters = stack(device, WIDTHS), list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for change, dtype in [
        (lambda x: convert(x, "tensorwise"), torch.uint8),
        (lambda x: convert(x, "rowwise"), torch.uint8),
        (lambda x: convert(x, "rowwise", fsdp_all_gather=False), torch.float32),
        (lambda x: convert(x, "delayed"), torch.uint8),
        (torchfp8.convert_from_float8, torch.float32),
    ]:
        change(model)
        change(reference).load_state_dict(full_state(model))
        with Recorder() as recorder:
            loss = loss_of(model, batch)
        assert_equal(loss, loss_of(reference, batch))
        assert {each.dtype for each in recorder.of("allgather")} == {dtype}
        loss.backward()
        optimizer.step()
        torchfp8.precompute_scales(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert {type(x._local_tensor) for x in parameters} == {torch.Tensor}
    assert not model[0][0]._state_dict_hooks


@pytest.mark.ranks(2)
def test_converting_part_of_a_sharded_module_raises_and_changes_nothing(device):
    model = fully_shard(stack(device, WIDTHS), mesh=mesh_of(device))
    with pytest.raises(ValueError, match=r"0 is already sharded.*before fully_shard"):
        convert(model[0])
    assert type(model[0][0]) is nn.Linear
    convert(model)
    with pytest.raises(ValueError, match=r"already sharded.*Pass that module"):
        torchfp8.convert_from_float8(model[0])
    assert set(notes(model)) == {"gathered as FP8"}


@pytest.mark.ranks(2)
def test_an_fp8_gather_is_quiet_and_one_that_is_not_happening_warns(device):
    def run(wrap):
        loss_of(
            wrap(model := convert(stack(device, (32, 32)))), torch.ones(4, 32).to(device)
        ).backward()
        return notes(model)

    def divided(model):
        return parallelize_module(model, mesh_of(device), {"0.0": ColwiseParallel()})

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert run(lambda model: shard(model, device)) == ["gathered as FP8"]
    for wrap in (nn.parallel.DistributedDataParallel, divided):
        with pytest.warns(UserWarning, match="fsdp_all_gather=True, but .* not sharded by FSDP2"):
            run(wrap)
    # As if a release of torch had renamed it.
    with mock.patch("torchfp8._nn.linear.FSDP_MARK", "renamed"):
        with pytest.warns(UserWarning, match="no module that FSDP2 shards was found"):
            (note,) = run(lambda model: shard(model, device))
        assert note.startswith("gathered in high precision: it is a DTensor")


class TwoMatrices(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(32, 32) / 8) for _ in range(2))


class TwoMatricesForward(Converted):
    def forward(self, x):
        x = self._float8_project(self._float8_up, x, self.up, None)
        return self._float8_project(self._float8_down, x, self.down, None)


@pytest.mark.ranks(2)
def test_sites_that_are_not_called_weight(device):
    def parallelize(model):
        copies.append(shard(model, device))

    adapter, copies = adapters.Adapter(TwoMatricesForward, ("up", "down")), []
    with mock.patch.dict(adapters.ADAPTERS, {f"{__name__}.TwoMatrices": adapter}):
        model = convert(nn.Sequential(nn.Linear(32, 32), TwoMatrices()).to(device), "rowwise")
        check_training(model, parallelize, device, precompute=True)
        assert notes(copies[0]) == ["gathered as FP8"] * 3
        assert {type(x.to_local()) for x in copies[0].state_dict().values()} == {torch.Tensor}
        assert not torchfp8.convert_from_float8(copies[0])[1]._state_dict_hooks


@pytest.mark.ranks(4)
@pytest.mark.parametrize("style", [None, ColwiseParallel, RowwiseParallel])
def test_large_enough_judges_what_one_rank_multiplies_by(device, style):
    mesh = mesh_of(device, dp=2, tp=2)
    for side, expected in ((2048, style is None), (3072, True)):
        layer = nn.Linear(side, side, device="meta")
        if style:
            parallelize_module(layer, mesh["tp"], style())
        assert torchfp8.large_enough(layer, "layer") == expected
        assert torchfp8.large_enough(fully_shard(layer, mesh=mesh["dp"]), "layer") == expected


@pytest.mark.ranks(2)
def test_changing_dtype_after_sharding(device):
    def parallelize(model):
        torchfp8.precompute_scales(shard(model.float(), device))
        model.bfloat16()

    model = convert(stack(device, WIDTHS)).bfloat16()
    data = [batch.detach().bfloat16() for batch in batches(device, 32, 3)]
    torchfp8.testing.assert_data_parallel_parity(model, parallelize, data, loss_of, tolerance=0)


@pytest.mark.ranks(2)
def test_gradient_clipping(device):
    def clipping(parameters):
        def clip(*_):
            assert whole(nn.utils.clip_grad_norm_(parameters, 1e-3)) > 1e-3

        optimizer = torch.optim.SGD(parameters, lr=100)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    model = convert(stack(device, WIDTHS))
    check_training(model, lambda x: shard(x, device), device, optimizer=clipping, tolerance=1e-6)
