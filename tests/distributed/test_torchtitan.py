"""torchtitan's own models, converted through its hook and parallelized by its code."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel_support import whole
from support import assert_identical, relative_error
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import torchfp8

pytest.importorskip("torchtitan", reason="`make test-newest` runs these")

from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import LoRATransform, transform_model_config_
from torchtitan.distributed import activation_remat, parallelism_context
from torchtitan.models import deepseek_v3, llama3
from torchtitan.models.common.attention import VarlenInnerAttention

from torchfp8.torchtitan import Float8Transform

MODELS = {"llama": llama3, "moe": deepseek_v3}
TOKENS = 32


def causal_attention(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    """torchtitan's attention kernels have no backward on a CPU."""
    q, k, v = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(0, 1)


def uneven_all_to_all(outputs, inputs, group):
    """gloo takes uneven parts only in one tensor."""
    sizes = [[len(x) for x in parts] for parts in (outputs, inputs)]
    dist.all_to_all_single(received := torch.cat(outputs), torch.cat(inputs), *sizes, group=group)
    torch._foreach_copy_(outputs, received.split(sizes[0]))


def config_of(family, transforms, parallelism=None):
    config = MODELS[family].build_model_config(
        "debugmodel", parallelism=parallelism or ParallelismConfig(), seq_len=TOKENS
    )
    del config.layers[2:]
    return copy.deepcopy(transform_model_config_(config, transforms))


def train(
    device, family, transforms, remat=activation_remat.DefaultActivationRematConfig, **degrees
):
    """As torchtitan's trainer does. Returns the model, its losses and its first gradients."""
    parallelism = ParallelismConfig(**degrees)
    tp, ep = parallelism.tensor_parallel_degree, parallelism.expert_parallel_degree
    context = parallelism_context.ParallelismContext(1, 2 // tp, 1, tp, 1, ep, 2, True)
    _clear_sharding_prop_cache()  # It would answer with an earlier call's equal mesh.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallelism_context, "device_type", device)
        patch.setattr(VarlenInnerAttention, "forward", causal_attention)
        patch.setattr(dist, "all_to_all", uneven_all_to_all)
        with context.activate_spmd():
            with torch.device("meta"):
                model = config_of(family, transforms, parallelism).build()
            model.parallelize(
                parallelism_context=context,
                training=TrainingConfig(),
                parallelism=parallelism,
                local_compile_regions=[],
                activation_remat=remat and remat(),
                dump_folder="",
            )
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.
            torch.manual_seed(0)
            with torch.no_grad():
                model.to_empty(device=device).init_weights()
            return model, *steps(model, device, dist.get_rank() // tp)


def steps(model, device, seed):
    tokens = torch.randint(2048, (TOKENS + 1,), generator=torch.Generator().manual_seed(seed))
    tokens, counts = tokens.to(device), torch.tensor([2 * TOKENS], device=device)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer, losses, gradients = torch.optim.AdamW(trained, lr=1e-3), [], []
    for _ in range(3):
        logits = model(tokens[:-1], aux_loss_denominators=counts)
        labels = tokens[1:] % logits.shape[-1]  # Tensor parallelism leaves part of the vocabulary.
        losses.append(F.cross_entropy(logits.float(), labels))
        losses[-1].backward()
        gradients = gradients or [whole(x.grad).flatten().clone() for x in trained]
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach(), torch.cat(gradients)


def left_out(model):
    return [record.name for record in torchfp8.summary(model) if not record.ran]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:.*torchfp8")
@pytest.mark.parametrize(
    ("family", "recipe", "degrees"),
    [
        ("llama", "tensorwise", {}),
        ("llama", "delayed", {}),
        ("llama", "rowwise", {"tensor_parallel_degree": 2}),
        ("moe", "rowwise", {}),
        ("moe", "rowwise", {"expert_parallel_degree": 2}),
    ],
)
def test_a_model_converts_whole_and_trains_with_fp8_gather(device, family, recipe, degrees):
    transform = Float8Transform(recipe, fsdp_all_gather=True)
    model, losses, gradients = train(device, family, [transform], **degrees)
    routers = ["layers.1.feed_forward.router.gate"] if family == "moe" else []
    assert left_out(model) == [*routers, "lm_head"]
    assert {x.gather for x in torchfp8.summary(model) if x.ran} == {"gathered as FP8"}
    _, plain_losses, plain_gradients = train(device, family, [], **degrees)
    assert 1e-3 < relative_error(gradients, plain_gradients) < 0.25
    torch.testing.assert_close(losses, plain_losses, rtol=0.05, atol=0)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.ranks(2)
def test_neither_fp8_gather_nor_rematerialization_changes_a_tensorwise_result(device):
    expected = train(device, "llama", [Float8Transform()], remat=None)[1:]
    transform = Float8Transform(fsdp_all_gather=True)
    full = activation_remat.FullActivationRematConfig
    assert_identical(train(device, "llama", [transform], remat=full)[1:], expected)


@pytest.mark.ranks(2)
def test_lora_adapters_stay_in_high_precision(device):
    lora = LoRATransform(rank=16, target_modules=["w13"])
    model, losses, _ = train(device, "moe", [Float8Transform(fsdp_all_gather=True), lora])
    assert all(x.converted == bool(x.ran) for x in torchfp8.summary(model))
    adapters = [x for x in torchfp8.summary(model) if ".lora_" in x.name]
    assert len(adapters) == 6
    assert not any(x.converted for x in adapters)
    assert "adapter" in adapters[0].reason
    assert losses[-1] < losses[0]


def test_the_transform_checks_and_passes_on_its_options():
    with pytest.raises(ValueError, match="rowise"):
        Float8Transform("rowise")
    with torch.device("meta"):
        model = config_of("moe", [Float8Transform(skip="attention", experts=False)]).build()
    converted = [x.name for x in torchfp8.summary(model) if x.converted]
    assert converted == [
        f"layers.{owner}.{name}"
        for owner in ("0.feed_forward", "1.feed_forward.shared_experts")
        for name in ("w13", "w2")
    ]
