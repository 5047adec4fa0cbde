"""Wrote `files_2/`, with commit d05f92a built and on PYTHONPATH. Those files never change."""

import shutil
import tempfile

import peft
import released_models as models
import torch
import transformers
from released_models import FILES_2, WIDTH, batch, mlp, step
from torch import nn
from write_files import DELAYED, check_for_paths, trained, write_globals

import torchfp8
from torchfp8 import convert_to_float8
from torchfp8.lightning import Float8Precision


def frozen(model):
    return model.requires_grad_(False)


def with_lora(model):
    return peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False), model
    )


def write_models():
    def language_model(make=models.language_model):
        return models.OnEmbeddings(make())

    stored = {"store_frozen": True}
    cases = {
        **{
            f"stored_{recipe}": (frozen(mlp()), {"recipe": recipe, **stored})
            for recipe in ("tensorwise", "rowwise", "blockwise", "mxfp8")
        },
        "stored_lora": (with_lora(mlp()), {"recipe": "rowwise", **stored}),
        "stored_experts": (frozen(language_model(models.mixture)), {"experts": True, **stored}),
        "experts": (language_model(models.mixture), {"experts": True, "fuse": True}),
        "own_experts": (models.OwnExperts(), {"recipe": "mxfp8", "experts": True}),
        "fused": (nn.Sequential(models.WrittenOutNorm(), models.GatedMlp()), {"fuse": True}),
        "fused_llama": (language_model(), {"recipe": DELAYED, "fuse": True, "fuse_loss": True}),
        "attention": (models.Attends(), {"recipe": DELAYED}),
        "separate_attention": (models.Attends(kdim=2 * WIDTH, vdim=2 * WIDTH), {}),
    }
    results = {}
    for name, (plain, options) in cases.items():
        model = trained(convert_to_float8(plain, **options))
        torch.save(model, FILES_2 / f"model_{name}.pt")
        summary = torchfp8.summary(model)
        results[name] = {
            "summary": [(each.name, each.kind, each.recipe) for each in summary],
            "notes": [each.notes for each in summary],
            "scaling_state": torchfp8.scaling_state_dict(model),
            "step": step(model),
            "gradients": {key: x.grad for key, x in model.named_parameters()},
            "high_precision": torchfp8.convert_from_float8(model)(batch()).detach(),
        }
    torch.save(results, FILES_2 / "results.pt")


def write_trainer_checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        losses = models.train(torchfp8.hf.Float8Callback(DELAYED, log_summary=False), folder)
        # The arguments name the folder, and the random generators' state is not ours.
        left_out = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
        shutil.copytree(f"{folder}/checkpoint-2", FILES_2 / "trainer", ignore=left_out)
    torch.save(losses, FILES_2 / "trainer_losses.pt")


def write_lightning_state():
    """The plugin converted every linear layer, so each has a history."""
    plugin = Float8Precision(weights_dtype=torch.float32, recipe=DELAYED)
    model = trained(plugin.convert_module(models.with_every_role()))
    torch.save(
        {"weights": model.state_dict(), "plugin": plugin.state_dict()}, FILES_2 / "plugin.pt"
    )


def write_exports():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    model, tokens = transformers.LlamaForCausalLM(config), torch.tensor([[3, 12, 7]])
    results = {"tokens": tokens}
    for scheme in ("block", "row", "mx"):
        folder = FILES_2 / f"export_{scheme}"
        torchfp8.hf.export(model, folder, scheme=scheme)
        results[scheme] = torchfp8.hf.load(folder)(tokens).logits
        results[f"{scheme}, dequantized"] = torchfp8.hf.load(folder, frozen=False)(tokens).logits
    torch.save({key: x.detach() for key, x in results.items()}, FILES_2 / "export_results.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    FILES_2.mkdir()
    write_models()
    write_trainer_checkpoint()
    write_lightning_state()
    write_exports()
    write_globals(FILES_2, "torchfp8.distributed._fsdp.adoption _make_entry_plain")
    check_for_paths(FILES_2)
