"""Ranks may run different layers and different numbers of microbatches, as unconverted ones may."""

import contextlib
import copy
import random

import pytest
import torch
import torch.distributed as dist
from parallel_support import (
    RECIPES,
    assert_same_training,
    batches,
    convert,
    histories,
    mesh_of,
    notes,
    varied,
    whole,
)
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torchfp8
from benchmarks.recorder import Recorder

KINDS_OF_CALL = ("plain", "plain", "checkpoint", "reentrant")


def called(kind, function, *arguments):
    if kind == "plain":
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=kind == "reentrant")


class Unit(nn.Module):
    """A route lists the layers to run, each with its kind of call."""

    def __init__(self, width=32, layers=3):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x, route):
        x = self.norm(x)
        for index, kind in route:
            x = called(kind, self.layers[index], x).tanh()
        return x


class Units(nn.Sequential):
    def forward(self, x, program):
        for index, kind, route in program:
            x = called(kind, self[index], x, route)
        return x


def plainly(*indices):
    return [(index, "plain") for index in indices]


def assert_ranks_agree(model):
    first, second = histories(model)
    assert torch.equal(first, second)
    return first


def random_program(model, common, own):
    """FSDP2 itself needs all ranks to run the same modules, and to train the same parameters."""
    program = []
    for index in common.sample(range(len(model)), common.randint(1, len(model))):
        route = [i for i, layer in enumerate(model[index].layers) if layer.weight.requires_grad]
        route += own.choices(range(3), k=own.randrange(4))
        own.shuffle(route)
        kinds = own.choices(KINDS_OF_CALL, k=len(route))
        program.append((index, common.choice(KINDS_OF_CALL), list(zip(route, kinds, strict=True))))
    return program


def run_random_programs(device, recipe, seed, fp8_gather):
    common, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    width = 256 if recipe == "blockwise" else 64
    torch.manual_seed(seed)
    model = varied(Units(Unit(width), Unit(width))).to(device)
    for unit in model:
        for layer in common.sample(list(unit.layers), common.randint(1, 3)):
            layer.requires_grad_(False)
    convert(model, recipe, fsdp_all_gather=fp8_gather)
    for module in (*model, model):
        fully_shard(module, mesh=mesh_of(device), reshard_after_forward=common.random() < 0.7)
    assert set(notes(model)) == {"gathered as FP8" if fp8_gather else None}

    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(3):
        data = batches(device, width, common.randint(1, 2), 2 * step + dist.get_rank(), (4,))
        for batch in data:
            model.set_requires_gradient_sync(batch is data[-1])
            model(batch, random_program(model, common, own)).square().sum().backward()
            results.append(batch.grad)
        results += [whole(x.grad).clone() for x in model.parameters() if x.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
        if common.random() < 0.5:
            torchfp8.precompute_scales(model)
    if recipe == "delayed":
        results.append(assert_ranks_agree(model))
    return results


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_programs_equal_those_with_plain_gathers(device, recipe):
    first = 10 * RECIPES.index(recipe)
    for seed in range(first, first + (6 if recipe == "delayed" else 2)):
        actual, expected = (run_random_programs(device, recipe, seed, x) for x in (True, False))
        assert_same_training(actual, expected, recipe)


def delayed_unit(device, **options):
    torch.manual_seed(0)
    return convert(Unit(layers=2).to(device), "delayed", **{"fsdp_all_gather": False} | options)


def step(model, device, route, size=1):
    """The number of amax reductions in backward. The first layer's input has the amax `size`."""
    inner = getattr(model, "module", model)
    hook = inner.norm.register_forward_hook(lambda *x: x[2] / x[2].abs().max().detach() * size)
    loss = model(batches(device, 32, 1)[0], route).square().sum()
    hook.remove()
    with Recorder() as recorder:
        loss.backward()
    return recorder.operators.count("_c10d_functional::all_reduce")


def input_history(model):
    own = assert_ranks_agree(model)[0, :, 0]
    return own[own > 0].tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [(2, 4), (3, 0)])
def test_a_rank_that_has_joined_answers_the_reduction(device, steps):
    model = DistributedDataParallel(delayed_unit(device))
    with model.join():
        for index in range(steps[dist.get_rank()]):
            with model.no_sync():
                step(model, device, plainly(0, 1))
            assert step(model, device, plainly(0, 1), 2 + index) == 1
    assert input_history(model) == list(range(1 + max(steps), 1, -1))


@contextlib.contextmanager
def without_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    yield
    model.set_requires_gradient_sync(True)
    model.set_reshard_after_backward(True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_unequal_microbatches_make_one_entry_in_one_reduction(device, wrapper):
    model = delayed_unit(device, fsdp_all_gather=wrapper == "FSDP2")
    if wrapper == "DDP":
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=mesh_of(device), reshard_after_forward=False)
    for largest in (8, 4):
        with without_sync(model):
            for size in (2, largest, 3)[: 1 + 2 * dist.get_rank()]:
                assert step(model, device, plainly(0, 1), size) == 0
        assert step(model, device, plainly(0, 1)) == 1
    assert input_history(model) == [4, 8]


def converted_after_wrapping(model, device):
    wrapper = DistributedDataParallel(
        torchfp8.convert_from_float8(model), find_unused_parameters=True
    )
    convert(model, "delayed", fsdp_all_gather=False)
    return wrapper


WRAPPERS = {
    "DDP": lambda model, _: DistributedDataParallel(model, find_unused_parameters=True),
    "a copy of DDP": lambda model, device: copy.deepcopy(WRAPPERS["DDP"](model, device)),
    "converted after DDP": converted_after_wrapping,
    "replicate": lambda model, _: replicate(copy.deepcopy(model), find_unused_parameters=True),
    "FSDP2": lambda model, device: fully_shard(convert(model, "delayed"), mesh=mesh_of(device)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rank_that_never_runs_an_fp8_layer(device, wrapper):
    model = delayed_unit(device)
    model.layers.requires_grad_(wrapper != "FSDP2")
    model = WRAPPERS[wrapper](model, device)
    kind = "reentrant" if wrapper == "FSDP2" else "checkpoint"
    for size in (4, 2, 3):
        assert step(model, device, [(0, kind), (1, kind)] * dist.get_rank(), size) == 1
    assert input_history(model) == [3, 2, 4]


@pytest.mark.ranks(2)
def test_a_rank_may_skip_a_module_that_is_sharded_over_other_ranks(device):
    def trained(fp8_gather):
        torch.manual_seed(0)
        model = convert(Units(Unit(), Unit()).to(device), "delayed", fsdp_all_gather=fp8_gather)
        fully_shard(model[1], mesh=mesh["own"])
        fully_shard(model, mesh=mesh["all"])
        program = [(index, "plain", plainly(0, 1, 2)) for index in range(1 + dist.get_rank())]
        for batch in batches(device, 32, 3):
            model(batch, program).square().sum().backward()
        first, second = histories(model)
        assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [
            index < 3 for index in range(6)
        ]
        return [whole(x.grad) for x in model[0].parameters()]

    mesh = mesh_of(device, all=2, own=1)
    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_gathered_weight_has_one_scale_though_histories_are_not_shared(device):
    torch.manual_seed(0)
    model = Unit(layers=1).to(device)
    model.layers.requires_grad_(False)
    convert(model, torchfp8.Recipe.delayed(margin=3, reduce_amax=False))
    x, expected = batches(device, 32, 1, seed=0)[0], copy.deepcopy(model)
    fully_shard(model, mesh=mesh_of(device))
    step(model, device, plainly(0) * dist.get_rank())
    torch.testing.assert_close(model(x, plainly(0)), expected(x, plainly(0)), rtol=0, atol=0.5)
    model.unshard()
    scales = [None, None]
    dist.all_gather_object(scales, model.layers[0].weight.rowwise_scale.item())
    assert scales[0] == scales[1]


@pytest.mark.ranks(2)
def test_ranks_may_turn_fp8_off_for_different_layers(device):
    class Reader(nn.Sequential):
        def forward(self, x, index):
            with torchfp8.autocast(enabled=False):
                return self[index](x)

    torch.manual_seed(0)
    model = Reader(nn.Linear(32, 32), nn.Linear(32, 64)).to(device)
    x, own = torch.ones(2, 32, device=device), model[dist.get_rank()]
    expected = nn.functional.linear(x, torchfp8.quantize(own.weight).dequantize(), own.bias)
    fully_shard(convert(model), mesh=mesh_of(device))
    with pytest.warns(UserWarning, match="read outside an FP8 GEMM"):
        torch.testing.assert_close(model(x, dist.get_rank()), expected)
