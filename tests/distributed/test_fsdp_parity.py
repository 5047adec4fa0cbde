"""FSDP2 with FP8 all-gather trains as the unsharded FP8 model does."""

import functools

import pytest
import torch
from parallel_support import (
    RECIPES,
    assert_same_training,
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
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import torchfp8

# One for each kind of gather: one amax, one for each row, a history, the shard's own scales.
KINDS = ["tensorwise", "rowwise", "delayed", "mxfp8"]
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def model_for(device, recipe):
    return convert(stack(device, widths_for(recipe)), recipe)


def shard_as_fp8(model, device, **options):
    shard(model, device, **options)
    assert set(notes(model)) == {"gathered as FP8"}, notes(model)


def sharder(device, **options):
    return functools.partial(shard_as_fp8, device=device, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_ten_steps(device, recipe, precompute):
    check_training(model_for(device, recipe), sharder(device), device, 10, precompute=precompute)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_weights_that_came_from_fp8_draw_the_unsharded_codes(device, recipe):
    model = stack(device, widths_for("blockwise")).requires_grad_(False)
    torchfp8.convert_from_float8(torchfp8.convert_to_float8(model, recipe, store_frozen=True))
    convert(model.requires_grad_(), recipe)
    assert "stochastically" in str(torchfp8.summary(model))
    check_training(model, functools.partial(shard, device=device), device, 4)


@pytest.mark.ranks(2)
def test_every_rank_notices_weights_from_fp8_that_one_rank_loads(device):
    source = stack(device, widths_for("blockwise")).requires_grad_(False)
    entries = torchfp8.convert_to_float8(source, store_frozen=True).state_dict()
    model = convert(stack(device, widths_for("blockwise")), "rowwise")
    shard_as_fp8(model, device)
    own = {key: x.clone() for key, x in entries.items() if torch.distributed.get_rank() == 0}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, own, options=options)
    assert all("stochastically" in str(row.notes) for row in torchfp8.summary(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_ten_steps_with_fp32_masters_under_a_bf16_policy(device, recipe, precompute):
    model, parallelize = model_for(device, recipe), sharder(device, mp_policy=BF16)
    check_training(model, parallelize, device, 10, precompute=precompute, mp_policy=BF16)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank(device, recipe):
    model, parallelize = model_for(device, recipe), sharder(device, mp_policy=BF16)
    check_training(model, parallelize, device, precompute=True, mp_policy=BF16)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "precompute", "policy"),
    [
        ("tensorwise", False, None),
        ("tensorwise", True, BF16),
        ("rowwise", True, None),
        ("delayed", False, BF16),
        ("blockwise", False, None),
        ("mxfp8", True, BF16),
    ],
)
def test_ten_steps_of_compiled_blocks_that_share_a_graph(device, recipe, precompute, policy):
    def parallelize(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)
        shard_as_fp8(model, device, mp_policy=policy or MixedPrecisionPolicy())

    model = convert(stack(device, [widths_for(recipe)[1]] * 4), recipe)
    with torch._dynamo.config.patch(recompile_limit=1):
        check_training(model, parallelize, device, 10, precompute=precompute, mp_policy=policy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_inductor(device, recipe):
    def parallelize(model):
        for block in model:
            block[0].compile(fullgraph=True)
        shard_as_fp8(model, device)

    model = convert(stack(device, [32, 32, 32]), recipe)
    check_training(model, parallelize, device, precompute=True, tolerance=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_without_resharding_after_forward(device, recipe):
    parallelize = sharder(device, reshard_after_forward=False)
    check_training(model_for(device, recipe), parallelize, device)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed"])
@pytest.mark.parametrize(("rows", "ranks"), [(65, 2), (16, 3), (2, 3)])
def test_uneven_and_empty_shards(pools, device, recipe, rows, ranks):
    pools.run(ranks, train_uneven, device=device, recipe=recipe, rows=rows)


def train_uneven(device, recipe, rows):
    for precompute in (False, True):
        model = convert(stack(device, (24, rows, rows)), recipe)
        check_training(model, sharder(device), device, precompute=precompute)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_shards_of_no_one_and_two_rows(device, recipe):
    """The shards have 1 and 0 rows, 1 and 1, 2 and 1, 2 and 2. The inputs have as few columns."""
    model = convert(stack(device, (32, 1, 32, 2, 3, 4, 1)), recipe)
    splits_tiles = recipe in ("blockwise", "mxfp8")
    parallelize = functools.partial(shard if splits_tiles else shard_as_fp8, device=device)
    check_training(model, parallelize, device, 2, precompute=True)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("recipe", KINDS)
def test_hsdp(device, recipe):
    parallelize = sharder(device, mesh=mesh_of(device, replicate=2, shard=2))
    check_training(model_for(device, recipe), parallelize, device, precompute=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", KINDS)
def test_cpu_offload(device, recipe):
    parallelize = sharder(device, offload_policy=CPUOffloadPolicy(pin_memory=device == "cuda"))
    tolerance = 0 if device == "cpu" else 1e-5  # The optimizers run on different devices.
    model = model_for(device, recipe)
    check_training(model, parallelize, device, precompute=True, tolerance=tolerance)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", KINDS)
def test_frozen_weights(device, recipe):
    model = model_for(device, recipe)
    model[0][0].weight.requires_grad_(False)
    model[1].requires_grad_(False)
    check_training(model, sharder(device), device, precompute=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("recipe", "rows"), [("tensorwise", 65), ("rowwise", 65), ("delayed", 64)])
def test_meta_device_initialisation(device, recipe, rows):
    def build_on_meta(initial):
        with torch.device("meta"):
            model = convert(stack("meta", (32, rows, 32)), recipe)
        shard_as_fp8(model, device)
        torchfp8.precompute_scales(model)
        model.to_empty(device=device)
        for target, source in zip(model.parameters(), initial.parameters(), strict=True):
            values = torch.distributed.tensor.distribute_tensor(
                source.detach(), target.device_mesh, target.placements
            )
            target.detach().copy_(values)
        return model

    check_training(convert(stack(device, (32, rows, 32)), recipe), build_on_meta, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["non-reentrant", "reentrant", "compiled"])
@pytest.mark.parametrize("recipe", KINDS)
def test_activation_checkpointing(device, recipe, kind):
    def parallelize(model):
        reruns = CheckpointImpl.REENTRANT if kind == "reentrant" else CheckpointImpl.NO_REENTRANT
        for index, block in enumerate(model):
            model[index] = checkpoint_wrapper(block, reruns, preserve_rng_state=False)
            if kind == "compiled":
                model[index].compile(backend="aot_eager", fullgraph=True)
        shard_as_fp8(model, device)

    check_training(convert(stack(device, [64] * 3), recipe), parallelize, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", KINDS)
def test_a_block_that_runs_twice(device, recipe):
    def parallelize(model):
        fully_shard(model[0], mesh=mesh_of(device))
        fully_shard(model, mesh=mesh_of(device))

    block = stack(device, [64, 64])[0]
    model = convert(torch.nn.Sequential(block, block), recipe)
    check_training(model, parallelize, device, tolerance=1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_accumulation_and_evaluation_equal_a_high_precision_gather(device, recipe):
    results, gradients = [], []
    for fp8 in (False, True):
        widths = widths_for(recipe)
        model = shard(convert(stack(device, widths), recipe, fsdp_all_gather=fp8), device)
        data, outputs = batches(device, widths[0], 3), []
        for batch in data:
            model.set_requires_gradient_sync(batch is data[-1])
            loss_of(model, batch).backward()
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    outputs.append(model(batch))
        results.append(outputs)
        gradients.append([whole(x.grad) for x in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_same_training(*gradients, recipe)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8", "delayed", None])
def test_another_recipe_or_none_under_autocast(device, recipe):
    def loss_in_region(model, batch):
        with torchfp8.autocast(recipe is not None, recipe):
            return loss_of(model, batch)

    def on_grid(model):
        for layer in (block[0] for block in model):
            layer.weight.data = torchfp8.quantize(layer.weight.data, by_row).dequantize()
        return model

    by_row, batch = torchfp8.Scaling(tile=(1, 0), rounding="pow2"), batches(device, 32, 1)[0]
    plain = on_grid(model_for(device, "rowwise"))
    gathered = shard(on_grid(model_for(device, "rowwise")), device)
    actual, expected = (loss_in_region(model, batch) for model in (gathered, plain))
    # The weight keeps the scaling that it was gathered in, where the plain one is cast again.
    torch.testing.assert_close(actual, expected, rtol=0.05 if recipe else 1e-6, atol=0)
    grads = [torch.autograd.grad(loss, batch)[0] for loss in (actual, expected)]
    assert (grads[0] - grads[1]).norm() <= (0.2 if recipe else 1e-5) * grads[1].norm()
