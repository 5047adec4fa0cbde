"""Trains LoRA on weights stored in FP8 beside bf16 LoRA, then merges, exports and reloads it."""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path

import peft
import torch
from corpus import CorpusError, read_text
from finetune import MODEL, RELOAD, held_out_loss, split_sequences, train
from options import TEXT_HELP, positive
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchfp8

RECIPES = {"row": "rowwise", "mx": "mxfp8", "block": "blockwise"}


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help="a Hub name, or a folder")
    add("--scheme", choices=list(RECIPES), default="row", help="default: %(default)s")
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--output", type=Path, default=Path("out/lora-fp8"), help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace the model in --output")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=positive, default=20)
    add("--batch", type=positive, default=2, help="sequences in a step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--eval-sequences", type=positive, default=16)
    add("--learning-rate", type=float, default=1e-3)
    add("--prompt", default="A class definition", help="what the reloaded model continues")
    return parser


def weight_bytes(model: nn.Module) -> int:
    """What the frozen parameters occupy. A stored weight names the tensors that it consists of."""
    total = 0
    for weight in model.parameters():
        if hasattr(weight, "__tensor_flatten__"):
            total += sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])
        elif not weight.requires_grad:
            total += weight.nbytes
    return total


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser()
    options = parser.parse_args(arguments)
    try:
        if options.output.exists() and any(options.output.iterdir()) and not options.overwrite:
            parser.error(f"{options.output} is not empty. Give another --output, or --overwrite.")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(read_text(options.text), verbose=False).input_ids
        training, held_out = split_sequences(tokens, options.length, options.eval_sequences)
    except (CorpusError, OSError) as error:
        parser.error(str(error))

    def loss(model: nn.Module) -> float:
        return held_out_loss(model, held_out, options.batch)

    merged_losses = []
    for name in ("bf16", f"FP8 {options.scheme}"):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        if name != "bf16":
            torchfp8.convert_to_float8(model, RECIPES[options.scheme], store_frozen=True)
        model.to(options.device)  # Only now, so that the GPU never holds the bf16 weights.
        size, before = weight_bytes(model), loss(model)
        train(model, training, options)
        trained = loss(model)
        with warnings.catch_warnings():  # It says to do what comes next.
            warnings.filterwarnings("ignore", "torchfp8: a weight that is stored")
            model = model.merge_and_unload()
        if name != "bf16":
            torchfp8.convert_to_float8(model, store_frozen=True)
        merged_losses.append(loss(model))
        print(
            f"{name:<9} weights {size / 1e6:7.2f} MB  held-out loss {before:.4f} before, "
            f"{trained:.4f} trained, {merged_losses[-1]:.4f} merged",
            flush=True,
        )
    print(f"FP8's merged loss is {merged_losses[1] / merged_losses[0] - 1:+.2%} beside bf16's")

    torchfp8.hf.export(model, options.output, scheme=options.scheme, overwrite=options.overwrite)
    tokenizer.save_pretrained(options.output)
    subprocess.run([sys.executable, "-c", RELOAD, options.output, options.prompt], check=True)


if __name__ == "__main__":
    main()
