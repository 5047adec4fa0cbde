"""Wrote `files/`, with commit cf2b302 built and on PYTHONPATH. Those files never change.

Each holds what a user might have stored, beside what that release computed from it.
"""

import dataclasses
import inspect
import pickle
import pickletools
import sys
import zipfile
from pathlib import Path

import released_models as models
import torch
from released_models import FILES, WIDTH, batch, mlp, step
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

import torchfp8
import torchfp8.distributed
from torchfp8 import Recipe, Scaling, convert_to_float8
from torchfp8.compat.torchao import Float8LinearConfig
from torchfp8.lightning import FabricFloat8Precision, Float8Precision

DELAYED = Recipe.delayed(amax_history_len=4)
PRESETS = ("tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8")


def trained(model):
    """Gives the histories amaxes that `step` would not measure, the last of them still pending."""
    for magnitude in (1.3, 1.7):
        step(model, magnitude)
    model.zero_grad()
    return model


def write_model(name, plain, recipe="tensorwise", autocast_recipe=None, **options):
    high_precision = plain(batch()).detach()
    model = trained(convert_to_float8(plain, recipe, **options))
    if autocast_recipe is not None:
        with torchfp8.autocast(recipe=autocast_recipe):
            trained(model)
    torch.save(model, FILES / f"model_{name}.pt")
    stored = {"high_precision": high_precision}
    stored["scaling_state"] = torchfp8.scaling_state_dict(model)
    stored["summary"] = [(each.name, each.kind, each.recipe) for each in torchfp8.summary(model)]
    stored["step"] = step(model)
    stored["gradients"] = {name: each.grad.clone() for name, each in model.named_parameters()}
    with torchfp8.autocast(recipe=autocast_recipe):
        stored["autocast_step"] = step(model)
    return {**stored, "autocast_recipe": autocast_recipe}


def write_models():
    norms = (
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.RMSNorm(WIDTH),
        nn.Linear(WIDTH, WIDTH),
    )
    subclasses = (models.CallsSuper, models.CallsFunctional, FalconLinear)
    encoder = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True)
    cases = {
        "plain": (mlp(), {}),
        "blockwise": (mlp(), {"recipe": "blockwise"}),
        "delayed": (
            mlp(),
            {"recipe": DELAYED, "autocast_recipe": Recipe.delayed(amax_history_len=3, margin=1)},
        ),
        "fused_torch_norms": (nn.Sequential(*norms), {"fuse": True}),
        "fused_written_out": (
            nn.Sequential(models.WrittenOutNorm(), models.GatedMlp()),
            {"fuse": True},
        ),
        "siblings": (models.Siblings(), {}),
        "conv1d": (nn.Sequential(Conv1D(24, WIDTH), Conv1D(WIDTH, 24)), {"recipe": "rowwise"}),
        "subclasses": (nn.Sequential(*(cls(WIDTH, WIDTH) for cls in subclasses)), {}),
        "encoder_layer": (encoder, {}),
        "fsdp_all_gather": (mlp(), {"fsdp_all_gather": True}),
    }
    results = {
        name: write_model(name, plain, **options) for name, (plain, options) in cases.items()
    }
    torch.save(results, FILES / "results.pt")


def write_tensors():
    scalings = [
        Scaling(),
        Scaling(torch.float8_e5m2, (1, 0), "pow2"),
        Scaling(tile=(0, 1)),
        Scaling(tile=(1, 32), rounding="e8m0"),
        Scaling(tile=(1, 128)),
        Scaling(tile=(128, 128)),
    ]
    tensors = [torchfp8.quantize(torch.randn(3, 40), each) for each in scalings]
    tensors.append(torchfp8.quantize(torch.randn(2, 3, 5).bfloat16()).requires_grad_())
    stored = [(x, x.scaling.text, x.requires_grad, x.dequantize().detach()) for x in tensors]
    torch.save(stored, FILES / "tensors.pt")
    (FILES / "tensors.pkl").write_bytes(pickle.dumps(stored))


def write_values():
    recipes = [*map(Recipe.preset, PRESETS), Recipe.delayed(margin=2, fp8_format="E4M3")]
    model = convert_to_float8(nn.Sequential(mlp(), nn.Linear(WIDTH, WIDTH)), filter_fn=is_inner)
    with torchfp8.monitor(model) as report:
        step(model)
    summary = torchfp8.summary(model)
    plugins = (Float8Precision, FabricFloat8Precision)
    values = {
        "recipes": [(recipe, recipe.name, recipe.text) for recipe in recipes],
        "summary": (summary, summary.fp8_share, list(map(dataclasses.asdict, summary))),
        "records": (list(report), list(map(dataclasses.asdict, report))),
        "report": (report, report.as_dict()),
        "autocast": torchfp8.autocast(recipe="rowwise"),
        "torchao_config": Float8LinearConfig.from_recipe_name("rowwise"),
    }
    torch.save(values, FILES / "values.pt")
    torch.save([each(weights_dtype=torch.float16) for each in plugins], FILES / "plugins.pt")


def is_inner(module, name):
    return name.startswith("0.")


def write_language_model():
    model = convert_to_float8(models.language_model(), DELAYED)
    for tokens in torch.arange(32).view(2, 1, 16):
        model(tokens, labels=tokens).loss.backward()
    stored = {"weights": model.state_dict(), "scaling_state": torchfp8.scaling_state_dict(model)}
    tokens = torch.tensor([[3, 20, 7]])
    stored |= {"tokens": tokens, "logits": model(tokens).logits.detach()}
    torch.save(stored, FILES / "language_model.pt")


def write_checkpoint():
    def plugin():
        return Float8Precision(weights_dtype=torch.float32, recipe=DELAYED)

    models.fit(plugin(), epochs=1)[0].save_checkpoint(FILES / "lightning.ckpt")
    _, losses = models.fit(plugin(), epochs=2, resume=FILES / "lightning.ckpt")
    torch.save(losses, FILES / "lightning_losses.pt")


def write_programs():
    fused = nn.Sequential(models.WrittenOutNorm(), models.GatedMlp())
    cases = {
        "plain": convert_to_float8(mlp()),
        "fused": convert_to_float8(fused, "rowwise", fuse=True),
        "delayed": trained(convert_to_float8(mlp(), DELAYED)),
    }
    results = {}
    for name, model in cases.items():
        program = torch.export.export(model, (batch(),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FILES / f"program_{name}.pt2")
        results[name] = step(torch.export.load(FILES / f"program_{name}.pt2").module())
    torch.save(results, FILES / "program_results.pt")


def write_globals(files, *more):
    """What the files name, and the public classes and functions, which pickle by name too."""
    names = set(more)
    for path in files.glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            opcodes = pickletools.genops(archive.read(archive.namelist()[0]))
        names |= {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    for module in (torchfp8, torchfp8.distributed, torchfp8.lightning, torchfp8.compat.torchao):
        values = [getattr(module, name) for name in module.__all__]
        names |= {f"{each.__module__} {each.__qualname__}" for each in values if callable(each)}
    ours = sorted(name for name in names if name.startswith("torchfp8"))
    (files / "globals.txt").write_text("".join(f"{name}\n" for name in ours))


def check_for_paths(files):
    folders = (Path(__file__).parent, Path(inspect.getfile(torchfp8)).parent, Path(sys.prefix))
    for path in filter(Path.is_file, files.rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        assert not any(bytes(folder) in each for folder in folders for each in contents), path


if __name__ == "__main__":
    torch.manual_seed(0)
    FILES.mkdir()
    write_models()
    write_tensors()
    write_values()
    write_language_model()
    write_checkpoint()
    write_programs()
    # A layer whose parent FSDP2 has sharded holds this hook.
    write_globals(FILES, "torchfp8.distributed._fsdp _make_entry_plain")
    check_for_paths(FILES)
