"""The fused loss under FSDP2 and beside tensor parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
from parallel_support import convert, mesh_of, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import torchfp8

pytestmark = pytest.mark.ranks(2)
transformers = pytest.importorskip("transformers")

CLASSES = 96


def llama(device, tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=CLASSES, num_hidden_layers=1, tie_word_embeddings=tied, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(device)


def tokens_of(device, seed):
    return torch.randint(CLASSES, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


def convert_head(model, recipe, **options):
    return torchfp8.convert_to_float8(
        model, recipe, filter_fn=lambda _, name: name == "lm_head", fuse_loss=True, **options
    )


def assert_gradients_are_averaged(model, reference, device, seed):
    tokens = tokens_of(device, seed + dist.get_rank())
    outputs = [each(tokens, labels=tokens) for each in (model, reference)]
    assert "logits" not in outputs[0]
    torch.testing.assert_close(outputs[0]["loss"], outputs[1]["loss"])
    for output in outputs:
        output["loss"].backward()
    for sharded, plain in zip(model.parameters(), reference.parameters(), strict=True):
        dist.all_reduce(plain.grad)
        torch.testing.assert_close(whole(sharded.grad), plain.grad / dist.get_world_size())
        sharded.grad = plain.grad = None


UNITS = {
    "root": lambda model: [],
    "own": lambda model: [model.lm_head],
    "with_norm": lambda model: [[model.model.norm, model.lm_head]],
    "tied": lambda model: [[model.model.embed_tokens, model.lm_head]],
}


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("convert_first", [False, True])
def test_the_head_may_be_in_any_fsdp_unit(device, unit, convert_first):
    model, reference = (llama(device, tied=unit == "tied") for _ in range(2))
    convert_head(reference, "rowwise")
    if convert_first:
        convert_head(model, "rowwise")
    for modules in (*UNITS[unit](model), model):
        fully_shard(modules, mesh=mesh_of(device))
    if not convert_first:
        convert_head(model, "rowwise")
    for seed in (0, 10):
        assert_gradients_are_averaged(model, reference, device, seed)
    tokens = tokens_of(device, 0)
    assert torchfp8.convert_from_float8(model)(tokens, labels=tokens).logits is not None


def test_a_fused_head_is_left_out_of_the_fp8_gather(device):
    options = {"recipe": "delayed", "fuse_loss": True, "filter_fn": lambda *_: True}
    model = torchfp8.convert_to_float8(llama(device), fsdp_all_gather=True, **options)
    fully_shard(model, mesh=mesh_of(device))
    assert model.model.layers[0].mlp.up_proj._float8.parallel.gathers_fp8()
    assert not model.lm_head._float8.parallel.gathers_fp8()
    reference = torchfp8.convert_to_float8(llama(device), **options)
    assert_gradients_are_averaged(model, reference, device, seed=0)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 32), nn.Linear(32, CLASSES)

    def forward(self, tokens, labels=None):
        if labels is None:
            return self.head(self.embedding(tokens))
        hidden, weight, bias = self.embedding(tokens), self.head.weight, self.head.bias
        loss = torchfp8.linear_cross_entropy(hidden, weight, labels, bias=bias, recipe="tensorwise")
        return {"loss": loss}


def test_a_weight_gathered_as_fp8_gives_the_result_of_its_rounded_values(device):
    torch.manual_seed(0)
    reference = OwnLoss().to(device)
    model = convert(copy.deepcopy(reference))
    fully_shard(model, mesh=mesh_of(device))
    reference.head.weight.data = torchfp8.quantize(reference.head.weight.data).dequantize()
    for seed in (0, 10):
        with pytest.warns(UserWarning, match="gets its rounded values"):
            assert_gradients_are_averaged(model, reference, device, seed)


@pytest.mark.parametrize("unit", ["root", "own"])
def test_a_sharded_model_compiles(device, unit):
    model, reference = (convert_head(llama(device), "rowwise") for _ in range(2))
    for modules in (*UNITS[unit](model), model):
        fully_shard(modules, mesh=mesh_of(device))
    torch.compiler.reset()
    assert_gradients_are_averaged(torch.compile(model, backend="eager"), reference, device, seed=0)
    assert "forward" not in vars(model.lm_head)


def test_a_tensor_parallel_head_computes_its_logits_with_a_warning(device):
    model, tokens = llama(device), tokens_of(device, 0)
    expected = convert_head(copy.deepcopy(model), "rowwise")(tokens).logits
    convert_head(model, "rowwise")
    parallelize_module(model.lm_head, mesh_of(device), ColwiseParallel(output_layouts=Replicate()))
    with pytest.warns(UserWarning, match="fuse_loss leaves.*tensor-parallel"):
        torch.testing.assert_close(model(tokens, labels=tokens).logits, expected)


def test_a_dtensor_is_refused_and_its_full_tensor_works(device):
    torch.manual_seed(0)
    hidden, labels = torch.randn(2, 9, 16, device=device), tokens_of(device, 0)
    plain = nn.Parameter(torch.randn(CLASSES, 16, device=device))
    weight = nn.Parameter(distribute_tensor(plain.detach(), mesh_of(device), [Shard(0)]))
    with pytest.raises(TypeError, match=r"weight is a DTensor.*full_tensor"):
        torchfp8.linear_cross_entropy(hidden, weight, labels)
    for each in (weight.full_tensor(), plain):
        torchfp8.linear_cross_entropy(hidden, each, labels).backward()
    torch.testing.assert_close(weight.grad.full_tensor(), plain.grad)
