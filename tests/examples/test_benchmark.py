"""The benchmark runs, and its arithmetic is right. Nothing here depends on a time."""

import json
import math
import sys

import pytest
import torch

from benchmarks import kernels, layers, portable, report, rivals, settings, step, targets, traffic
from benchmarks.__main__ import main
from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Race, peak_bytes
from benchmarks.rivals import Rival
from benchmarks.settings import RECIPES, Settings
from torchfp8 import Recipe, Scaling, quantize

# Only the device's type is read, so these stand for a GPU on any machine.
ON_GPU = Settings(torch.device("cuda"), "full")
SMOKE = Settings(torch.device("cpu"), "smoke")


def run(out, device, *options):
    status = main(["--size", "smoke", "--device", device, "--out", str(out), *options])
    return status, json.loads((out / "results.json").read_text())


def rivals_of(results, table):
    return {row["rival"] for row in results["measurements"] if row["table"] == table}


def test_a_quick_run_has_every_recipe_beside_its_rivals(device, tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setitem(sys.modules, "benchmarks.plot", None)
    monkeypatch.setattr(settings, "QUICK_SECONDS", 0)
    status, results = run(tmp_path, device, "--quick")
    assert status == 0
    ours = {f"torchfp8 {recipe}" for recipe in RECIPES}
    assert rivals_of(results, layers.LINEARS) >= {"unconverted", "torchao rowwise", *ours}
    for row in results["measurements"]:
        if row["rival"].endswith("compiled"):
            assert "--quick compiles nothing after" in row["error"]
        else:
            assert row["value"] > 0 < row["floor"]


def test_the_other_sections_give_tables_json_and_a_plot(device, tmp_path):
    pytest.importorskip("matplotlib")
    sections = ["scaled-mm", "block", "sweep", "host"]
    status, results = run(tmp_path, device, "--recipe", "tensorwise", "--section", *sections)
    assert status == 0
    assert "torchfp8 tensorwise fused compiled" in rivals_of(results, layers.BLOCK_MEMORY)
    assert [row for row in results["measurements"] if row["error"]] == []
    assert all(row["floor"] > 0 for row in results["measurements"] if row["unit"] == "s")
    assert list(results["break_even_widths"]) == ["tensorwise"]
    assert {target["verdict"] for target in results["targets"]} <= {"not judged", "not measured"}
    assert f"### {layers.HOST}" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_experts_are_swept_by_their_rows(device, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.__main__.find_spec", lambda name: None)  # No plot.
    status, results = run(tmp_path, device, "--section", "experts")
    assert status == 0
    assert {row["case"] for row in results["measurements"]} == {"16", "32"}
    assert any(row["rival"].endswith("casts reused") for row in results["measurements"])
    assert [target["ratio"] > 0 for target in results["targets"]] == [True]


def test_every_any_machine_target_is_measured():
    pytest.importorskip("torchao")
    pytest.importorskip("transformers")
    rows = list(portable.any_machine(SMOKE, Ceilings(1, 1, 1)))
    assert [row.error for row in rows if row.error] == []
    ratios = [target.ratio for target in targets.targets(rows, SMOKE)]
    assert len(ratios) == 11
    assert all(ratio > 0 for ratio in ratios)


@pytest.mark.parametrize(("family", "bound"), [("llama", 0.42), ("gemma3_text", 0.36)])
def test_a_fused_model_saves_what_the_docs_say(family, bound):
    pytest.importorskip("transformers")
    fused, plain = (portable.model_saved_bytes(family, x, 512) for x in (portable.FUSED, Rival()))
    assert fused <= bound * plain


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed", "blockwise", "mxfp8"])
def test_an_mlps_bytes_are_those_that_the_harness_counts(recipe):
    """tests/cpp/operators/test_operators.cpp counts each kernel's bytes for an element."""
    sizes, measures = settings.SIZES["full"], recipe in ("tensorwise", "rowwise")
    hidden, outer = sizes.tokens * sizes.block.hidden_dim, sizes.tokens * sizes.block.dim
    weights = 3 * sizes.block.dim * sizes.block.hidden_dim
    bulk = (16 + 8 * measures) * hidden + (10 + 4 * measures) * outer + (6 + 2 * measures) * weights
    counted = traffic.count_mlp(sizes, Rival("torchfp8", recipe, fuse=True))
    assert bulk <= counted <= min(1.02 * bulk, 8.2e9 if measures else 5.8e9)  # The rest is scales.


def test_a_fused_step_peaks_lower():
    rows = step.step_memory(Settings(torch.device("cpu"), "smoke", ("tensorwise",)), None)
    peaks = {row.rival: row.value for row in rows if row.table == step.PEAK}
    assert None not in peaks.values()
    assert peaks["torchfp8 tensorwise fused"] < peaks["unconverted"]


def test_a_failure_of_ours_sets_the_status_and_loses_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "quantize_step", lambda *_: 1 / 0)
    status, results = run(tmp_path, "cpu", "--quick", "--recipe", "delayed")
    assert status == 1
    failed = {row["table"] for row in results["measurements"] if row["error"]}
    assert failed == {kernels.QUANTIZE}
    assert rivals_of(results, layers.LINEARS) == {"unconverted", "torchfp8 delayed"}


def test_a_rival_with_a_wrong_result_is_not_timed(device):
    values = {"first": 1.0, "close": 1.1, "wrong": 2.0, "nan": math.nan}
    builders = {
        name: lambda value=value: lambda call: torch.full((4,), value, device=device)
        for name, value in values.items()
    }
    rows = Race(Settings(torch.device(device), "smoke"), checked=True).run("t", "c", builders)
    assert [row.value is not None for row in rows] == [True, True, False, False]


def test_peak_bytes_counts_what_is_held_at_once(device):
    def step(call):
        torch.empty(4096, dtype=torch.uint8, device=device)
        return [torch.empty(3072, dtype=torch.uint8, device=device) for _ in range(2)]

    assert peak_bytes(step, torch.device(device)) == 6144


@pytest.mark.parametrize("tile", [(1, 0), (1, 128), (128, 128)])
def test_scales_reach_torch_in_its_own_layout(device, tile):
    x, scaling = torch.randn(256, 384, device=device), Scaling(tile=tile)
    data, scale, *_ = torch.ops.torchfp8.quantize(x, scaling.text)
    assert torch.equal(kernels.torch_scale(data, scale, scaling), quantize(x, scaling).scale)


@pytest.mark.parametrize(
    ("recipe", "moved"),
    [("tensorwise", 6), ("rowwise", 6), ("delayed", 4), ("blockwise", 4), ("mxfp8", 4)],
)
def test_a_floor_is_bytes_over_bandwidth_plus_flops_over_the_rate(recipe, moved):
    ceilings, shape = Ceilings(10, 100, 200), (2, 3, 5)
    assert ceilings.linear(ON_GPU, shape, None) == pytest.approx(180 / 100)
    assert ceilings.linear(ON_GPU, shape, recipe) == pytest.approx(180 / 200 + 31 * moved / 10)


def test_the_recipes_are_the_presets():
    with pytest.raises(ValueError, match="unknown recipe") as refusal:
        Recipe.preset("")
    assert sorted(str(refusal.value).split("'")[3::2]) == sorted(RECIPES)


def test_targets_are_judged_on_totals_and_never_without_a_measurement():
    times = {"unconverted": (1, 15), "torchfp8 tensorwise": (1, 9), "torchfp8 delayed": (1, 9)}
    rows = [
        Measurement(layers.LINEARS, str(case), rival, value=value)
        for rival, values in times.items()
        for case, value in enumerate(values)
    ]
    tensorwise, delayed = targets.targets(rows, ON_GPU)
    _, incomplete = targets.targets(rows[:-1], ON_GPU)
    assert tensorwise.ratio == delayed.ratio == 1.6
    verdicts = [target.verdict(ON_GPU) for target in (tensorwise, delayed, incomplete)]
    assert verdicts == ["met", "missed", "not measured"]
    assert tensorwise.verdict(ON_GPU.on_cpu()) == "not judged"
    assert "| ≥ 1.65 | 1.600    | missed " in "".join(report.conclusions(rows, ON_GPU))


@pytest.mark.parametrize(
    ("theirs", "verdicts"),
    [
        ((0.96, 1.1), ["met", "met"]),
        ((0.96, 1.04), ["missed", "met"]),
        ((0.9, 2), ["met", "missed"]),
        ((2, None), ["not measured"] * 2),
    ],
)
def test_scaled_mm_is_judged_by_its_geometric_mean_and_its_worst_shape(theirs, verdicts):
    rows = [
        Measurement(kernels.SCALED_MM, str(case), rival, value=value)
        for rival, values in {kernels.TORCH_GEMM: theirs, rivals.OURS: (1, 1)}.items()
        for case, value in enumerate(values)
    ]
    assert [target.verdict(ON_GPU) for target in targets.targets(rows, ON_GPU)] == verdicts


def test_fp8_pays_from_where_it_keeps_winning():
    assert targets.break_even({256: 1.1, 512: 0.9, 1024: 1.2, 2048: 1.5}) == 1024
    assert targets.break_even({256: 1.1, 512: math.nan}) is None


def test_traffic_counts_a_compiled_blocks_operators(device):
    rival = Rival(rivals.OURS, "blockwise", compiled=True)
    costs = traffic.count_block(SMOKE.sizes, rival, torch.device(device))
    assert costs["torchfp8::scaled_mm"].launches == 7 * 3
    assert 0 < costs["torchfp8::quantize"].launches <= 7 * 4
    assert costs[traffic.GENERATED].bytes > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--quick", "--section", "host"], "Leave out"), (["--out", __file__], "cannot write")],
)
def test_bad_options_are_refused(capsys, options, message):
    with pytest.raises(SystemExit):
        main(options)
    assert message in capsys.readouterr().err
