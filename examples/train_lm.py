"""Trains transformers' Llama, small, on text, unconverted and in FP8, and compares the runs."""

import argparse
import json
import sysconfig
import time
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
from corpus import Corpus, CorpusError, read_text
from llama import Config
from options import PRESETS, TEXT_HELP, UNCONVERTED, positive
from saved_bytes import saved_bytes
from setups import LOSS_SETUPS, SETUPS, Setup, learning_rate_share
from stock_llama import language_model
from torch import Tensor, nn
from tqdm import tqdm

import torchfp8

UNTIMED_STEPS = 3
STEPS_PER_POINT = 10  # Reading a loss makes the host wait for the GPU, so it is done rarely.


@dataclass(frozen=True)
class Run:
    recipe: str
    seed: int
    validation_loss: float
    tokens_per_second: float
    saved_bytes: int
    curve: list[tuple[int, float]]  # A step, and the mean training loss since the last point.


def build_model(config: Config, recipe: str, fuse: bool, device: torch.device) -> nn.Module:
    with device:
        model = language_model(config)
    if recipe != UNCONVERTED:
        torchfp8.convert_to_float8(model, recipe, fuse_loss=fuse)  # All that it takes.
    return model


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 is what FP8 has to beat on a GPU. Most CPUs are faster in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return model(inputs, labels=targets, shift_labels=targets.contiguous()).loss


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def validate(model: nn.Module, corpus: Corpus, sequences: int, device: torch.device) -> float:
    model.eval()
    total, tokens = 0.0, 0
    for inputs, targets in corpus.validation_batches(sequences, device):
        with mixed_precision(device):
            total += loss_of(model, inputs, targets).item() * targets.numel()
        tokens += targets.numel()
    return total / tokens


def train(
    setup: Setup, corpus: Corpus, recipe: str, seed: int, fuse: bool, device: torch.device
) -> Run:
    """Runs with the same seed start from the same weights and see the same batches."""
    torch.manual_seed(seed)
    model = build_model(setup.model, recipe, fuse, device)
    optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: learning_rate_share(step, setup.steps)
    )
    batches = corpus.training_batches(setup.sequences, seed, device)
    untimed = min(UNTIMED_STEPS, setup.steps - 1)
    curve, recent = [], []

    progress = tqdm(range(setup.steps), f"{recipe}, seed {seed}", unit="step", mininterval=1)
    for step in progress:
        if step == untimed:
            start = clock(device)
        inputs, targets = next(batches)
        with mixed_precision(device):
            loss = loss_of(model, inputs, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        recent.append(loss.detach())
        if len(recent) == STEPS_PER_POINT or step + 1 == setup.steps:
            curve.append((step + 1, torch.stack(recent).mean().item()))
            recent.clear()
            progress.set_postfix(loss=f"{curve[-1][1]:.3f}", refresh=False)
    speed = (setup.steps - untimed) * inputs.numel() / (clock(device) - start)

    validation_loss = validate(model, corpus, setup.sequences, device)
    with mixed_precision(device):
        return Run(recipe, seed, validation_loss, speed, saved_bytes(model, inputs), curve)


def closing_table(runs: dict[str, list[Run]]) -> str:
    """Means over the seeds, each beside the unconverted model's."""
    baseline = runs[UNCONVERTED]
    base_loss = fmean(run.validation_loss for run in baseline)
    lines = [
        "| Recipe             | Validation loss | Change |  Tokens/s | Saved for backward |",
        "|--------------------|----------------:|-------:|----------:|-------------------:|",
    ]
    for recipe, seeds in runs.items():
        loss = fmean(run.validation_loss for run in seeds)
        speed = fmean(run.tokens_per_second for run in seeds)
        saved = seeds[0].saved_bytes
        memory = f"{saved / 1e6:,.1f} MB, {saved / baseline[0].saved_bytes:.2f}x"
        change = "" if recipe == UNCONVERTED else f"{loss / base_loss - 1:+.2%}"
        lines.append(f"| {recipe:18} | {loss:15.4f} | {change:>6} | {speed:9,.0f} | {memory:>18} |")
    return "\n".join(lines)


def plot_curves(runs: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure  # Here, so that a machine without it can still train.

    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    curves = {
        recipe: torch.tensor([run.curve for run in seeds]).mean(0).T
        for recipe, seeds in runs.items()
    }
    for recipe, (steps, loss) in curves.items():
        # The curves nearly coincide, so the baseline is a wide band beneath the others.
        style = {"color": "0.7", "linewidth": 4} if recipe == UNCONVERTED else {"linewidth": 1.2}
        losses.plot(steps, loss, label=recipe, **style)
        gaps.plot(steps, 100 * (loss / curves[UNCONVERTED][1] - 1), **style)
    losses.set(title="Training loss, unconverted and in FP8", ylabel="nats per byte")
    losses.legend()
    gaps.set(xlabel="step", ylabel="change, %")
    figure.savefig(path, dpi=120)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--loss-run", action="store_true", help="100M parameters on a GPU, on Python's library")
    add("--recipe", nargs="+", choices=(*PRESETS, "all"), default=["tensorwise"])
    add("--seeds", type=positive, default=1, metavar="N", help="average over seeds 0 to N-1")
    add("--steps", type=positive, help=", ".join(f"{s.steps} on {d}" for d, s in SETUPS.items()))
    add("--fuse", action="store_true", help="also fuse the loss")
    add("--experts", type=int, choices=(4, 8, 16, 32), help="train a mixture of this many experts")
    add("--device", choices=SETUPS, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("out/demo"), metavar="DIR", help="default: %(default)s")
    return parser


def describe(setup: Setup, corpus: Corpus, device: torch.device) -> str:
    tokens = setup.sequences * setup.length
    passes = setup.steps * tokens / len(corpus.training)
    hardware = (
        f"On {torch.cuda.get_device_name(device)}, beside bf16 autocast."
        if device.type == "cuda"
        else "On a CPU, beside fp32. This model is too narrow to gain speed: see finetune.py."
    )
    return (
        f"{hardware}\nModel: {setup.model.n_layers} layers of width {setup.model.dim}. "
        f"Text: {len(corpus.training):,} bytes to train on, {len(corpus.validation):,} held out.\n"
        f"Each run: {setup.steps} steps of {tokens:,} tokens, {passes:.1f} passes over the text."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser()
    arguments = parser.parse_args(argv)
    device = torch.device(arguments.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Use --device cpu.")
    setup, text = SETUPS[device.type], arguments.text
    if arguments.loss_run:
        setup, text = LOSS_SETUPS[device.type], text or Path(sysconfig.get_path("stdlib"))
    model = replace(setup.model, n_experts=arguments.experts)
    setup = replace(setup, model=model, steps=arguments.steps or setup.steps)
    try:
        corpus = Corpus(read_text(text), setup.length)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (CorpusError, OSError) as error:
        parser.error(str(error))
    recipes = PRESETS if "all" in arguments.recipe else dict.fromkeys(arguments.recipe)

    print(describe(setup, corpus, device), flush=True)
    runs = {
        recipe: [
            train(setup, corpus, recipe, seed, arguments.fuse, device)
            for seed in range(arguments.seeds)
        ]
        for recipe in (UNCONVERTED, *recipes)
    }
    print(f"\n{closing_table(runs)}\n")
    records = [asdict(run) for seeds in runs.values() for run in seeds]
    (arguments.out / "runs.json").write_text(json.dumps(records))
    if find_spec("matplotlib") is None:
        print(f"Loss curves: {arguments.out / 'runs.json'}. Install matplotlib to have them drawn.")
        return
    plot_curves(runs, arguments.out / "loss.png")
    print(f"Loss curves: {arguments.out / 'loss.png'}")


if __name__ == "__main__":
    main()
