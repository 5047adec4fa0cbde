"""linear_cross_entropy against F.linear and F.cross_entropy in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchfp8
from torchfp8 import Recipe, linear_cross_entropy
from torchfp8._native import _C

ops = torch.ops.torchfp8
PRESETS = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8", "delayed"]
FP8 = Recipe.preset("rowwise").output
# Each GEMM alone in FP8, since each needs its own corrections.
MIXED = [Recipe(FP8, None, None), Recipe(None, FP8, None), Recipe(None, None, FP8)]


def problem(device, tokens=(3, 25), classes=101, features=40, dtype=torch.float32):
    """Hidden, weight and bias, with the common parts that centring removes; then the labels."""
    hidden = torch.randn(*tokens, features) + torch.randn(features) / 2
    weight = (torch.randn(classes, features) + torch.randn(features) / 2) / features**0.5
    labels = torch.randint(classes, tokens)
    labels[..., ::7] = -100
    leaves = [x.to(device, dtype).requires_grad_() for x in (hidden, weight, torch.randn(classes))]
    return leaves, labels.to(device)


def unfused(hidden, weight, bias, labels, softcap=None, **options):
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), **options)


def fused(hidden, weight, bias, labels, **options):
    return linear_cross_entropy(hidden, weight, labels, bias=bias, **options)


def in_small_chunks(hidden, weight, bias, labels, recipe=None, **options):
    text = None if recipe is None else (Recipe.preset(recipe) if recipe in PRESETS else recipe).text
    return ops._linear_cross_entropy(hidden, weight, labels, bias, recipe=text, chunk=32, **options)


def results(function, leaves, labels, factor=1.0, **options):
    loss = function(*leaves, labels, **options)
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss * factor, wanted)]


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def worst_error(actual, expected):
    errors = torch.tensor([error(a, e) for a, e in zip(actual, expected, strict=True)])
    return errors.max().item()  # Python's max would drop a NaN.


@pytest.mark.parametrize("function", [fused, in_small_chunks])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)]
)
def test_high_precision_matches_torch(device, function, reduction, softcap, dtype, tolerance):
    leaves, labels = problem(device, dtype=dtype)
    options = {"factor": -3.0, "reduction": reduction, "softcap": softcap}
    actual = results(function, leaves, labels, **options)
    assert [x.dtype for x in actual] == [torch.float32, dtype, dtype, dtype]
    assert worst_error(actual, results(unfused, leaves, labels, **options)) < tolerance


@pytest.mark.parametrize("recipe", PRESETS + MIXED, ids=[*PRESETS, "output", "input", "weight"])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp8_is_close_to_torch(device, recipe, softcap, dtype):
    leaves, labels = problem(device, dtype=dtype)
    actual = results(in_small_chunks, leaves, labels, recipe=recipe, softcap=softcap)
    expected = results(unfused, leaves, labels, softcap=softcap)
    assert error(actual[0], expected[0]) < 3e-3
    assert 1e-3 < worst_error(actual[1:], expected[1:]) < 0.04


@pytest.mark.parametrize("recipe", [None, "tensorwise", "rowwise"])
def test_only_the_wanted_gradients_are_computed_and_they_stay_the_same(device, recipe):
    leaves, labels = problem(device)
    loss, *gradients = results(fused, leaves, labels, recipe=recipe)
    for index, expected in enumerate(gradients):
        some = [x.detach().requires_grad_(i == index) for i, x in enumerate(leaves)]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):  # noqa: B023
            assert worst_error(results(fused, some, labels, recipe=recipe), [loss, expected]) < 1e-6
        assert sum(x.numel() for x in saved) == expected.numel() + 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert error(fused(*leaves, labels, recipe=recipe), loss) < 1e-6


def test_a_tied_weight_strided_inputs_and_a_class_as_ignore_index(device):
    weight = torch.randn(24, 50, device=device).t().requires_grad_()
    tokens = torch.randint(50, (4, 12), device=device, dtype=torch.int32)
    tokens[:, 3] = 5

    def tied(loss):
        return lambda w, t: loss((F.embedding(t, w) / 8)[:, :-1], w, None, t[:, 1:], ignore_index=5)

    actual, expected = (results(tied(each), [weight], tokens) for each in (fused, unfused))
    assert worst_error(actual, expected) < 2e-6


@pytest.mark.parametrize("recipe", [None, "tensorwise", "blockwise"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_with_nothing_to_count_gradients_are_zero_as_in_torch(device, recipe, tokens):
    leaves, labels = problem(device, tokens=(tokens,))
    labels.fill_(-100)
    for reduction in ("mean", "sum"):
        actual = results(fused, leaves, labels, reduction=reduction, recipe=recipe)
        expected = results(unfused, leaves, labels, reduction=reduction)
        torch.testing.assert_close(actual, expected, check_dtype=False, equal_nan=True)


@pytest.mark.parametrize(("recipe", "tolerance"), [(None, 2e-3), ("rowwise", 0.04)])
def test_a_loss_scale_reaches_probabilities_that_fp16_cannot_hold(device, recipe, tolerance):
    (hidden, weight, bias), labels = problem(device)
    bias = torch.where(torch.arange(len(bias), device=device) < 50, 0.0, -12.0)
    leaves, labels = [hidden, weight, bias], labels.clamp_max(49)
    with torch.autocast(device, torch.float16):
        _, _, actual = results(fused, leaves, labels, factor=2.0**16, recipe=recipe)
    _, _, expected = results(unfused, leaves, labels, factor=2.0**16)
    assert actual.dtype == torch.float32
    assert error(actual[50:], expected[50:]) < 2 * tolerance


@pytest.mark.parametrize("recipe", [None, "tensorwise", "rowwise"])
def test_an_overflow_shows_in_the_loss_and_the_gradients(device, recipe):
    leaves, labels = problem(device)
    leaves[0].data[0, 1, 0] = float("inf")
    assert not any(x.isfinite().all() for x in results(fused, leaves, labels, recipe=recipe))


def test_centring_removes_the_error_of_a_common_row_and_a_common_token(device):
    (hidden, weight, _), labels = problem(device, tokens=(128,), classes=512, features=64)
    common = 8 * torch.randn(2, 64, device=device)
    leaves = [hidden + common[0], weight / 4 + common[1] / 32, None]

    def uncentred(hidden, weight, bias, labels):
        return F.cross_entropy(ops.linear(hidden, weight, bias, "tensorwise"), labels)

    expected = results(unfused, leaves, labels)
    assert worst_error(results(uncentred, leaves, labels), expected) > 0.15
    assert worst_error(results(fused, leaves, labels, recipe="tensorwise"), expected) < 0.03


def test_the_label_does_not_flush_the_other_probabilities(device):
    """They are 1/300,000 each, which e4m3 would round to zero beside the label's -1."""
    signs = torch.tensor([1.0, -1.0], device=device).repeat_interleave(300_000)
    weight = F.pad(signs[:, None], (0, 15))
    weight[0] = 0
    hidden = torch.zeros(1, 16, device=device, requires_grad=True)
    leaves, labels = [hidden, weight, 10 * signs], torch.zeros(1, dtype=torch.long, device=device)
    actual = results(fused, leaves, labels, recipe="rowwise")
    assert worst_error(actual, results(unfused, leaves, labels)) < 0.07


@pytest.mark.parametrize("recipe", ["rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_token_does_not_depend_on_its_batch(device, recipe, softcap):
    (hidden, *head), labels = problem(device, tokens=(40,))
    options = {"recipe": recipe, "softcap": softcap, "reduction": "sum"}
    changed = torch.cat([hidden[:8], 50 * hidden[8:] + 9])
    first, second = (results(fused, [x, *head], labels, **options) for x in (hidden, changed))
    assert torch.equal(first[1][:8], second[1][:8])
    labels[8:] = -100
    assert fused(hidden, *head, labels, **options) == fused(changed, *head, labels, **options)


@pytest.mark.parametrize("recipe", [None, "tensorwise"])
def test_no_allocation_holds_all_the_logits(recipe):
    leaves, labels = problem("cpu", tokens=(1024,), classes=16384, features=16)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        results(fused, leaves, labels, recipe=recipe)
    events = profile.profiler.kineto_results.events()
    largest = max(event.nbytes() for event in events if event.name() == "[memory]")
    assert largest == 256 * 16384 * 4


@pytest.mark.parametrize("recipe", [None, "tensorwise", "rowwise"])
def test_one_graph_serves_every_token_count(device, recipe):
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 200, 530):  # On a CPU, the last takes three chunks.
            leaves, labels = problem(device, tokens=(tokens,), classes=16400, features=16)
            actual = results(compiled, leaves, labels, recipe=recipe)
            assert worst_error(actual, results(fused, leaves, labels, recipe=recipe)) < 1e-3


def test_compiled_gradients_keep_their_dtype(device):
    leaves, labels = problem(device, dtype=torch.bfloat16)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    options = {"recipe": "blockwise", "softcap": 3.0}
    torch.testing.assert_close(*(results(f, leaves, labels, **options) for f in (compiled, fused)))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_later_chunks_add_the_weights_gradient_in_their_gemm(device, recipe):
    leaves, labels = problem(device, features=48, dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        in_small_chunks(*leaves, labels, recipe)
    shapes = ([[101, 48]], [[112, 48]])  # The weight's, and that with padded rows.
    names = [event.name for event in profile.events() if event.input_shapes[:1] in shapes]
    assert names.count("torchfp8::_add_scaled_mm") == 2
    gemm = Recipe.preset(recipe).grad_weight
    is_one_gemm = _C.route(device, gemm.a.text, gemm.b.text) in ("CPU", "cuBLASLt")
    assert ("aten::add_" not in names) == is_one_gemm


def test_the_chunk_loop_passes_opcheck(device):
    leaves, labels = problem(device, tokens=(9,))
    arguments = [*(x.detach() for x in leaves), labels, [None] * 4, None, None, None]
    options = [-100, 0.0, "high;high;high", torch.float32, [True, False, True], 4]
    torch.library.opcheck(ops._loss_in_chunks.default, (*arguments, *options))


def test_selective_checkpointing_and_a_second_backward_change_nothing(device):
    leaves, labels = problem(device)
    expected = results(fused, leaves, labels, recipe="rowwise")

    def saving_gemms():
        return create_selective_checkpoint_contexts(
            [ops.scaled_mm.default, torch.ops.aten.mm.default]
        )

    options = {"use_reentrant": False, "context_fn": saving_gemms, "recipe": "rowwise"}
    actual = results(lambda *x: checkpoint(fused, *x, **options), leaves, labels)
    torch.testing.assert_close(actual, expected)
    loss = fused(*leaves, labels, recipe="rowwise")
    for _ in range(2):
        again = torch.autograd.grad(loss, leaves, retain_graph=True)
        torch.testing.assert_close(list(again), expected[1:])


def test_a_quantized_weight_counts_as_its_values(device):
    (hidden, weight, _), labels = problem(device)
    stored = torchfp8.quantize(weight.detach())
    actual = results(fused, [hidden, stored, None], labels)
    assert worst_error(actual, results(unfused, [hidden, stored.dequantize(), None], labels)) < 2e-6


@pytest.mark.parametrize("label", [101, -1, 2**32])
@pytest.mark.parametrize("recipe", [None, "tensorwise"])
def test_a_label_out_of_range_is_an_error(label, recipe):
    leaves, labels = problem("cpu")
    labels[-1, -1] = label
    with pytest.raises(IndexError, match=f"a label is {label}, and the weight has 101 rows"):
        fused(*leaves, labels, recipe=recipe)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"reduction": "none"}, "Use 'mean' or 'sum'"),
        (lambda a: {"softcap": 0.0}, "positive, finite"),
        (lambda a: {"softcap": float("inf")}, "positive, finite"),
        (lambda a: {"recipe": "fp8"}, "unknown recipe"),
        (lambda a: {"labels": a["labels"].float()}, "int64 or int32"),
        (lambda a: {"labels": a["labels"].t()}, r"one label for each token: \[3, 25\]"),
        (lambda a: {"labels": a["labels"][0]}, "one label for each token"),
        (lambda a: {"weight": a["weight"].t()}, "last dimension must be 101"),
        (lambda a: {"weight": a["weight"][:0], "bias": None}, "no rows"),
        (lambda a: {"weight": a["weight"].half()}, "same dtype"),
        (lambda a: {"bias": a["bias"][1:]}, "It needs 101"),
    ],
)
def test_bad_arguments_name_the_fix(device, change, message):
    leaves, labels = problem(device)
    arguments = dict(zip(("hidden", "weight", "bias"), leaves, strict=True), labels=labels)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        linear_cross_entropy(**arguments | change(arguments))


def test_double_backward_is_refused(device):
    leaves, labels = problem(device)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(fused(*leaves, labels), leaves, create_graph=True)
