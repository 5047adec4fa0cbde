"""Experts under FSDP2 and expert parallelism, on ranks that route differently."""

import copy

import pytest
import torch
import torch.distributed as dist
from parallel_support import mesh_of, whole
from support import assert_identical, relative_error
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import torchfp8
from benchmarks.recorder import Recorder

pytestmark = pytest.mark.ranks(2)
transformers = pytest.importorskip("transformers")

WIDTH, EXPERTS = 32, 4


def mixtral_experts(device):
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_local_experts": EXPERTS}
    experts = MixtralExperts(transformers.MixtralConfig(**sizes))
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    return experts.to(device)


def routed(device, tokens, among):
    torch.manual_seed(tokens)
    scores, index = torch.rand(tokens, among, device=device).topk(2)
    return torch.randn(tokens, WIDTH, device=device), index, scores


@pytest.mark.parametrize("converts_first", [True, False])
def test_fsdp_averages_the_gradients_of_different_routings(device, converts_first):
    experts, rank = mixtral_experts(device), dist.get_rank()
    reference = torchfp8.convert_to_float8(copy.deepcopy(experts))
    for converts in (converts_first, not converts_first):
        if converts:
            torchfp8.convert_to_float8(experts, fsdp_all_gather=True)
        else:
            fully_shard(experts, mesh=mesh_of(device, dp=2), reshard_after_forward=True)
    # The second rank leaves two experts idle, and then has no token at all.
    for tokens in (40 - 25 * rank, 9 - 9 * rank):
        inputs = routed(device, tokens, among=EXPERTS - 2 * rank)
        outputs = [each(*inputs) for each in (experts, reference)]
        assert_identical(*outputs)
        for output in outputs:
            output.square().sum().backward()
    for sharded, plain in zip(experts.parameters(), reference.parameters(), strict=True):
        dist.all_reduce(plain.grad)
        assert relative_error(whole(sharded.grad), plain.grad / 2) < 0.01


@pytest.mark.filterwarnings("error:torchfp8. (a weight|fsdp_all_gather)")
@pytest.mark.parametrize(
    ("family", "recipe", "count", "stored", "compiles"),
    [
        ("mixtral", "rowwise", 3, False, False),
        ("mixtral", "rowwise", 3, True, False),
        ("mixtral", "blockwise", 2, False, False),
        ("mixtral", "mxfp8", 2, False, True),
        ("gpt_oss", "rowwise", 3, False, True),
        ("gpt_oss", "mxfp8", 2, False, False),
        ("gpt_oss", "blockwise", 2, True, False),
    ],
)
def test_fsdp_gathers_one_byte_a_weight(device, family, recipe, count, stored, compiles):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(family, **sizes, num_local_experts=count)
    experts = transformers.AutoModel.from_config(config).layers[0].mlp.experts.to(device)
    experts.requires_grad_(not stored)
    reference = torchfp8.convert_to_float8(copy.deepcopy(experts), recipe, store_frozen=stored)
    torchfp8.convert_to_float8(experts, recipe, fsdp_all_gather=True, store_frozen=stored)
    biases = {x for x in experts.parameters() if x.dim() == 2}
    mesh = mesh_of(device, dp=2)
    fully_shard(experts, mesh=mesh, reshard_after_forward=True, ignored_params=biases)
    if compiles:
        experts.forward = torch.compile(experts.forward, backend="aot_eager", fullgraph=True)
    _, index, scores = routed(device, 40, among=count)
    x = torch.randn(40, 128, device=device, requires_grad=True)

    def step(module):
        x.grad = None
        output = module(x, index, scores)
        output.square().sum().backward()
        return output, x.grad

    for _ in range(2):
        actual, expected = step(experts), step(reference)
        torch.testing.assert_close(actual[0], expected[0])
        assert relative_error(actual[1], expected[1]) < 0.06
        for each in () if stored else (experts, reference):
            each.down_proj.detach().mul_(1.5)
    if not compiles:
        with Recorder() as recorder:
            step(experts)
        # Each of two gathers has room for an even number of experts.
        weights = 2 * (count + count % 2) * 3 * 128 * 128
        assert 1 <= sum(each.size for each in recorder.of("allgather")) / weights < 1.04


class ShardedExperts(nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = (
            nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH, device=device).bfloat16() / 8)
            for _ in range(2)
        )

    def forward(self, x, offsets):
        for weight in (self.up, self.down):
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            x = torch._grouped_mm(x, local.transpose(-2, -1), offs=offsets)
        return x


@pytest.mark.parametrize("compiles", [False, True])
def test_each_rank_runs_its_own_experts_of_a_dtensor(device, compiles):
    mesh, rank = mesh_of(device, ep=2), dist.get_rank()
    experts, reference = ShardedExperts(device), ShardedExperts(device)
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    for each in (experts, reference):
        torchfp8.convert_to_float8(each)
    x = torch.randn(50, WIDTH, device=device).bfloat16()
    ends = torch.tensor([0, 37, 38, 50], dtype=torch.int32, device=device)
    expected = reference(x, ends)
    expected.square().sum().backward()

    begin, end = (0, 37) if rank == 0 else (37, 50)
    forward = torch.compile(experts, backend="aot_eager", fullgraph=True) if compiles else experts
    output = forward(x[begin:end], ends.chunk(2)[rank] - begin)
    output.square().sum().backward()
    torch.testing.assert_close(output, expected[begin:end], rtol=0, atol=0)
    for sharded, plain in zip(experts.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(sharded.grad), plain.grad)
    with pytest.raises(TypeError, match="to_local"):
        torchfp8.grouped_linear(x, experts.up, ends)


@pytest.mark.parametrize("converts_first", [True, False])
def test_transformers_expert_parallelism(device, converts_first):
    from transformers.distributed.tensor_parallel import MoeExpertsParallel

    mesh, rank, own = mesh_of(device, tp=2), dist.get_rank(), EXPERTS // 2
    experts = mixtral_experts(device)
    reference = torchfp8.convert_to_float8(copy.deepcopy(experts))
    if converts_first:
        torchfp8.convert_to_float8(experts)
    for name, weight in list(experts.named_parameters()):
        experts._parameters[name] = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))
    experts.num_experts = own
    MoeExpertsParallel().install_forward(experts, mesh)
    torchfp8.convert_to_float8(experts)
    assert torchfp8.summary(experts).fp8_share == 1

    x, index, scores = routed(device, 30, among=EXPERTS - 1)
    is_own = index // own == rank
    output = experts(x, torch.where(is_own, index % own, own), scores * is_own)
    expected = reference(x, index, scores)
    torch.testing.assert_close(output, expected)
    for each in (output, expected):
        each.sum().backward()
    for sharded, plain in zip(experts.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(sharded.grad), plain.grad)
