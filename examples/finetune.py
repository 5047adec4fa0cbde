"""Fine-tunes a pretrained language model with and without FP8, and compares speed and loss.

The last model is saved, and reloaded without torchfp8.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from corpus import VALIDATION_SHARE, CorpusError, read_text
from options import TEXT_HELP, UNCONVERTED, positive
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torchfp8

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Runs in a process of its own, where importing torchfp8 fails.
RELOAD = """
import sys
sys.modules["torchfp8"] = None
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
config = AutoConfig.from_pretrained(sys.argv[1])
if hasattr(config, "quantization_config"):  # Else, beside a GPU, it wants its own FP8 kernels.
    config.quantization_config["dequantize"] = True
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], config=config)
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
    add("model", nargs="?", default=MODEL, help="a Hub name, or a folder; default: %(default)s")
    add(
        "--recipe",
        nargs="+",
        type=recipe_name,
        default=[UNCONVERTED, "tensorwise"],
        help=f"presets or '{UNCONVERTED}'; each starts afresh, and the last is saved",
    )
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--output", type=Path, default=Path("out/finetuned"), help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=positive, default=16)
    add("--batch", type=positive, default=4, help="sequences in a step")
    add("--length", type=positive, default=256, help="tokens in a sequence")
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
def held_out_loss(model: PreTrainedModel, sequences: Tensor, batch: int) -> float:
    model.eval()
    total = sum(loss_of(model, part) * len(part) for part in sequences.split(batch))
    return float(total / len(sequences))


def train(model: PreTrainedModel, sequences: Tensor, options: argparse.Namespace) -> float:
    """Returns the tokens a second of the median step. The first is slower: it allocates."""
    torch.manual_seed(0)
    batches = torch.randint(len(sequences), (options.steps, options.batch))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    model.train()
    seconds = []
    for rows in batches:
        began = time.perf_counter()
        loss_of(model, sequences[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        seconds.append(time.perf_counter() - began)
    return options.batch * options.length / statistics.median_low(seconds)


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

    print(f"{'':20}{'In FP8':>7}{'Tokens/s':>10}{'Over the first':>16}  Held-out loss")
    speeds = []
    for recipe in options.recipe:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        model.to(options.device)
        if recipe != UNCONVERTED:
            torchfp8.convert_to_float8(model, recipe)
        before = held_out_loss(model, held_out, options.batch)
        speeds.append(train(model, training, options))
        after = held_out_loss(model, held_out, options.batch)
        print(
            f"{recipe:20}{torchfp8.summary(model).fp8_share:7.0%}{speeds[-1]:10.0f}"
            f"{speeds[-1] / speeds[0]:16.2f}  {before:.4f} before, {after:.4f} after",
            flush=True,
        )

    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    subprocess.run([sys.executable, "-c", RELOAD, options.output, options.prompt], check=True)


if __name__ == "__main__":
    main()
