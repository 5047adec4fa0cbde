import itertools
import random

import pytest
import torch
from support import converted_copy, mlp
from torch import nn

import torchfp8
from torchfp8 import Recipe
from torchfp8._native import _C
from torchfp8.distributed._parallel_state import ParallelState


def test_a_record_has_shape_recipe_and_route(device):
    first, second = torchfp8.summary(converted_copy(mlp(device), "rowwise"))
    assert (first.name, first.kind, first.shape) == ("0", "Linear", (48, 32))
    assert (second.recipe, second.converted, second.reason) == ("rowwise", True, None)
    expected = ["CPU"] if device == "cpu" else ["cuBLASLt", "cuBLASLt+rescale", "emulated"]
    assert first.route in expected


def test_the_table():
    model = nn.ModuleDict({"up": nn.Linear(16, 48), "head": nn.Linear(32, 8)})
    assert str(torchfp8.summary(converted_copy(model, "rowwise_with_gw_hp"))).splitlines() == [
        "layer  kind    shape  recipe              route  note",
        "up     Linear  48x16  rowwise_with_gw_hp  CPU    grad_weight in high precision",
        "head   Linear  8x32   -                   -      skipped: a dimension is under 16",
        "1 of 2 converted; 75.0% of 1,024 matrix weights in FP8",
    ]


def names_in(row):
    """Those that a printed row stands for."""
    choices = []
    for part in row.split()[0].split("."):
        spans = [span.split("-") for span in part.strip("{}").split(",")]
        is_joined = part.startswith("{")
        choices.append(
            [str(i) for x in spans for i in range(int(x[0]), int(x[-1]) + 1)]
            if is_joined
            else [part]
        )
    return [".".join(parts) for parts in itertools.product(*choices)]


def test_like_layers_share_a_row_and_each_layer_is_in_the_row_that_describes_it():
    def grid(*sides):
        return nn.ModuleList(grid(*sides[1:]) for _ in range(sides[0])) if sides else mlp("meta")

    summary = torchfp8.summary(converted_copy(grid(12), skip="3.2"))
    rows = str(summary).splitlines()[1:-1]
    assert [row.split()[0] for row in rows] == ["{0-11}.0", "{0-2,4-11}.2", "3.2"]
    assert len(summary) == 24

    for seed in range(5):
        names = [record.name for record in torchfp8.summary(grid(4, 11))]
        chosen = random.Random(seed).sample(names, 70 + 4 * seed)
        model = converted_copy(grid(4, 11), filter_fn=lambda _, name: name in chosen)  # noqa: B023
        rows = str(torchfp8.summary(model)).splitlines()[1:-1]
        shown = [(name, "skipped" not in row) for row in rows for name in names_in(row)]
        assert sorted(shown) == sorted((name, name in chosen) for name in names)


def test_differing_routes_and_the_gather_are_shown(monkeypatch):
    def route(device, a, b):
        return "cuBLASLt" if a == b else "emulated"

    monkeypatch.setattr(_C, "route", route)
    monkeypatch.setattr(ParallelState, "gather_note", lambda module: "gathered so")
    summary = torchfp8.summary(converted_copy(nn.Linear(16, 16), "rowwise_with_gw_hp"))
    assert summary[0].route == "cuBLASLt, emulated"
    assert "output: cuBLASLt; grad_input: emulated; gathered so" in str(summary)


def test_the_share_counts_experts_but_not_embeddings_or_convolutions():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(100, 16),
            "conv": nn.Conv1d(16, 16, 3),
            "a": nn.Linear(16, 16),
            "tied": nn.Linear(16, 16),
        }
    )
    model.tied.weight = model.a.weight
    model.experts = nn.Parameter(torch.empty(3, 16, 16))
    model.position_embeddings = nn.Parameter(torch.empty(1, 8, 16))
    summary = torchfp8.summary(converted_copy(model))
    assert (summary.fp8_weights, summary.matrix_weights, summary.fp8_share) == (256, 1024, 0.25)
    assert [record.name for record in summary] == ["experts", "a", "tied"]
    assert "stacks of weights" in summary[0].reason


def test_a_recipe_without_fp8_gemms_covers_nothing():
    summary = torchfp8.summary(converted_copy(mlp("cpu"), Recipe(None, None, None)))
    assert summary.fp8_share == 0
    assert "output in high precision" in str(summary)


@pytest.mark.parametrize("model", [nn.ReLU(), mlp("cpu")])
def test_an_unconverted_model(model):
    summary = torchfp8.summary(model)
    assert summary.fp8_share == 0
    assert all(record.reason == "not selected for conversion" for record in summary)
    assert f"0 of {len(summary)} converted" in str(summary)


def test_a_name_cannot_break_the_table():
    model = converted_copy(nn.ModuleDict({"two\nlines": nn.Linear(16, 16)}))
    assert len(str(torchfp8.summary(model)).splitlines()) == 3


def test_compiled_code_marks_a_site_as_it_is_traced_and_never_again():
    model, x = converted_copy(mlp("cpu")), torch.randn(4, 32)

    def run(x):
        return torch.utils.checkpoint.checkpoint(model[0], x, use_reentrant=False)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    compiled(x)
    assert [(model[i]._float8.traced, model[i]._float8.ran) for i in (0, 2)] == [
        (True, False),
        (False, False),
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        model[0](x)
        model[0]._float8.traced = False
        compiled(x)
    assert (model[0]._float8.traced, model[0]._float8.ran) == (False, True)


class Block(nn.Module):
    """As in timm's EVA-02, the branch that runs reads one layer's weight without calling it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj, self.calls = nn.Linear(16, 48), nn.Linear(48, 16), False

    def forward(self, x):
        return self.proj(self.qkv(x) if self.calls else nn.functional.linear(x, self.qkv.weight))


@pytest.mark.parametrize("compiled", ["not", "whole", "each block"])
def test_once_it_has_run_only_what_ran_counts(compiled):
    torch.compiler.reset()
    model, x = converted_copy(nn.Sequential(Block(), Block())), torch.randn(4, 16).requires_grad_()
    for module in {"not": [], "whole": [model], "each block": model}[compiled]:
        module.compile(backend="eager", fullgraph=True)
    with torchfp8.autocast(enabled=False):
        model(x)
    assert torchfp8.summary(model).fp8_share == 1
    assert {record.ran for record in torchfp8.summary(model)} == {None}
    model(x)
    summary = torchfp8.summary(model)
    assert [record.ran for record in summary] == [False, True] * 2
    assert str(summary).splitlines()[-2:] == [
        "Converted, but never ran in FP8: 0.qkv, 1.qkv",
        "4 of 4 converted; 50.0% of 3,072 matrix weights ran in FP8",
    ]


def test_a_graph_that_another_model_compiled_is_not_taken_for_idleness():
    torch.compiler.reset()
    for _ in range(2):
        model = converted_copy(nn.Sequential(Block(), nn.Linear(16, 16)))
        model[0].compile(backend="eager")
        model(torch.randn(4, 16))
    assert [record.ran for record in torchfp8.summary(model)] == [None, None, True]


def test_no_weight_leaves_the_share_by_its_name():
    model = converted_copy(nn.Sequential(nn.Linear(16, 16)))
    for name in ("token_mixer", "embed_projection", "unbiased"):
        setattr(model, name, nn.Parameter(torch.empty(16, 16)))
    assert torchfp8.summary(model).fp8_share == 0.25


class GeluMlp(nn.Sequential):
    pass


@pytest.mark.filterwarnings("ignore:fuse=True")
def test_what_was_fused_and_why_the_rest_was_not():
    norms = (nn.RMSNorm(32), nn.RMSNorm(32), nn.LayerNorm((2, 32)))
    model = nn.Sequential(*norms, GeluMlp(*mlp("cpu")))
    assert "used" not in str(torchfp8.summary(converted_copy(model)))
    summary = torchfp8.summary(converted_copy(model, fuse=True))
    assert [record.reason is None for record in summary.fusions] == [True, True, False, False]
    fused, norm, other = str(summary).splitlines()[-4:-1]
    assert fused == "Fused: 2 RMSNorm, such as 0"
    assert norm.startswith("Not fused: 1 LayerNorm, such as 2: it is not over one dimension")
    assert other.startswith("Not fused: 1 GeluMlp, such as 3: its arithmetic is not")
