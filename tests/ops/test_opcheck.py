"""torch.library.opcheck: schemas, Meta kernels and autograd are true to the real kernels."""

import pytest
import torch

from torchfp8 import Recipe

ops = torch.ops.torchfp8
TENSOR, ROW = "e5m2/0x0/none", "e4m3/1x0/pow2"
LINE, SQUARE, MX = "e4m3/1x128/pow2", "e4m3/128x128/pow2", "e4m3/1x32/e8m0"


def samples(device):
    """The name of an operator and its arguments, by a test's id."""

    def random(*shape, dtype=torch.float32, grad=False):
        return torch.rand(shape, device=device, dtype=dtype, requires_grad=grad)

    def fp8(rows, scaling):
        return *ops.quantize(random(rows, 150), scaling)[:2], scaling

    def layer():
        return random(2, 9, 40, grad=True), random(24, 40, grad=True), random(24, grad=True)

    x = random(3, 7, 150, dtype=torch.bfloat16)
    step, pending = random(4), random(4)
    yield "amax", "tensor", (x,)
    yield "amax", "tiles", (random(150, 21).t(), (1, 32))
    yield "scale", "", (random(5, 3).t(), ROW)
    yield "cast", "", (x, random(21), ROW)
    yield "quantize", "supplied", (x, TENSOR, ROW, random(), random(150), True, True)
    yield "quantize", "blockwise", (random(150, 21).t(), LINE, SQUARE)
    yield "quantize", "mxfp8", (x, MX, MX)
    yield "quantize", "empty", (random(0, 5), None, ROW)
    yield "scaled_mm", "bias", (*fp8(21, TENSOR), *fp8(5, ROW), (3, 7, 5), random(5), torch.float16)
    yield "scaled_mm", "blockwise", (*fp8(21, LINE), *fp8(5, SQUARE), (21, 5))
    yield "scaled_mm", "mxfp8", (*fp8(21, MX), *fp8(5, MX), (21, 5))
    for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"):
        yield "linear", recipe, (*layer(), recipe)
    yield "_linear", "delayed", (*layer(), Recipe.delayed().text, step, pending, False)
    yield "_cast_ahead", "", ([x], TENSOR, ROW, 0, None, None)
    yield "_stack_amax_candidates", "", ([x[0], x[1]],)
    yield "_stack_line_amax", "", ([x[0], x[1]],)
    yield "_stack_quantize", "", ([x[0], x[1]], TENSOR, ROW)
    yield "_scaled_addmm", "", (random(21, 21), *fp8(21, TENSOR), *fp8(21, TENSOR))
    labels = torch.arange(18, device=device).view(2, 9)
    yield "_linear_cross_entropy", "", (*layer()[:2], labels)
    yield "_amax_candidates", "", (x, step, 1)
    yield "_line_amax", "", (x,)
    yield "_transpose", "tensor", fp8(21, TENSOR)
    yield "_transpose", "squares", (*fp8(21, SQUARE), x)
    yield "_dequantize", "", (*fp8(21, MX), torch.bfloat16)
    yield "_round_weight", "first", (x[0], MX)
    yield "_round_weight", "amax", (x[0], TENSOR, None, torch.tensor(448.0, device=x.device))
    yield "_round_weight", "again", (random(150, 21).t(), TENSOR, fp8(21, TENSOR)[1])
    yield "_rounded", "", (x[0], ROW, None)
    yield "_cast_totals", "", (x[0], TENSOR, random())
    yield "_scale_spread", "", (x[0], (1, 32))
    sharding = (1, 42, 21, 2, 150), LINE, False
    payload = torch.cat(ops._to_payload(*fp8(21, LINE)[:2], *sharding))
    yield "_to_payload", "", (*fp8(21, LINE)[:2], *sharding)
    yield "_cut_payload", "", (fp8(42, LINE)[0], 1, *sharding)
    yield "_from_payloads", "", (payload.repeat(2, 1), None, *sharding)
    yield "_pad_codes", "", (x[0].byte(),)
    yield "_pack_scale", "", (random(21, 2), LINE)
    yield "_unpack_scale", "", (fp8(21, MX)[1], MX, 21, 150)
    yield "_advance_history", "", (random(5, 3), random(1), pending, False, 1.0)
    states = [random(5, 3), random(2, 3)], [random(1), random(1)], [pending, pending.clone()]
    yield "_advance_histories", "", (*states, False, 1.0, 2)
    yield "_record_amaxes", "", ([pending], [step], [random(2), None, random(6)])

    def experts():
        return random(9, 40, grad=True), random(3, 24, 40, grad=True), offsets

    # A cast of tokens has room that stays unwritten, so the layer's results stand in for it.
    offsets = torch.tensor([2, 2, 8], dtype=torch.int32, device=device)
    table, stack = ops._group_table(offsets, 9), random(3, 24, 40)
    tokens = *ops._grouped_quantize(random(9, 40), table, 3, ROW, None)[:2], ROW
    weights = *ops._grouped_quantize(stack, None, 3, ROW, None)[:2], ROW
    yield "grouped_linear", "rowwise", experts()
    yield "_grouped_linear", "mxfp8", (*experts(), "mxfp8")
    yield "_group_table", "", (offsets, 9)
    yield "_grouped_line_amax", "", (random(9, 40), table, 3)
    yield "_grouped_quantize", "", (stack, None, 3, MX, SQUARE)
    yield "_grouped_scaled_mm", "", (*tokens, *weights, table, (9, 24), torch.float16, True)
    yield "_grouped_mm", "", (random(9, 40), stack, table, 3)
    yield "_requantize", "", (*fp8(21, MX), (3, 7, 150), ROW, True)
    gate, extras = "silu limit=0.9 interleaved", (random(3, 48), random(9))
    yield "_gate_forward", "", (random(9, 48), *extras, table, 3, gate, True, None, None)
    saved = ops.quantize(random(9, 48), LINE)[:2]
    yield "_gate_backward", "", (random(9, 24), *saved, *extras, table, 3, gate, True, None, None)
    first, down = ((random(3, *x, grad=True), None, None) for x in ((48, 40), (40, 24)))
    extras = random(3, 48, grad=True), random(9, grad=True)
    yield "_experts", "", (experts()[0], offsets, "rowwise", *first, *down, gate, *extras)
    order = torch.tensor([4, 0, 3, 1, 5, 2], device=device)
    routing = order // 2, order.argsort().view(3, 2)
    yield "_sum_rows", "", (random(6, 40), routing[1])
    yield "_route_rows", "spread", (random(3, 40, grad=True), *routing, False)
    yield "_route_rows", "sum", (random(6, 40, grad=True), *routing, True)


CASES = [(name, variant) for name, variant, _ in samples("meta")]


@pytest.fixture(autouse=True)
def _allclose_takes_fp8(monkeypatch):
    """opcheck looks for writes to arguments with torch.allclose, which has no FP8 kernel."""
    allclose = torch.allclose

    def on_bytes(a, b, **options):
        if a.element_size() == 1:
            return torch.equal(a.view(torch.uint8), b.view(torch.uint8))
        return allclose(a, b, **options)

    monkeypatch.setattr(torch, "allclose", on_bytes)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
@pytest.mark.filterwarnings("ignore:torchfp8. (cuBLASLt|sm_)")
def test_opcheck(device, case):
    arguments = next(arguments for *key, arguments in samples(device) if tuple(key) == case)
    results = torch.library.opcheck(getattr(ops, case[0]).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_every_operator_has_a_sample():
    registered = torch._C._dispatch_get_all_op_names()
    names = {name.split("::")[1] for name in registered if name.startswith("torchfp8::")}
    # The producers' and the loss's own tests check theirs. The rest need ranks, and
    # tests/distributed compiles them.
    elsewhere = (
        "_norm",
        "_activation",
        "_block",
        "_rope",
        "_add_scaled_mm",
        "_loss_in_chunks",
        "_share_after_backward",
        "_write_stored",  # These two read values on the host, so nothing can trace them.
        "_came_from_fp8",
        "_grouped_scaled_mm.one_gemm",  # The default overload's kernel.
    )
    names = {name for name in names if not name.startswith(elsewhere)}
    assert names == {name for name, _ in CASES}
