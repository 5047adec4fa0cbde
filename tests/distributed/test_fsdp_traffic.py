"""What FSDP2 sends, what it keeps, and when it measures the weights."""

import gc
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_support import (
    RECIPES,
    batches,
    check_training,
    convert,
    loss_of,
    mesh_of,
    notes,
    shard,
    stack,
    whole,
    widths_for,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchfp8
from benchmarks.recorder import Recorder


def bare_layers(device, width, count=2):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).to(device)


def recorded_step(model, batch):
    with Recorder() as recorder:
        loss_of(model, batch).backward()
    return recorder


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reshards", [True, False])
@pytest.mark.parametrize("recipe", RECIPES)
def test_bytes_on_the_wire(device, recipe, reshards):
    model = shard(convert(bare_layers(device, 256), recipe), device, reshard_after_forward=reshards)
    recorder = recorded_step(model, batches(device, 256, 1)[0])
    gathers = recorder.of("allgather")
    assert {each.dtype for each in gathers} == {torch.uint8}
    assert len(gathers) == (4 if reshards else 2), gathers
    for in_backward in {False, reshards}:
        sent = gathers + recorder.of("allreduce")
        size = sum(each.size for each in sent if each.in_backward == in_backward)
        assert 1 <= size / (2 * 256 * 256) <= 1.05, (size, sent)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed"])
def test_one_all_reduce_serves_the_whole_model(device, recipe):
    def forward_reductions():
        reductions = recorded_step(model, batch).of("allreduce")
        return sum(not each.in_backward for each in reductions)

    model, batch = shard(convert(bare_layers(device, 32, 5), recipe), device), torch.ones(4, 32)
    assert [forward_reductions(), forward_reductions()] == [1, 1]
    with Recorder() as recorder:
        torchfp8.precompute_scales(model)
    assert [each.kind for each in recorder.collectives] == ["allreduce"]
    if recipe != "rowwise":
        measuring = [name for name in recorder.operators if "norm" in name or "max" in name]
        assert measuring == ["aten::_foreach_norm.Scalar"], measuring
    model.state_dict()
    assert [forward_reductions(), forward_reductions()] == [0, 0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_small_tiles_need_no_all_reduce(device, recipe):
    model = shard(convert(bare_layers(device, 256), recipe), device)
    with Recorder() as recorder:
        torchfp8.precompute_scales(model)
    assert not recorder.collectives
    assert not recorded_step(model, batches(device, 256, 1)[0]).of("allreduce")


def test_precompute_without_shards_does_nothing():
    model = convert(bare_layers("cpu", 32))
    with Recorder() as recorder:
        torchfp8.precompute_scales(model)
    assert not recorder.operators
    with pytest.raises(TypeError, match=r"Pass a torch\.nn\.Module"):
        torchfp8.precompute_scales(model.state_dict())


def step_with(**options):
    return lambda model, *_: torch.optim.AdamW(model.parameters(), lr=5, **options).step()


def scaled(state):
    return {name: value * 20 for name, value in state.items()}


def load_checkpoint(model, earlier, folder):
    dcp.save(scaled(earlier), checkpoint_id=folder)
    dcp.load(earlier, checkpoint_id=folder)


def load_full_state(model, earlier, folder):
    full = {name: whole(value) for name, value in scaled(earlier).items()}
    set_model_state_dict(model, full, options=StateDictOptions(full_state_dict=True))


def write_through(view):
    @torch.no_grad()
    def write(model, *_):
        for parameter in model.parameters():
            view(parameter).__imul__(20)

    return write


CHANGES = {
    "fused optimizer": step_with(fused=True),
    "foreach optimizer": step_with(foreach=True),
    "plain optimizer": step_with(foreach=False),
    "load_state_dict": lambda model, earlier, _: model.load_state_dict(scaled(earlier)),
    "assign": lambda model, earlier, _: model.load_state_dict(scaled(earlier), assign=True),
    "checkpoint": load_checkpoint,
    "full state": load_full_state,
    "state dict": lambda model, earlier, _: [value.mul_(20) for value in earlier.values()],
    "data": write_through(lambda parameter: parameter.data),
    "local data": write_through(lambda parameter: parameter.to_local().data.view(-1)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("ranks", "rows"), [(2, 65), (3, 2)])
def test_an_old_scale_is_never_used(pools, device, tmp_path, change, ranks, rows):
    pools.run(ranks, change_weights, device=device, change=change, rows=rows, folder=tmp_path)


def change_weights(device, change, rows, folder):
    for recipe in ("tensorwise", "rowwise"):
        model = shard(convert(stack(device, (32, rows, 32)), recipe), device)
        batch, earlier = batches(device, 32, 1)[0], model.state_dict()
        loss_of(model, batch).backward()
        before = whole(model[0][0].weight).abs().max()
        torchfp8.precompute_scales(model)
        CHANGES[change](model, earlier, folder / recipe)

        assert whole(model[0][0].weight).abs().max() > 2 * before
        reference = convert(stack(device, (32, rows, 32)), recipe)
        reference.load_state_dict({name: whole(x) for name, x in model.state_dict().items()})
        assert torch.equal(model(batch * 0.01), reference(batch * 0.01))
        assert set(notes(model)) == {"gathered as FP8"}


@pytest.mark.ranks(2)
def test_one_rank_may_read_and_change_a_copy(device):
    model = shard(convert(bare_layers(device, 32)), device)
    torchfp8.precompute_scales(model)
    if dist.get_rank() == 0:
        model[0].weight.detach().to_local().double().abs_().max().item()
        model.state_dict()
    assert not recorded_step(model, batches(device, 32, 1)[0]).of("allreduce")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_non_finite_weight_on_one_rank_reaches_all(device, recipe, value):
    model = convert(bare_layers(device, 256, 1), recipe)
    model[0].weight.data[-1, 3] = value
    output = shard(model, device)(torch.ones(4, 256, device=device))
    assert not output[:, -1].isfinite().any()


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = (x for x in tree_leaves(result) if type(x) is torch.Tensor)
        self.storages += [weakref.ref(x.untyped_storage()) for x in made]
        return result

    def sizes_alive(self):
        return {x.data_ptr(): x.nbytes() for ref in self.storages if (x := ref()) is not None}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", [*RECIPES, "off"])
def test_nothing_of_an_unsharded_weight_outlives_resharding(device, recipe):
    def large_survivors():
        alive = allocations.sizes_alive()
        return [size for at, size in alive.items() if size >= 256 * 256 and at not in expected()]

    def assert_none_survives():
        dist.barrier()  # gloo holds the buffers of its latest collectives.
        dist.barrier()
        for _ in range(500):  # Its threads drop them in their own time.
            if not large_survivors():
                return
            time.sleep(0.01)
        assert not large_survivors()

    def expected():
        shards = [x for weight in model.parameters() for x in (weight, weight.grad)]
        return {x.to_local().untyped_storage().data_ptr() for x in shards if x is not None}

    model = convert(bare_layers(device, 256), "rowwise" if recipe == "off" else recipe)
    shard(model, device)
    gc.disable()  # What only a collection would free counts as kept.
    try:
        for _ in range(2):
            with Allocations() as allocations:
                with torchfp8.autocast(enabled=recipe != "off"):
                    loss = loss_of(model, batches(device, 256, 1, shape=(4,))[0])
                assert_none_survives()
                loss.backward()
                assert_none_survives()
    finally:
        gc.enable()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.embedding = nn.Linear(32, 32), nn.Embedding(64, 32)
        self.head = nn.Linear(32, 64, bias=False)

    def forward(self, x):
        return self.head(self.first(x) + self.embedding(x.argmax(-1)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ties_first", [True, False])
def test_a_weight_tied_to_an_embedding_travels_in_high_precision(device, ties_first):
    def parallelize(model):
        fully_shard(model, mesh=mesh_of(device))
        assert model.head.weight is model.embedding.weight
        assert notes(model) == [
            "gathered as FP8",
            "gathered in high precision: the weight is tied to Embedding.weight",
        ]

    model = Tied().to(device)
    if not ties_first:
        convert(model)
    model.head.weight = model.embedding.weight
    check_training(convert(model) if ties_first else model, parallelize, device, precompute=True)


HIGH_GRAD_INPUT = torchfp8.Recipe(torchfp8.Recipe.preset("rowwise").output, None, None)


@pytest.mark.parametrize(
    ("ranks", "recipe", "rows", "options", "reason"),
    [
        (2, "blockwise", 128, {}, "shards of 64 rows split a 128x128 tile"),
        (2, "mxfp8", 63, {}, "63 rows are uneven on 2 ranks"),
        (3, "blockwise", 2, {}, "shards of 1 rows split a 128x128 tile"),
        (2, HIGH_GRAD_INPUT, 32, {}, "the recipe multiplies by the weight in high precision"),
        (2, "rowwise", 32, {"by_columns": True}, "the weight is not sharded by rows"),
        (4, "rowwise", 32, {"reshard_after_forward": 2}, "reshard_after_forward is a number"),
    ],
)
def test_summary_says_why_a_gather_is_in_high_precision(
    pools, device, ranks, recipe, rows, options, reason
):
    arguments = {"recipe": recipe, "rows": rows, "reason": reason, **options}
    pools.run(ranks, train_in_spite_of, device=device, **arguments)


def train_in_spite_of(device, recipe, rows, reason, by_columns=False, **options):
    def parallelize(model):
        with pytest.warns(UserWarning, match=f"fsdp_all_gather=True, but .*{reason}"):
            shard(model, device, shard_placement_fn=lambda x: Shard(-by_columns), **options)
        assert f"gathered in high precision: {reason}" in str(torchfp8.summary(model)), notes(model)

    check_training(convert(stack(device, (32, rows)), recipe), parallelize, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank_may_read_a_gathered_weight(device, recipe):
    def log(layer, _):
        with Recorder() as recorder, pytest.warns(UserWarning, match="gets its rounded values"):
            logged.append(layer.weight.detach().clone())
        assert not recorder.collectives

    model, logged = convert(bare_layers(device, 256), recipe), []
    scaling = model[0].recipe.output.b
    expected = torchfp8.quantize(model[0].weight.detach(), scaling).dequantize()
    shard(model, device)
    if dist.get_rank() == 0:
        model[0].register_forward_pre_hook(log)
    loss_of(model, batches(device, 256, 1)[0]).backward()
    torch.testing.assert_close(logged, [expected] * (dist.get_rank() == 0), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_gathered_weight_is_read_only_and_ends_with_resharding(device):
    model = fully_shard(convert(bare_layers(device, 32)), mesh=mesh_of(device))
    model.unshard()
    weight = model[0].weight
    with pytest.raises(RuntimeError, match=r"read-only\. Call reshard"), torch.no_grad():
        weight.zero_()
    model.reshard()
    with pytest.raises(RuntimeError, match="freed"), pytest.warns(UserWarning, match="rounded"):
        weight.sum()


@pytest.mark.ranks(2)
def test_monitor_leaves_results_alone_and_measures_a_weights_shard(device):
    def step(model):
        return torch.autograd.grad(loss_of(model, batch), batch)[0]

    model = shard(convert(stack(device, widths_for("rowwise")), "rowwise"), device)
    batch = batches(device, 32, 1)[0]
    with warnings.catch_warnings(action="error"), torchfp8.monitor(model) as report:
        watched = step(model)
    assert torch.equal(watched, step(model))
    weight = next(each for each in report if (each.name, each.operand) == ("0.0", "weight"))
    assert weight.amax == model[0][0].weight.to_local().abs().max().item()
