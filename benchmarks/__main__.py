"""Measures torchfp8 beside its rivals, and writes Markdown, JSON and a plot.

The exit status is 1 if anything but a peer failed. A missed target is a result, not a failure.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import experts, kernels, layers, portable, pretrained, report, step, traffic
from benchmarks.measure import Measurement, guarded
from benchmarks.rivals import PACKAGES
from benchmarks.settings import MODELS, RECIPES, SIZES, Settings

SECTIONS = {
    "quantize": kernels.quantize,
    "scaled-mm": kernels.scaled_mm,
    "linears": layers.linears,
    "block": layers.block,
    "step": step.step_memory,
    "sweep": layers.sweep,
    "experts": experts.sweep,
    "host": layers.host,
    "traffic": traffic.traffic,
    "any-machine": portable.any_machine,
    "pretrained": pretrained.pretrained,
}
USUAL_SECTIONS = [name for name in SECTIONS if name != "pretrained"]  # That one downloads models.
QUICK_SECTIONS = ("quantize", "linears")
SECTIONS_WITHOUT_CEILINGS = {"quantize", "step", "experts", "traffic", "pretrained"}
PEERS = (*PACKAGES, kernels.TORCH_GEMM)
COMPILED_VERSIONS = 64  # All the rivals of one case can pass through one function of torch's.


def parse(argv: list[str] | None) -> tuple[Settings, list[str], Path]:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--section", nargs="+", choices=SECTIONS, help="default: all but pretrained")
    add("--model", nargs="+", default=MODELS, help="Hub names or folders, for --section pretrained")
    add("--recipe", nargs="+", choices=RECIPES, default=RECIPES, help="default: all")
    add("--quick", action="store_true", help="the quantize kernels and one Linear; no plot")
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
    if arguments.quick and arguments.section:
        parser.error("--quick chooses its own sections. Leave out --quick or --section.")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    size = arguments.size or ("full" if arguments.device == "cuda" else "small")
    recipes = tuple(dict.fromkeys(arguments.recipe))
    models = tuple(arguments.model)
    settings = Settings(torch.device(arguments.device), size, recipes, arguments.quick, models)
    sections = QUICK_SECTIONS if arguments.quick else arguments.section or USUAL_SECTIONS
    return settings, list(dict.fromkeys(sections)), arguments.out


def main(argv: list[str] | None = None) -> int:
    settings, sections, out = parse(argv)
    torch.manual_seed(0)
    blocks: list[str] = []

    def publish(*more: str) -> None:
        """Results come out as they arise, so that a run that is cut short still leaves them."""
        for block in more:
            print(block, end="\n\n", flush=True)
        blocks.extend(more)
        (out / "results.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")

    ceilings = (
        kernels.measure_ceilings(settings) if set(sections) - SECTIONS_WITHOUT_CEILINGS else None
    )
    publish(*report.preamble(settings, ceilings))
    measurements: list[Measurement] = []
    for name in sections:
        rows, whole = [], Measurement(f"Section {name}", "stopped early", "benchmark")
        with guarded(whole), torch._dynamo.config.patch(recompile_limit=COMPILED_VERSIONS):
            rows.extend(SECTIONS[name](settings, ceilings))
        rows += [whole] if whole.error else []
        measurements += rows
        publish(*report.measurement_tables(rows))
        (out / "results.json").write_text(report.as_json(measurements, settings, ceilings))
    publish(*report.conclusions(measurements, settings))
    # The plot adds up a table's cases, which suits only costs.
    costs = [row for row in measurements if row.table not in (pretrained.KL, pretrained.COSINE)]
    if not settings.quick and find_spec("matplotlib") is None:
        print("Install matplotlib to have the results drawn.", file=sys.stderr)
    elif costs and not settings.quick:
        from benchmarks.plot import plot  # Here, so that a quick run needs no matplotlib.

        plot(costs, settings, out / "results.png")
    print(f"Wrote the results in {out}", file=sys.stderr)
    return int(any(row.error and not row.rival.startswith(PEERS) for row in measurements))


if __name__ == "__main__":
    sys.exit(main())
