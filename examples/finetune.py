"""Fine-tunes a pretrained language model in FP8, saves it, and reloads it without torchfp8."""

import argparse
import math
import subprocess
import sys
from pathlib import Path

import torch
from corpus import VALIDATION_SHARE, CorpusError, read_text
from options import TEXT_HELP, UNCONVERTED, positive
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torchfp8

# Runs in a process of its own, where importing torchfp8 fails.
RELOAD = """
import sys
sys.modules["torchfp8"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
prompt = tokenizer(sys.argv[2], return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
print("Reloaded without torchfp8:", repr(tokenizer.decode(tokens[0])))
"""


def recipe_name(text: str) -> str:
    try:
        return text if text == UNCONVERTED else torchfp8.Recipe.preset(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add(
        "--recipe",
        nargs="+",
        type=recipe_name,
        default=["tensorwise"],
        help=f"presets or '{UNCONVERTED}'; each starts afresh, and the last is saved",
    )
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--output", type=Path, default=Path("out/finetuned"), help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=positive, default=4)
    add("--batch", type=positive, default=2, help="sequences in a step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--eval-sequences", type=positive, default=16)
    add("--learning-rate", type=float, default=1e-4)
    add("--prompt", default="A class definition", help="what the reloaded model continues")
    return parser


def split_sequences(tokens: list[int], length: int, most_held_out: int) -> tuple[Tensor, Tensor]:
    """Training sequences, and held-out ones spread over the text's last tenth."""
    if length < 2 or len(tokens) < VALIDATION_SHARE * length:
        raise CorpusError(
            f"the text has {len(tokens)} tokens and --length is {length}. Use a length of at "
            f"least 2, and a text of at least {VALIDATION_SHARE} such sequences."
        )
    sequences = torch.tensor(tokens).unfold(0, length, length)
    held_out = len(sequences) // VALIDATION_SHARE
    stride = max(held_out // most_held_out, 1)
    return sequences[:-held_out], sequences[-held_out::stride][:most_held_out]


def loss_of(model: PreTrainedModel, sequences: Tensor) -> Tensor:
    tokens, device = sequences.to(model.device), model.device.type
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def perplexity(model: PreTrainedModel, sequences: Tensor, batch: int) -> float:
    model.eval()
    total = sum(loss_of(model, part) * len(part) for part in sequences.split(batch))
    return math.exp(total / len(sequences))


def train(model: PreTrainedModel, sequences: Tensor, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    batches = torch.randint(len(sequences), (options.steps, options.batch))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    model.train()
    for rows in batches:
        loss_of(model, sequences[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser()
    options = parser.parse_args(arguments)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(read_text(options.text), verbose=False).input_ids
        training, held_out = split_sequences(tokens, options.length, options.eval_sequences)
        options.output.mkdir(parents=True, exist_ok=True)
    except (CorpusError, OSError) as error:
        parser.error(str(error))

    for recipe in options.recipe:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        model.to(options.device)
        if recipe != UNCONVERTED:
            torchfp8.convert_to_float8(model, recipe)
        before = perplexity(model, held_out, 4 * options.batch)
        train(model, training, options)
        after = perplexity(model, held_out, 4 * options.batch)
        print(
            f"{recipe:<18}  {torchfp8.summary(model).fp8_share:4.0%} of matrix weights in FP8  "
            f"perplexity {before:.2f} before, {after:.2f} after",
            flush=True,
        )

    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    subprocess.run([sys.executable, "-c", RELOAD, options.output, options.prompt], check=True)


if __name__ == "__main__":
    main()
