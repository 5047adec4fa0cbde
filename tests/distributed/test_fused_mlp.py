"""A fused MLP under FSDP2's FP8 gather, and under tensor parallelism."""

import copy

import pytest
import torch
from parallel_support import (
    FP8_STYLES,
    GatedMlp,
    check_training,
    convert,
    mesh_of,
    notes,
    parallelize_mlp,
    varied,
)
from torch.distributed.fsdp import fully_shard

from torchfp8.testing import assert_tensor_parallel_parity


def mlp_for(device, recipe, gathers=True):
    torch.manual_seed(0)
    return convert(
        varied(GatedMlp(64, 256, bias=True)).to(device), recipe, fuse=True, fsdp_all_gather=gathers
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "compiles"), [("tensorwise", True), ("rowwise", False), ("delayed", False)]
)
def test_it_takes_gathered_weights_as_one_function(device, recipe, compiles):
    def parallelize(model):
        if compiles:
            model[0].compile(backend="aot_eager", fullgraph=True)
        else:
            model[0].register_forward_hook(lambda _, __, y: names.add(y.grad_fn.name()))
        fully_shard(model, mesh=mesh_of(device))
        assert set(notes(model)) == {"gathered as FP8"}

    names = set()
    check_training(torch.nn.Sequential(mlp_for(device, recipe)), parallelize, device)
    assert ["Float8Block" in name for name in names] == ([] if compiles else [True])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("local", [True, False])
def test_under_tensor_parallelism_it_is_right_and_saves_fp8(device, local):
    def parallelize(mlp):
        return parallelize_mlp(mlp, mesh, FP8_STYLES, 1, local=local)

    model, mesh = mlp_for(device, "rowwise", gathers=False), mesh_of(device)
    x = torch.randn(2, 40, 64).to(device)
    model.w1.register_forward_pre_hook(lambda *_: None)  # Unsharded, it too runs layer by layer.
    sharded = parallelize(copy.deepcopy(model))
    assert_tensor_parallel_parity(model, parallelize, x, mesh, sequence_dim=1, tolerance=1e-5)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        sharded(x[:, :20])
    # Of a rank's 80 tokens by 128 hidden features: gate, up and the down projection's input.
    assert [each.dtype for each in saved if each.numel() == 80 * 128] == [torch.float8_e4m3fn] * 3
