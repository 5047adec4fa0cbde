"""transformers' fused blocks under FSDP2 and tensor parallelism."""

import pytest
import torch
from parallel_support import mesh_of, notes
from support import relative_error
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchfp8
from benchmarks.recorder import Recorder

pytest.importorskip("transformers")

from family_models import ONE_OF_EACH_ROW, hidden_states, step, tiny_model


def sharded(model, device):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh_of(device))
    return model


@pytest.mark.ranks(2)
def test_every_row_under_tensorwise_gather_has_the_unsharded_bits(device):
    for family in ONE_OF_EACH_ROW:
        whole, parts = (
            torchfp8.convert_to_float8(
                tiny_model(family, device), fsdp_all_gather=True, experts=False
            )
            for _ in range(2)
        )
        torch.testing.assert_close(
            step(sharded(parts, device)), step(whole), rtol=0, atol=0, msg=family
        )
        assert "gathered as FP8" in notes(parts)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_gathered_experts_differ_only_by_backwards_rounding(device, family):
    whole, parts = (
        torchfp8.convert_to_float8(tiny_model(family, device), fsdp_all_gather=True)
        for _ in range(2)
    )
    (output, gradients), expected = step(sharded(parts, device)), step(whole)
    assert torch.equal(output, expected[0])
    assert relative_error(gradients, expected[1]) < 0.01


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_gathered_qkv_stay_one_gemm_through_training(device, recipe):
    def loss_of(model, _):
        with Recorder() as recorder:
            loss = hidden_states(model).square().mean()
        assert recorder.operators.count("torchfp8::scaled_mm") == 3
        return loss

    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    model = torchfp8.convert_to_float8(
        tiny_model("qwen2", device, **sizes), recipe, fsdp_all_gather=True
    )
    torchfp8.testing.assert_data_parallel_parity(
        model, lambda x: sharded(x, device), range(3), loss_of, tolerance=0, precompute=True
    )


@pytest.mark.ranks(2)
def test_a_write_to_one_weight_renews_the_scale_of_its_stack(device):
    whole, parts = (
        torchfp8.convert_to_float8(tiny_model(device=device), fsdp_all_gather=True)
        for _ in range(2)
    )
    torchfp8.precompute_scales(sharded(parts, device))
    for model in (whole, parts):
        model.layers[0].self_attn.v_proj.weight.data.mul_(5)
    torch.testing.assert_close(step(parts), step(whole), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_under_tensor_parallelism_the_layers_run_one_by_one(device, family):
    exact = torchfp8.Recipe(None, None, None)
    model = torchfp8.convert_to_float8(tiny_model(family, device), exact)
    plan = {
        "layers.*.*.[qkvgu]*_proj": ColwiseParallel(),
        "layers.*.*.[od]*_proj": RowwiseParallel(),
    }
    parallelize_module(model, mesh_of(device), plan)
    outcomes = []
    for each in (model, tiny_model(family, device)):
        outcomes.append([step(each)[0], each.embed_tokens.weight.grad])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
