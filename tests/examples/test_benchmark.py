"""The benchmark runs, and its arithmetic is right. Nothing here depends on a time."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks import (
    decoder,
    experts,
    grouped_gemm,
    kernels,
    layers,
    loss,
    mixtures,
    portable,
    producers,
    report,
    rivals,
    settings,
    step,
    summary,
    targets,
    traffic,
)
from benchmarks.__main__ import SECTIONS, main
from benchmarks.floors import Ceilings, operand_scalings
from benchmarks.measure import RELATIVE_ERROR, Measurement, Pool, Race, peak_bytes, relative_error
from benchmarks.rivals import PACKAGES, Rival
from benchmarks.settings import RECIPES, Settings
from torchfp8 import Recipe, Scaling, quantize
from torchfp8._recipe import PRESETS

# Only the device's type is read, so these stand for a GPU on any machine.
ON_GPU = Settings(torch.device("cuda"), "full")
SMOKE = Settings(torch.device("cpu"), "smoke")


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """They steady a race's times, and would take most of these tests' own."""
    monkeypatch.setattr("benchmarks.measure.gc", SimpleNamespace(collect=lambda: 0))


def run(out, device, *options, plot=False):
    with pytest.MonkeyPatch.context() as patch:
        if not plot:
            patch.setattr("benchmarks.__main__.draw", lambda record: None)
        status = main(["--size", "smoke", "--device", device, "--out", str(out), *options])
    return status, json.loads((out / "results.json").read_text())


def rivals_of(results, table):
    return {row["rival"] for row in results["measurements"] if row["table"] == table}


def test_every_recipe_runs_and_a_missing_peer_is_stated_in_its_rows(device, tmp_path, monkeypatch):
    monkeypatch.setattr(rivals, "is_installed", lambda library: False)
    monkeypatch.setattr(rivals, "compiled", lambda function, backend: function)
    status, results = run(tmp_path, device, "--section", "quantize", "linears")
    assert status == 0
    ours = {f"torchfp8 {recipe}" for recipe in RECIPES}
    peers = {"torchao rowwise", "torchao mxfp8 compiled", "Transformer Engine delayed"}
    assert rivals_of(results, layers.LINEARS) >= {"unconverted", *ours, *peers}
    assert "torchao tensorwise compiled" in rivals_of(results, kernels.QUANTIZE)
    absent = [row for row in results["measurements"] if row["rival"].startswith((*PACKAGES,))]
    for row in results["measurements"]:
        assert (
            row["skipped"] == "not installed" if row in absent else row["value"] > 0 < row["floor"]
        )
    tables = (tmp_path / "results.md").read_text("utf-8").partition(f"### {kernels.QUANTIZE}")[2]
    assert tables.count("not installed") == len(absent)


@pytest.mark.parametrize("recipe", kernels.TORCHAO_CASTS)
def test_torchao_is_timed_on_the_same_two_casts(device, recipe):
    pytest.importorskip("torchao")
    here = Settings(torch.device(device), "smoke")
    pool = Pool(here, (32, 48), dtype=torch.bfloat16)
    theirs = kernels.torchao_quantize_step(here, pool, Rival(rivals.TORCHAO, recipe))(0)
    ours = kernels.quantize_step(pool, operand_scalings(Recipe.preset(recipe))["input"], False)(0)
    for index in (0, 2):
        assert theirs[index].is_contiguous()
        assert torch.equal(theirs[index].view(torch.uint8), ours[index].view(torch.uint8))


def test_the_other_sections_give_tables_json_and_a_plot(device, tmp_path):
    pytest.importorskip("matplotlib")
    sections = ["scaled-mm", "block", "sweep", "host"]
    status, results = run(
        tmp_path, device, "--recipe", "tensorwise", "--section", *sections, plot=True
    )
    assert status == 0
    assert "torchfp8 tensorwise compiled" in rivals_of(results, layers.BLOCK_MEMORY)
    assert [row for row in results["measurements"] if row["error"]] == []
    assert all(row["floor"] > 0 for row in results["measurements"] if row["unit"] == "s")
    assert list(results["break_even_widths"]) == ["tensorwise"]
    assert {target["verdict"] for target in results["targets"]} <= {"not judged", "not measured"}
    assert f"### {layers.HOST}" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def value_of(results, table, rival, case=""):
    rows = (
        row for row in results["measurements"] if (row["table"], row["rival"]) == (table, rival)
    )
    return sum(row["value"] for row in rows if row["case"].startswith(case))


def test_the_experts_target_is_mixtrals_ratio(device, tmp_path, monkeypatch):
    monkeypatch.setattr(rivals, "compiled", lambda function, backend: function)
    status, results = run(tmp_path, device, "--section", "experts")
    assert status == 0
    ours = sorted(name for name in rivals_of(results, experts.LAYER) if name.startswith("torchfp8"))
    assert {name.split()[-1] for name in ours} > {"compiled", "reused"}
    plain, fp8 = (value_of(results, experts.LAYER, x, "Mixtral") for x in ("unconverted", ours[0]))
    assert [target["ratio"] for target in results["targets"]] == [pytest.approx(plain / fp8)]


def test_torchaos_experts_are_given_the_same_routing():
    config = experts.MixtralConfig(hidden_size=16, intermediate_size=16, num_local_experts=3)
    plain = experts.MixtralExperts(config)
    for weight in plain.parameters():
        torch.nn.init.normal_(weight)
    theirs = experts.twin(plain, Rival())
    theirs.__class__, theirs.multiply = experts.TorchaoExperts, torch._grouped_mm
    inputs = torch.randn(9, 16), *torch.rand(9, 3).topk(2)[::-1]
    assert relative_error(theirs(*inputs), plain(*inputs)) < 1e-5


def test_each_fused_kernel_runs_beside_its_rival_and_its_floor(device, tmp_path):
    sections = ["loss", "norms", "activation", "transposes"]
    status, results = run(tmp_path, device, "--section", *sections)
    assert status == 0
    for table in (loss.LOSS, producers.NORMS, producers.ACTIVATION):
        assert rivals_of(results, table) > {"unconverted", "unconverted compiled"}
    assert rivals_of(results, kernels.TRANSPOSE) > {"copy", "torch compiled", "torchfp8 mxfp8"}
    timed = [row for row in results["measurements"] if row["unit"] == "s"]
    assert all(row["value"] > 0 < row["floor"] for row in timed)


def test_grouped_gemms_give_their_error_or_why_they_did_not_run(device):
    here = Settings(torch.device(device), "smoke")
    rows = list(grouped_gemm.backward_products(here, Ceilings(1, 1, 1)))
    assert len(rows) == 3 * 4 * 5
    for row in rows:
        if row.rival.startswith(grouped_gemm.TORCH) and here.capability != (9, 0):
            assert row.skipped == "needs sm_90"
        else:  # Rounding to bf16 costs 0.002, and rounding an operand again would cost 0.03.
            assert 0 < row.details[RELATIVE_ERROR] < 0.01


@pytest.mark.parametrize("role", ["grad_input", "grad_weight"])
def test_torchs_grouped_gemm_is_given_the_same_product(role, monkeypatch):
    real = torch._scaled_grouped_mm

    def model(a, b, a_scale, b_scale, offsets, **options):
        real(*(x.to("meta") for x in (a, b, a_scale, b_scale, offsets)), **options)  # Its checks.
        product = torch._grouped_mm(a.float(), b.float(), offsets)
        stack = product.view(len(offsets), -1, product.shape[-1])
        scales = a_scale.view(len(offsets), -1, 1) * b_scale.view(len(offsets), 1, -1)
        return (stack * scales).view_as(product)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", model)
    gemms = grouped_gemm.Product(SMOKE.device, mixtures.QWEN3.at(SMOKE.sizes), "down", role)
    assert relative_error(gemms.torchs(False)(0), gemms.expected()) < 1e-6


def test_every_any_machine_target_is_measured():
    pytest.importorskip("torchao")
    pytest.importorskip("transformers")
    rows = list(portable.any_machine(SMOKE, Ceilings(1, 1, 1)))
    assert [row.error for row in rows if row.error] == []
    ratios = {target.what: target.ratio for target in targets.targets(rows, SMOKE)}
    missing = [what for what, ratio in ratios.items() if math.isnan(ratio)]
    assert missing == ["Large Linear: time over bf16's"] * (not portable.has_bf16_instructions())
    time = {row.rival: row.value for row in rows if row.table == portable.LINEAR}
    expected = time[portable.DEFAULT.name] / time["unconverted"]
    assert ratios["Large Linear: time over fp32's"] == pytest.approx(expected)


@pytest.mark.parametrize(("family", "bound"), [("llama", 0.42), ("gemma3_text", 0.36)])
def test_a_fused_model_saves_what_the_docs_say(family, bound):
    pytest.importorskip("transformers")
    fused, plain = (portable.model_saved_bytes(family, x, 512) for x in (portable.FUSED, Rival()))
    assert fused <= bound * plain


@pytest.mark.parametrize(
    ("family", "recipe", "gigabytes"),
    [
        ("llama", "blockwise", 9.5),
        ("qwen3", "blockwise", 10),
        ("llama", "tensorwise", 11),
        ("llama", "delayed", 11),
    ],
)
def test_a_block_moves_calls_and_saves_no_more_than_its_targets(family, recipe, gigabytes):
    sizes = settings.SIZES["full"]
    ours, plain = (decoder.count(sizes, x, family) for x in (Rival("torchfp8", recipe), Rival()))
    # The activation and the weights' casts alone move this much, by tests/cpp/operators.
    least = 16 * sizes.tokens * sizes.block.hidden_dim + 6 * 218e6
    assert least < ours.moved <= gigabytes * 1e9
    assert ours.operators <= 60
    assert ours.saved <= 0.37 * plain.saved


def test_the_decoder_section_gives_every_target(tmp_path):
    status, results = run(tmp_path, "cpu", "--section", "decoder", "--recipe", "tensorwise")
    assert status == 0
    assert [target["verdict"] for target in results["targets"]] == ["not judged"] * 5


def test_a_fused_step_peaks_lower():
    rows = step.step_memory(Settings(torch.device("cpu"), "smoke", ("tensorwise",)), None)
    peaks = {row.rival: row.value for row in rows if row.table == step.PEAK}
    assert None not in peaks.values()
    assert peaks["torchfp8 tensorwise fused"] < peaks["unconverted"]


def test_a_failure_of_ours_sets_the_status_and_loses_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "quantize_step", lambda *_: 1 / 0)
    status, results = run(tmp_path, "cpu", "--section", "quantize", "sweep", "--recipe", "delayed")
    assert status == 1
    failed = {row["table"] for row in results["measurements"] if row["error"]}
    assert failed == {kernels.QUANTIZE}
    assert rivals_of(results, layers.SWEEP) == {"unconverted", "torchfp8 delayed"}


def test_a_section_that_is_cut_short_keeps_its_rows_and_is_not_judged(tmp_path, monkeypatch):
    def one_of_four(settings, ceilings):
        for rival in ("unconverted", "torchfp8 tensorwise"):
            yield Measurement(layers.LINEARS, "qkv", rival, value=1)
        raise KeyboardInterrupt

    monkeypatch.setitem(SECTIONS, "linears", one_of_four)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, "cpu", "--section", "linears")
    results = json.loads((tmp_path / "results.json").read_text())
    assert (len(results["measurements"]), results["targets"]) == (2, [])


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


def test_every_preset_is_benchmarked():
    assert sorted(RECIPES) == sorted(PRESETS)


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


def test_the_summary_adds_up_cases_and_says_why_a_ratio_is_missing():
    times = {"unconverted": (1, 15), "torchfp8 delayed": (1, 9), "torchao tensorwise": (2, None)}
    rows = [
        Measurement(layers.LINEARS, str(case), rival, value=value)
        for rival, values in times.items()
        for case, value in enumerate(values)
    ]
    rows.append(Measurement(layers.LINEARS, "0", "unconverted compiled", skipped="not reached"))
    _, table = summary.ratio_table(rows)
    cells = [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]
    assert cells == ["Four Linears", "delayed", "10 s", "1.60", "not reached", "failed"]


def test_fp8_pays_from_where_it_keeps_winning():
    assert targets.break_even({256: 1.1, 512: 0.9, 1024: 1.2, 2048: 1.5}) == 1024
    assert targets.break_even({256: 1.1, 512: math.nan}) is None


def test_traffic_counts_a_compiled_blocks_operators(device):
    rival = Rival(rivals.OURS, "blockwise", compiled=True)
    costs = traffic.count_block(SMOKE.sizes, rival, torch.device(device))
    # k and v are too narrow here for whole tiles, so they are GEMMs of their own.
    assert (
        costs["torchfp8::scaled_mm"].launches + costs["torchfp8::_scaled_addmm"].launches == 7 * 3
    )
    eager = decoder.count(SMOKE.sizes, Rival(rivals.OURS, "blockwise"))
    around = [x.bytes for name, x in costs.items() if "mm" not in name and "attention" not in name]
    # On a CPU, Inductor copies attention's statistics, a float for each head of each token.
    statistics = 2 * 4 * SMOKE.sizes.tokens * SMOKE.sizes.block.n_heads
    assert 0.9 * eager.moved < sum(around) - statistics <= eager.moved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--headline=1", "--section", "host"], "Leave out"),
        (["--headline=0"], "positive number"),
        (["--jobs=0"], "1 or more"),
        (["--out", __file__], "cannot write"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    with pytest.raises(SystemExit):
        main(options)
    assert message in capsys.readouterr().err
