"""Measures torchfp8 beside its rivals, and writes Markdown, JSON and a plot.

The exit status is 1 if anything but a peer failed, or --headline had no time for one of its ratios.
A missed target is a result, not a failure.
"""

import argparse
import math
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import (
    checkpoints,
    decoder,
    experts,
    finetuning,
    grouped_gemm,
    headline,
    kernels,
    layers,
    loss,
    portable,
    pretrained,
    producers,
    step,
    traffic,
    whole_run,
)
from benchmarks.measure import COMPILED_VERSIONS, Measurement, guarded
from benchmarks.record import Record
from benchmarks.rivals import PACKAGES
from benchmarks.settings import MODELS, RECIPES, SIZES, Settings

SECTIONS = {
    "quantize": kernels.quantize,
    "scaled-mm": kernels.scaled_mm,
    "linears": layers.linears,
    "block": layers.block,
    "step": step.step_memory,
    "whole-run": whole_run.memory,
    "whole-run-loss": whole_run.loss,
    "sweep": layers.sweep,
    "experts": experts.layer_and_sweep,
    "grouped-gemm": grouped_gemm.backward_products,
    "loss": loss.fused_loss,
    "norms": producers.norms,
    "activation": producers.activation,
    "transposes": kernels.transposes,
    "host": layers.host,
    "decoder": decoder.decoder,
    "traffic": traffic.traffic,
    "any-machine": portable.any_machine,
    "checkpoints": checkpoints.checkpoints,
    "pretrained": pretrained.pretrained,
    "finetuning": finetuning.finetuning,
}
DOWNLOADING = ("pretrained", "finetuning")
USUAL_SECTIONS = [name for name in SECTIONS if name not in DOWNLOADING]
SECTIONS_WITHOUT_CEILINGS = {
    "quantize",
    "transposes",
    "step",
    "whole-run",
    "whole-run-loss",
    "experts",
    "decoder",
    "traffic",
    "checkpoints",
    *DOWNLOADING,
}
PEERS = (*PACKAGES, kernels.TORCH_GEMM, grouped_gemm.TORCH)


def parse(argv: list[str] | None) -> tuple[Settings, argparse.Namespace]:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--section", nargs="+", choices=SECTIONS, help="default: all that download no model")
    add("--model", nargs="+", default=MODELS, help="Hub names or folders, for those that do")
    add("--recipe", nargs="+", choices=RECIPES, help="default: all, or three with --headline")
    add("--headline", type=float, metavar="MINUTES", help="the main ratios first, in this time")
    add(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="that --headline compiles in"
    )
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", choices=SIZES, help="default: full on a GPU, small on CPU")
    add(
        "--out",
        type=Path,
        default=Path("out/benchmarks"),
        metavar="DIR",
        help="default: %(default)s",
    )
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Use --device cpu.")
    if arguments.headline is not None and arguments.section:
        parser.error("--headline chooses its own sections. Leave out --headline or --section.")
    if arguments.headline is not None and not 0 < arguments.headline < math.inf:
        parser.error(f"--headline is {arguments.headline}. Give a positive number of minutes.")
    if arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}. Give 1 or more.")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    size = arguments.size or ("full" if arguments.device == "cuda" else "small")
    recipes = arguments.recipe or (headline.FEW_RECIPES if arguments.headline else RECIPES)
    device, models = torch.device(arguments.device), tuple(arguments.model)
    return Settings(device, size, tuple(dict.fromkeys(recipes)), models), arguments


def run_sections(record: Record, sections: list[str]) -> None:
    settings = record.settings
    if set(sections) - SECTIONS_WITHOUT_CEILINGS:
        record.ceilings = kernels.measure_ceilings(settings)
    for name in dict.fromkeys(sections):
        whole = Measurement(f"Section {name}", "stopped early", "benchmark")
        with guarded(whole), torch._dynamo.config.patch(recompile_limit=COMPILED_VERSIONS):
            for row in SECTIONS[name](settings, record.ceilings):
                record.add(row)
        if whole.error:
            record.add(whole)
        record.settle()


def draw(record: Record) -> None:
    # The plot adds up a table's cases, which suits only costs.
    qualities = (pretrained.KL, pretrained.COSINE, whole_run.LOSS)
    costs = [row for row in record.rows if row.table not in qualities]
    if find_spec("matplotlib") is None:
        print("Install matplotlib to have the results drawn.", file=sys.stderr)
    elif costs:
        from benchmarks.plot import plot  # Here, so that the tables need no matplotlib.

        plot(costs, record.settings, record.folder / "results.png")


def main(argv: list[str] | None = None) -> int:
    settings, arguments = parse(argv)
    torch.manual_seed(0)
    record, complete = Record(settings, arguments.out), True
    print(f"Writing the results in {arguments.out}", flush=True)
    try:
        if arguments.headline:
            complete = headline.run(record, 60 * arguments.headline, arguments.jobs)
        else:
            run_sections(record, arguments.section or USUAL_SECTIONS)
            draw(record)
    finally:  # After Ctrl-C too.
        record.print_conclusions()
    failed = any(row.error and not row.rival.startswith(PEERS) for row in record.rows)
    return int(failed or not complete)


if __name__ == "__main__":
    sys.exit(main())
