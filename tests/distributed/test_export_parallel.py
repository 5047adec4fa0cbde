"""`hf.export` from every rank, of whole models and of sharded ones."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_support import mesh_of
from torch.distributed.fsdp import fully_shard

import torchfp8

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))


def adapted(device, seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 65, "hidden_size": 32, "intermediate_size": 51, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    lora = peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).to(device)


def weights_in(directory):
    return [path.read_bytes() for path in sorted(directory.glob("*.safetensors"))]


@pytest.mark.ranks(2)
def test_ranks_with_one_model_write_it_once(device, tmp_path):
    model, files = adapted(device), []
    for overwrite in (False, True):
        torchfp8.hf.export(model, tmp_path / "all", scheme="row", overwrite=overwrite)
        files.append((tmp_path / "all" / "config.json").stat().st_ino)
        assert torchfp8.hf.load(tmp_path / "all").config.tie_word_embeddings
    dist.barrier()
    assert files == [(tmp_path / "all" / "config.json").stat().st_ino] * 2
    with pytest.raises(FileExistsError, match="overwrite=True"):
        torchfp8.hf.export(adapted(device, seed=1), tmp_path / "all", scheme="row")
    before = weights_in(tmp_path / "all")
    dist.barrier()
    if dist.get_rank() == 1:  # One rank alone waits for no other.
        torchfp8.hf.export(adapted(device, seed=1), tmp_path / "all", scheme="row", overwrite=True)
    dist.barrier()
    assert weights_in(tmp_path / "all") != before


@pytest.mark.ranks(2)
def test_an_export_that_is_outdated_or_damaged_is_written_again(device, tmp_path):
    model, directory = adapted(device), tmp_path / str(dist.get_rank())
    torchfp8.hf.export(model, directory, scheme="row")
    model.generation_config.eos_token_id = 7
    torchfp8.hf.export(model, directory, scheme="row", overwrite=True)
    next(directory.glob("*.safetensors")).unlink()
    assert transformers.GenerationConfig.from_pretrained(directory).eos_token_id == 7
    torchfp8.hf.export(model, directory, scheme="row", overwrite=True)
    assert weights_in(directory)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["store_frozen", "fsdp_all_gather", "fuse"])
def test_a_sharded_model_exports_what_the_whole_one_does(device, tmp_path, option):
    whole = torchfp8.convert_to_float8(adapted(device), "rowwise", **{option: True})
    model, mesh = copy.deepcopy(whole), mesh_of(device)
    layers = model.base_model.model.model.layers
    for unit in (layers[0].mlp.up_proj, *layers, model):
        fully_shard(unit, mesh=mesh)
    tokens = torch.arange(16, device=device).view(2, 8)
    with torch.no_grad():
        before = model(tokens).logits
    torchfp8.hf.export(model, tmp_path / "sharded", scheme="row")
    written = weights_in(tmp_path / "sharded")
    torchfp8.hf.export(whole, tmp_path / "whole", scheme="row")
    assert written == weights_in(tmp_path / "whole") != []

    with pytest.raises((FileExistsError, RuntimeError), match="is not empty"):
        torchfp8.hf.export(model, tmp_path / "sharded", scheme="row")
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, before)


@pytest.mark.ranks(2)
def test_an_adapter_that_cannot_be_merged_stops_every_rank(device, tmp_path):
    base = adapted(device).unload()
    lora = peft.LoraConfig(
        target_modules=["v_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM"
    )
    model = fully_shard(peft.get_peft_model(base, lora), mesh=mesh_of(device))
    with pytest.raises(NotImplementedError, match="merg"):
        torchfp8.hf.export(model, tmp_path / "out", scheme="row")
    dist.barrier()
    assert not weights_in(tmp_path / "out")


@pytest.mark.ranks(2)
def test_a_load_in_place_is_exported_though_a_rank_has_no_rows(device, tmp_path):
    def stored(seed):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 1}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(config).requires_grad_(False).to(device)
        options = {"filter_fn": lambda _, name: "mlp" in name, "store_frozen": True}
        return torchfp8.convert_to_float8(model, "rowwise", **options)

    whole, model = stored(0), fully_shard(stored(1), mesh=mesh_of(device))
    dcp.save(whole.state_dict(), checkpoint_id=tmp_path / "saved")
    dcp.load(model.state_dict(), checkpoint_id=tmp_path / "saved")
    for name, each in (("sharded", model), ("whole", whole)):
        torchfp8.hf.export(each, tmp_path / name, scheme="row")
    assert weights_in(tmp_path / "sharded") == weights_in(tmp_path / "whole") != []
