"""grouped_linear: each group's result is the dense layer's on that group alone."""

import itertools

import pytest
import torch
from support import OperatorLog, assert_identical, gemm_tolerance, relative_error
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchfp8
from torchfp8 import Recipe
from torchfp8._native import _C
from torchfp8._nn.grouped import Stack, project_groups

RECIPES = ["rowwise", "tensorwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")


def problem(device, sizes, spare=0, k=40, n=24, dtype=torch.float32):
    """Each group has its own magnitude, so that a scale that spans two shows."""
    factors = 32.0 ** (torch.arange(len(sizes) + 1) % 3 - 1)
    of_rows = factors.repeat_interleave(torch.tensor([*sizes, spare])).unsqueeze(1)
    x, grad = (torch.randn(len(of_rows), width) * of_rows for width in (k, n))
    weight = torch.randn(len(sizes), n, k) * factors[1:, None, None]
    x, weight, grad = (each.to(device, dtype) for each in (x, weight, grad))
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    return x.requires_grad_(), weight.requires_grad_(), offsets, grad


def step(x, weight, offsets, grad, recipe="rowwise", layer=torchfp8.grouped_linear):
    output = layer(x, weight, offsets, recipe)
    return output.detach(), *torch.autograd.grad(output, (x, weight), grad)


def check_against_dense(x, weight, offsets, grad, recipe):
    output, grad_x, grad_weight = step(x, weight, offsets, grad, recipe)
    ends = offsets.tolist()
    # A GPU's grouped GEMM gives bf16.
    is_exact = x.dtype == torch.float32 and x.is_cpu
    tolerance = gemm_tolerance("cpu") if is_exact else 2**-7
    for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
        if begin == end:
            assert not grad_weight[group].any()
            continue
        own, matrix = (each.detach().requires_grad_() for each in (x[begin:end], weight[group]))
        dense = torch.ops.torchfp8.linear(own, matrix, None, recipe)
        expected = dense, *torch.autograd.grad(dense, (own, matrix), grad[begin:end])
        actual = output[begin:end], grad_x[begin:end], grad_weight[group]
        assert max(map(relative_error, actual, expected)) <= tolerance
    assert not output[ends[-1] :].any()
    assert not grad_x[ends[-1] :].any()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("sizes", "spare"),
    [((0, 1, 197, 0, 128), 5), ((0, 300, 0), 0), ((0, 0), 0), ((0, 0), 9), ((7,), 0)],
)
def test_each_group_equals_the_dense_layer(device, recipe, sizes, spare):
    check_against_dense(*problem(device, sizes, spare, k=150, n=131), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_transposed_weights_and_strided_inputs(device, recipe, dtype):
    x, weight, offsets, grad = problem(device, (33, 0, 5), 2, dtype=dtype)
    x, weight = x.detach().t().contiguous().t() / 32, weight.detach().mT.contiguous().mT / 32
    arguments = x.requires_grad_(), weight.requires_grad_(), offsets.repeat_interleave(2)[::2], grad
    check_against_dense(*arguments, recipe)
    assert step(*arguments, recipe)[2].stride() == weight.stride()


def test_a_recipe_may_be_all_high_precision(device):
    x, weight, offsets, grad = problem(device, (3, 0, 5), 2)
    output, grad_x, _ = step(x, weight, offsets, grad, Recipe(None, None, None))
    torch.testing.assert_close(output[3:8], x[3:8] @ weight[2].T, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(grad_x[:3], grad[:3] @ weight[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("k", "n"), [(0, 8), (8, 0)])
def test_a_side_may_be_empty(device, k, n):
    x, weight, offsets, grad = problem(device, (3, 2), k=k, n=n)
    assert_identical(
        step(x, weight, offsets, grad), tuple(map(torch.zeros_like, (grad, x, weight)))
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_nan_stays_in_its_group(device, recipe):
    x, weight, offsets, grad = problem(device, (5, 5, 0, 5), 3)
    clean = step(x, weight, offsets, grad, recipe)
    with torch.no_grad():
        x[5], x[15:], grad[15:], weight[2] = torch.nan, torch.nan, torch.nan, torch.nan
    output, grad_x, grad_weight = step(x, weight, offsets, grad, recipe)
    others = [*range(5), *range(10, 18)]
    assert output[5].isnan().all()
    assert_identical((output[others], grad_x[others]), (clean[0][others], clean[1][others]))
    assert_identical(grad_weight[[0, 2, 3]], clean[2][[0, 2, 3]])


@pytest.mark.parametrize(
    ("ends", "first"), [((5, 3, 9), 1), ((-1, 3, 9), 0), ((3, 5, 10), 2), ((2**31 - 1,) * 3, 0)]
)
def test_bad_offsets_raise_or_give_nan(device, ends, first):
    x, weight, _, _ = problem(device, (3, 3, 3))
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    # No GPU has a grouped GEMM for tensorwise, so the host reads its offsets.
    with pytest.raises(ValueError, match=rf"offsets\[{first}\] is negative"):
        torchfp8.grouped_linear(x, weight, offsets, "tensorwise")
    if torchfp8._C.grouped_route(device, *["e4m3/1x0/pow2"] * 2, 3, 40) == "grouped GEMM":
        assert torchfp8.grouped_linear(x, weight, offsets).isnan().all()


def test_bad_arguments_name_the_fix(device):
    x, weight, offsets, _ = problem(device, (3, 3))
    for error, message, arguments in [
        (TypeError, "dtype=torch.int32", (x, weight, offsets.long())),
        (TypeError, "offsets is a list", (x, weight, [3, 6])),
        (RuntimeError, "no leading zero", (x, weight, offsets.repeat(2)[:3])),
        (RuntimeError, r"pass weight\.mT", (x, weight.mT, offsets)),
        (ValueError, "They need the shapes", (x[None], weight, offsets)),
        (RuntimeError, "one group at least", (x, weight[:0], offsets[:0])),
        (RuntimeError, "same dtype", (x.bfloat16(), weight, offsets)),
        (RuntimeError, "one device", (x, weight, offsets.to("meta"))),
        (ValueError, "no amax history", (x, weight, offsets, "delayed")),
    ]:
        with pytest.raises(error, match=message):
            torchfp8.grouped_linear(*arguments)


def saved_for_backward(x, weight, offsets):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torchfp8.grouped_linear(x, weight, offsets)
    return [each for each in saved if each is not weight]


def test_backward_keeps_one_fp8_copy_of_the_input(device):
    x, weight, offsets, _ = problem(device, (1000, 0, 1048), k=64, dtype=torch.bfloat16)
    saved = saved_for_backward(x, weight, offsets)
    assert max(saved, key=torch.numel).dtype == torch.float8_e4m3fn
    assert x.numel() < sum(each.nbytes for each in saved) < 1.06 * x.numel()
    assert (
        sum(t.nbytes for t in saved_for_backward(x, weight.detach(), offsets) if t.dim() < 3) < 999
    )


def test_memory_grows_as_the_job_does():
    def kept(experts, tokens):
        x = torch.empty(tokens, 256, device="meta", requires_grad=True)
        weight = torch.empty(experts, 64, 256, device="meta", requires_grad=True)
        offsets = torch.empty(experts, dtype=torch.int32, device="meta")
        return sum(each.nbytes for each in saved_for_backward(x, weight, offsets))

    assert max(kept(80, 4096), kept(8, 40960), kept(80, 40960)) <= 10 * kept(8, 4096)


def test_the_operators_do_not_depend_on_the_experts(device):
    logs = []
    for experts in (8, 128):
        arguments = problem(device, (1,) * experts, k=16, n=16)
        with OperatorLog() as log:
            step(*arguments)
        logs.append(log.names)
    assert logs[0] == logs[1]
    assert logs[0].count("torchfp8._grouped_scaled_mm") == 3


def test_autocast_inference_mode_and_sums(device):
    x, weight, offsets, _ = problem(device, (3, 0, 5))
    with torch.autocast(device, torch.bfloat16):
        output = torchfp8.grouped_linear(x.bfloat16(), weight, offsets)
        with torch.inference_mode():
            assert_identical(torchfp8.grouped_linear(x.bfloat16(), weight, offsets), output)
    assert output.dtype == torch.bfloat16
    by_ones = torch.autograd.grad(output, weight, torch.ones_like(output), retain_graph=True)
    assert_identical(torch.autograd.grad(output.mul_(1).sum(), weight), by_ones)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, reentrant):
    x, weight, offsets, grad = problem(device, (3, 0, 5), 1)
    checkpoint(torchfp8.grouped_linear, x, weight, offsets, use_reentrant=reentrant).backward(grad)
    assert_identical((x.grad, weight.grad), step(x, weight, offsets, grad)[1:])


@pytest.mark.parametrize(("kept", "products"), [([torch.ops.aten._grouped_mm.default], 2), ([], 3)])
def test_a_policy_that_keeps_torchs_grouped_gemm_keeps_ours(device, kept, products):
    x, weight, offsets, grad = problem(device, (3, 0, 5), 1)
    output = checkpoint(
        lambda x: torchfp8.grouped_linear(x, weight, offsets).sin(),
        x,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts(kept),
    )
    with OperatorLog() as log:
        output.backward(grad)
    assert log.names.count("torchfp8._grouped_scaled_mm") == products


def test_one_graph_serves_any_routing_and_any_number_of_rows(device):
    torch.compiler.reset()
    layer = torch.compile(torchfp8.grouped_linear, backend="aot_eager", fullgraph=True)
    for turn, sizes in enumerate([(3, 0, 50), (53, 0, 0), (0, 0, 7), (200, 1, 130)]):
        arguments = problem(device, sizes, 3)
        torch._dynamo.mark_dynamic(arguments[0], 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_identical(step(*arguments, layer=layer), step(*arguments))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_graph_marks_the_products_that_read_the_table_on_the_host(device, recipe):
    x, weight, offsets, grad = problem(device, (3, 0, 5), k=32, n=32)
    graph = make_fx(lambda *each: step(*each, recipe), tracing_mode="fake")(
        x, weight, offsets, grad
    )
    products = [node for node in graph.graph.nodes if "_mm" in str(node.target)]
    gemms = [
        getattr(Recipe.preset(recipe), name) for name in ("output", "grad_input", "grad_weight")
    ]
    routes = [gemm and _C.grouped_route(device, gemm.a.text, gemm.b.text, 3, 32) for gemm in gemms]
    unsafe = [torch.Tag.cudagraph_unsafe in node.target.tags for node in products]
    assert unsafe == [route != "grouped GEMM" for route in routes]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("k", "n"), [(2048, 768), (768, 2048)])
def test_widths_at_which_torchs_grouped_gemm_would_spill(device, k, n, transposed):
    x, weight, offsets, grad = problem(device, (200, 0, 330), k=k, n=n)
    weight = weight.detach().mT.contiguous().mT.requires_grad_() if transposed else weight
    check_against_dense(x, weight, offsets, grad, "rowwise")


def test_in_high_precision_an_idle_experts_gradient_is_cleared(device, monkeypatch):
    """Blackwell's kernel leaves it as the allocator gave it."""
    grouped_mm = torch.nn.functional.grouped_mm

    def on_blackwell(x, weight, offs):
        weight.register_hook(lambda grad: grad.index_fill(0, offs.new_ones(1).long(), torch.nan))
        return grouped_mm(x, weight, offs=offs)

    arguments = problem(device, (8, 0, 16), dtype=torch.bfloat16)
    expected = step(*arguments, Recipe(None, None, None))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", on_blackwell)
    actual = step(*arguments, layer=lambda x, w, ends, _: project_groups(Stack(None, w), x, ends))
    torch.testing.assert_close(actual, expected)
