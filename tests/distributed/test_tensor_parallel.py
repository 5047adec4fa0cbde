"""Tensor and sequence parallelism, with the stock styles and with FP8 gathers."""

import copy

import pytest
import torch
import torch.distributed as dist
from parallel_support import (
    FP8_STYLES,
    RECIPES,
    STOCK_STYLES,
    GatedMlp,
    batches,
    convert,
    histories,
    loss_of,
    mesh_of,
    notes,
    parallelize_mlp,
    varied,
    whole,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchfp8
from benchmarks.recorder import Recorder
from examples.llama import Block, Config, rotary_table
from examples.sharding import block_plan
from torchfp8.distributed import PrepareFloat8ModuleInput
from torchfp8.testing import assert_data_parallel_parity, assert_tensor_parallel_parity

# Every cast gives the unsharded model's bytes, so only the order of fp32 sums differs.
TOLERANCE = 1e-5
STYLES = {"stock": STOCK_STYLES, "fp8": FP8_STYLES}


def mlp_for(device, recipe, width=64, hidden=None, bias=True):
    torch.manual_seed(0)
    model = varied(GatedMlp(width, hidden or (256 if recipe == "blockwise" else 64), bias))
    return convert(model.to(device), recipe) if recipe else model.to(device)


def tokens(device, shape=(2, 64), width=64):
    """Each token has a magnitude of its own, so that ranks see unlike amaxes."""
    return (torch.randn(*shape, width) * 2 ** (4 * torch.rand(*shape, 1) - 3)).to(device)


def check(model, x, styles, sequence_dim=None, backend=None, **options):
    def parallelize(mlp):
        parallelize_mlp(mlp, mesh, styles, sequence_dim, **options)
        return torch.compile(mlp, backend=backend, fullgraph=True) if backend else None

    mesh = mesh_of(x.device.type)
    assert_tensor_parallel_parity(
        model, parallelize, x, mesh, sequence_dim=sequence_dim, tolerance=TOLERANCE
    )


def recorded_pass(model, x):
    with Recorder() as recorder:
        output = model(x.chunk(2, 1)[dist.get_rank()].clone().requires_grad_())
        output.square().sum().backward()
    return recorder


@pytest.mark.ranks(2)
@pytest.mark.parametrize("styles", STYLES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_gated_mlp_equals_the_unsharded_one(device, recipe, styles):
    model, x = mlp_for(device, recipe), tokens(device)
    for sequence_dim in (None, 1):
        for local in (True, False):
            for prepares in (True, False):
                check(model, x, STYLES[styles], sequence_dim, local=local, prepares=prepares)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank(device, recipe):
    check(mlp_for(device, recipe), tokens(device), FP8_STYLES, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("styles", "sequence_dim", "local"),
    [("stock", None, True), ("stock", 1, False), ("fp8", 1, None)],
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_compiled(device, recipe, styles, sequence_dim, local):
    local = RECIPES.index(recipe) % 2 == 0 if local is None else local
    model = mlp_for(device, recipe, bias=recipe == "tensorwise")
    check(model, tokens(device), STYLES[styles], sequence_dim, "aot_eager", local=local)


@pytest.mark.ranks(2)
def test_a_compiled_layer_shares_its_history(device):
    layer = parallelize_module(mlp_for(device, "delayed").w1, mesh_of(device), ColwiseParallel())
    layer.compile(backend="aot_eager", fullgraph=True)
    layer(tokens(device)).square().sum().backward()
    first, second = histories(layer)
    assert torch.equal(first, second)
    assert first[0, 0].all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("prepares", [True, False])
def test_a_graph_that_begins_after_the_gather(device, prepares):
    def parallelize(mlp):
        parallelize_mlp(mlp, mesh, FP8_STYLES, 1, prepares=prepares)
        (mlp if prepares else mlp.w1).compile(backend="aot_eager", fullgraph=True)

    model, mesh = mlp_for(device, "rowwise", bias=False), mesh_of(device)
    assert_tensor_parallel_parity(
        model, parallelize, tokens(device), mesh, sequence_dim=1, tolerance=TOLERANCE
    )


@pytest.mark.ranks(2)
def test_inductor(device):
    def parallelize(mlp):
        return torch.compile(parallelize_mlp(mlp, mesh, FP8_STYLES, 1), fullgraph=True)

    # Inductor's SiLU differs in the last bit, which can move a value to the next FP8 one.
    model, mesh = mlp_for(device, "tensorwise", bias=False), mesh_of(device)
    assert_tensor_parallel_parity(
        model, parallelize, tokens(device), mesh, sequence_dim=1, tolerance=2e-3
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_and_high_precision_gathers_give_equal_bits(device, recipe):
    x, results = tokens(device).chunk(2, 1)[dist.get_rank()], []
    for styles in STYLES.values():
        model = parallelize_mlp(mlp_for(device, recipe, bias=False), mesh_of(device), styles, 1)
        for scale in (1, 3, 2):  # Delayed scaling's later steps use its history.
            output = model(x * scale)
            output.square().sum().backward()
        results.append([output + 0, *(whole(weight.grad) for weight in model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("ranks", "shape", "sequence_dim", "width", "hidden"),
    [
        (2, (1, 96), 1, 64, 64),
        (2, (3, 10), 1, 40, 96),
        (2, (6, 7), 0, 24, 300),
        (3, (51,), 0, 33, 150),
    ],
)
def test_shards_need_not_be_multiples_of_a_tile(
    pools, device, recipe, ranks, shape, sequence_dim, width, hidden
):
    sizes = {"shape": shape, "sequence_dim": sequence_dim, "width": width, "hidden": hidden}
    pools.run(ranks, check_sizes, device=device, recipe=recipe, **sizes)


def check_sizes(device, recipe, shape, sequence_dim, width, hidden):
    model, x = mlp_for(device, recipe, width, hidden), tokens(device, shape, width)
    for styles in STYLES.values():
        check(model, x, styles, sequence_dim)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("recipe", RECIPES)
def test_uneven_and_empty_shards_as_dtensors(device, recipe):
    class Uneven(nn.Sequential):
        def forward(self, x):
            x = DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)])
            return super().forward(x)

    def parallelize(mlp):
        return Uneven(parallelize_mlp(mlp, mesh, FP8_STYLES, 1, local=False))

    mesh = mesh_of(device)
    for length, hidden in ((35, 70), (2, 2)):
        model, x = mlp_for(device, recipe, hidden=hidden), tokens(device, (2, length))
        assert_tensor_parallel_parity(model, parallelize, x, mesh, tolerance=TOLERANCE)


@pytest.mark.ranks(2)
def test_split_tiles_compile(device):
    model = mlp_for(device, "mxfp8", hidden=96, bias=False)
    check(model, tokens(device, (1, 96)), FP8_STYLES, 1, "aot_eager")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "bytes_each"),
    [("tensorwise", 1), ("delayed", 1), ("rowwise", 2), ("blockwise", 2), ("mxfp8", 2)],
)
def test_one_fp8_gather_serves_all_consumers(device, recipe, bytes_each):
    model = mlp_for(device, recipe, width=128, bias=False)
    x = tokens(device, (1, 256), 128)
    parallelize_mlp(model, mesh_of(device), FP8_STYLES, 1, local=False)
    recorder = recorded_pass(model, x)
    gathers = recorder.of("allgather")
    assert [(each.dtype, each.in_backward) for each in gathers] == [
        (torch.uint8, False),
        (torch.uint8, True),
    ], gathers
    assert all(1 <= each.size / x.numel() / bytes_each <= 1.05 for each in gathers), gathers
    assert len(recorder.of("reducescatter")) == 2


@pytest.mark.ranks(2)
def test_only_the_rows_travel_without_gradients(device):
    model = parallelize_mlp(mlp_for(device, "mxfp8"), mesh_of(device), FP8_STYLES, 1)
    x = tokens(device)
    expected = model(x) + 0
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), Recorder() as recorder:
            assert torch.equal(model(x), expected)
        assert [each.size for each in recorder.of("allgather")] == [2 * x.numel() * 33 // 32]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("state", ["unconverted", "off", "converted back"])
def test_without_fp8_the_styles_act_as_the_stock_ones(device, state):
    x, traffic = tokens(device), []
    for styles in STYLES.values():
        model = mlp_for(device, None if state == "unconverted" else "rowwise")
        parallelize_mlp(model, mesh_of(device), styles, 1)
        if state == "converted back":
            torchfp8.convert_from_float8(model)
        with torchfp8.autocast(enabled=state != "off"):
            collectives = recorded_pass(model, x).collectives
        traffic.append((collectives, [whole(each.grad).tolist() for each in model.parameters()]))
    assert traffic[0] == traffic[1]


@pytest.mark.ranks(2)
def test_converting_after_parallelizing(device):
    def parallelize(mlp):
        parallelize_mlp(torchfp8.convert_from_float8(mlp), mesh_of(device), FP8_STYLES, 1)
        convert(mlp, "rowwise")

    model, x = mlp_for(device, "rowwise"), tokens(device)
    assert_tensor_parallel_parity(
        model, parallelize, x, mesh_of(device), sequence_dim=1, tolerance=TOLERANCE
    )
    parallelize(model)
    assert {each.dtype for each in recorded_pass(model, x).of("allgather")} == {torch.uint8}


@pytest.mark.ranks(2)
def test_the_named_layer_chooses_the_gathers_recipe(device):
    def prepared(**options):
        model = mlp_for(device, "tensorwise")
        convert(model.out_proj, "rowwise")
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        parallelize_mlp(model, mesh, FP8_STYLES, prepares=False)
        return parallelize_module(model, mesh, PrepareFloat8ModuleInput(**layouts, **options))

    mesh, x = mesh_of(device), tokens(device)
    with pytest.raises(ValueError, match=r"different recipes.*Pass fwd_config_submodule_fqn"):
        prepared()
    with pytest.raises(ValueError, match=r"'w9'\. Use one of \['w1', 'w2', 'out_proj'\]"):
        prepared(fwd_config_submodule_fqn="w9")
    for name, orientations in (("w1", 1), ("out_proj", 2)):
        gathers = recorded_pass(prepared(fwd_config_submodule_fqn=name), x).of("allgather")
        assert [each.size // x.numel() for each in gathers] == [orientations], gathers


@pytest.mark.ranks(2)
def test_an_unconverted_reader_keeps_the_gather_in_high_precision(device):
    model = mlp_for(device, "tensorwise")
    torchfp8.convert_from_float8(model.w2)
    with pytest.warns(UserWarning, match=r"\['w2'\] are not converted"):
        check(model, tokens(device), FP8_STYLES, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_bf16_autocast_frozen_weights_and_checkpointing(device, recipe):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False)

    def parallelize(model):
        parallelize_mlp(model[0], mesh, FP8_STYLES, 1)

    model, mesh = Checkpointed(mlp_for(device, recipe)), mesh_of(device)
    model[0].w1.requires_grad_(False)
    # Each rank rounds its part of the output's sum to bf16.
    assert_tensor_parallel_parity(
        model, parallelize, tokens(device), mesh, sequence_dim=1, tolerance=5e-3
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_a_replicated_weight_with_divided_tokens(device, recipe):
    def parallelize(layer):
        dist.tensor.distribute_module(
            layer, mesh, input_fn=lambda _, x, mesh: DTensor.from_local(x[0], mesh, [Shard(1)])
        )

    mesh = mesh_of(device)
    assert_tensor_parallel_parity(
        mlp_for(device, recipe).w1, parallelize, tokens(device), mesh, sequence_dim=1,
        tolerance=TOLERANCE,
    )  # fmt: skip


@pytest.mark.ranks(2)
def test_mixing_plain_tensors_and_dtensors_names_the_fix(device):
    layer, mesh, x = mlp_for(device, "tensorwise").w1, mesh_of(device), tokens(device)
    with pytest.raises(TypeError, match="Give this layer a parallel style"):
        layer(distribute_tensor(x, mesh, [Shard(1)]))
    with pytest.raises(TypeError, match="so that its hooks run"):
        fully_shard(copy.deepcopy(layer), mesh=mesh).forward(x)
    parallelize_module(layer, mesh, ColwiseParallel())
    with pytest.raises(RuntimeError, match="last dimension must be 64"):
        layer(x[..., :60])
    with pytest.raises(RuntimeError, match="Give them the same dtype"):
        layer(x.bfloat16())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed", "mxfp8"])
def test_amaxes_are_reduced_only_among_the_ranks_that_share_a_tile(device, recipe):
    mesh = mesh_of(device, dp=2, tp=2)
    model, x = mlp_for(device, recipe), tokens(device) * 100 ** mesh["dp"].get_local_rank()
    with Recorder() as recorder:
        assert_tensor_parallel_parity(
            model, lambda mlp: parallelize_mlp(mlp, mesh["tp"], FP8_STYLES, 1), x, mesh["tp"],
            sequence_dim=1, tolerance=TOLERANCE,
        )  # fmt: skip
    assert {each.ranks for each in recorder.collectives} == {tuple(mesh["tp"].mesh.tolist())}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("style", "recipe", "in_forward", "in_backward"),
    [
        (ColwiseParallel, "tensorwise", 1, 1),  # The weight; the gradient.
        (RowwiseParallel, "tensorwise", 1, 0),  # The input with the weight.
        (ColwiseParallel, "rowwise", 1, 1),  # The weight's columns; the gradient's rows.
        (RowwiseParallel, "mxfp8", 0, 0),
        (RowwiseParallel, "delayed", 0, 1),
    ],
)
def test_number_of_amax_reductions(device, style, recipe, in_forward, in_backward):
    layer = parallelize_module(mlp_for(device, recipe).w1, mesh_of(device), style())
    x = tokens(device, width=layer.weight.to_local().shape[1]).requires_grad_()
    for _ in range(2):
        with Recorder() as recorder:
            layer(x).sum().backward()
    passes = [each.in_backward for each in recorder.collectives if each.dtype == torch.int32]
    assert passes == [False] * in_forward + [True] * in_backward, passes


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "compiles", "expected"),
    [
        ("tensorwise", False, [9, 7]),
        ("tensorwise", True, [9, 7]),
        ("rowwise", False, [9, 7]),
        ("rowwise_with_gw_hp", False, [7, 5]),
    ],
)
def test_a_block_reduces_once_for_each_layer_and_gathered_input(device, recipe, compiles, expected):
    config = Config(dim=32, hidden_dim=64, n_heads=2)
    block = convert(Block(config).to(device), recipe, fsdp_all_gather=False)
    parallelize_module(block, mesh_of(device), block_plan())
    run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiles else block
    x, rotary = tokens(device, (1, 16), 32).requires_grad_(), rotary_table(config, 32, device)
    run(x, rotary).sum().backward()
    # Under a Recorder, nothing would be compiled.
    with torch.autograd.profiler.profile() as forward:
        loss = run(x, rotary).sum()
    with torch.autograd.profiler.profile() as backward:
        loss.backward()
    names = ([event.name for event in each.function_events] for each in (forward, backward))
    assert [each.count("_c10d_functional::all_reduce") for each in names] == expected


@pytest.mark.ranks(2)
def test_a_weight_that_grows_unseen_after_the_gather_is_not_clipped(device):
    def grow(layer, args):
        layer.weight.data.mul_(64)

    def parallelize(mlp):
        parallelize_mlp(mlp, mesh_of(device), FP8_STYLES, 1)

    model = mlp_for(device, "tensorwise")
    model.w2.register_forward_pre_hook(grow)
    # The ranks then have scales of their own, so they round otherwise than the unsharded layer.
    assert_tensor_parallel_parity(
        model, parallelize, tokens(device), mesh_of(device), sequence_dim=1, tolerance=0.2
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("recipe", "hidden", "compiles"),
    [
        *((recipe, 512 if recipe == "blockwise" else 128, False) for recipe in RECIPES),
        ("rowwise", 70, False),
        ("mxfp8", 96, False),
        ("tensorwise", 128, True),
    ],
)
def test_fsdp_with_tensor_parallelism_keeps_the_fp8_gather(device, recipe, hidden, compiles):
    class Divided(nn.Sequential):
        def forward(self, x):
            x = DTensor.from_local(x, mesh["tp"], [Replicate()]).redistribute(placements=[Shard(1)])
            return super().forward(x).full_tensor()

    def parallelize(mlp):
        parallelize_mlp(mlp, mesh["tp"], FP8_STYLES, 1, local=False)
        if compiles:
            mlp.compile(backend="aot_eager", fullgraph=True)
        copies.append(fully_shard(Divided(mlp), mesh=mesh["dp"], reshard_after_forward=True))
        return copies[0]

    mesh, copies, width = mesh_of(device, dp=2, tp=2), [], 256 if recipe == "blockwise" else 64
    data = batches(device, width, 3, seed=mesh["dp"].get_local_rank(), shape=(1, 16))
    model = mlp_for(device, recipe, width, hidden, bias=False)
    # A sum in another order can move a value of the gradient to the next FP8 one.
    assert_data_parallel_parity(
        model, parallelize, data, loss_of, group=mesh["dp"].get_group(), precompute=True,
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.01), tolerance=2e-3,
    )  # fmt: skip
    if hidden == 96:
        assert all(note.endswith("tensor parallelism splits a tile") for note in notes(copies[0]))
        return
    assert set(notes(copies[0])) == {"gathered as FP8"}
    if not compiles:
        with Recorder() as recorder:
            loss_of(copies[0], data[0]).backward()
        over_dp = [
            x for x in recorder.of("allgather") if x.ranks == tuple(mesh["dp"].mesh.tolist())
        ]
        assert [each.dtype for each in over_dp] == [torch.uint8] * 2
        orientations = 2 if recipe in ("rowwise", "rowwise_with_gw_hp", "mxfp8") else 1
        weights = 3 * width * hidden / 2
        assert all(each.size <= 1.05 * orientations * weights for each in over_dp), over_dp
