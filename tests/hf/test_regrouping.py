"""Stored weights are split, joined and reordered as transformers' converters do it to values."""

import types

import pytest
import torch
from support import assert_identical

pytest.importorskip("transformers")
from transformers import core_model_loading as loading

from torchfp8._tensor.form import Form
from torchfp8._tensor.stored import store
from torchfp8.hf._formats import regrouped
from torchfp8.hf._layouts import BLOCK, MX, ROW, TENSOR
from torchfp8.hf._regrouping import regrouping_by

MODEL = types.SimpleNamespace(config=types.SimpleNamespace(num_attention_heads=2))
ROPE = loading.PermuteForRope(permute_layer_names=["q"])
WHOLE, HALVES = {"w": (256, 160)}, {"q": (128, 160), "v": (128, 160)}
STACK = {"w": (2, 256, 160)}
# The sources, the targets, the steps, and whether blocks of 128 rows stay whole.
CASES = {
    "split": (WHOLE, HALVES, [loading.Chunk(0)], True),
    "joined": (HALVES, WHOLE, [loading.Concatenate(0)], True),
    "rope": (WHOLE, HALVES, [loading.Chunk(0), ROPE], True),
    "interleaved": (WHOLE, HALVES, [loading.Interleave(0), loading.Chunk(0)], False),
    "stack": (STACK, {"x": STACK["w"]}, [loading.Interleave(1)], False),
}


def regrouping_of(sources, targets, steps):
    converter = loading.WeightConverter(list(sources), list(targets), steps)
    return regrouping_by(converter, MODEL, sources, targets)


def values(tensors):
    return {name: x.dequantize() for name, x in tensors.items()}


@pytest.mark.parametrize("scaling", [TENSOR, ROW, BLOCK, MX], ids=lambda x: x.text)
@pytest.mark.parametrize("case", CASES)
def test_values_move_as_transformers_moves_them_and_back(case, scaling):
    sources, targets, steps, keeps_blocks = CASES[case]
    stored = {}
    for name, shape in sources.items():
        sizes = torch.logspace(-2, 1, shape[-2])[:, None] * 5 ** len(stored)
        stored[name] = store(torch.randn(shape) * sizes, Form(scaling, shape))
    regrouping = regrouping_of(sources, targets, steps)
    result = regrouped(list(stored.values()), regrouping)
    if scaling is BLOCK and not keeps_blocks:
        assert result is None
        return
    expected = values(stored)
    for step in steps:
        expected = step.convert(expected, list(sources), list(targets), config=MODEL.config)
    assert_identical(values(result), expected)
    assert_identical(
        values(regrouped(list(result.values()), regrouping.reversed())), values(stored)
    )


def test_weights_that_are_not_stored_alike_are_left_to_transformers():
    regrouping, x = regrouping_of(*CASES["joined"][:3]), torch.randn(HALVES["q"])
    by_row, by_block = (store(x, Form(scaling, HALVES["q"])) for scaling in (ROW, BLOCK))
    assert regrouped([by_row, by_block], regrouping) is None
    assert regrouped([by_row, x], regrouping) is None


@pytest.mark.parametrize("step", [loading.Transpose(), loading.Interleave(1)])
def test_a_step_that_moves_columns_is_no_regrouping(step):
    assert regrouping_of({"w": (32, 32)}, {"x": (32, 32)}, [step]) is None
