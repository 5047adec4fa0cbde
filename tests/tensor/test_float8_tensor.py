import copy
import io
import pickle
import random
from contextlib import nullcontext

import pytest
import reference
import torch
import torch.distributed as dist
from seeded_inputs import DTYPES, FORMATS, ROUNDINGS, TILES, random_tensors, text_of
from support import OperatorLog, assert_identical, codes_of, gemm_tolerance, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from torchfp8 import Float8Tensor, Scaling, quantize, scaled_mm

EVERY_TILE = [*TILES, (0, 1), (32, 1), (128, 1)]
TENSOR, ROW, MX = Scaling(), Scaling(tile=(1, 0)), Scaling(tile=(1, 32), rounding="e8m0")
SQUARE = Scaling(tile=(128, 128), rounding="pow2")
some_scalings = pytest.mark.parametrize("scaling", [TENSOR, ROW, MX, SQUARE], ids=text_of)
both_modes = pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
compiles = pytest.mark.usefixtures("fresh_compiler")
pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")


def varied(*shape, device):
    """No two tiles have the same scale."""
    return torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(2).exp2()


def assert_same_tensor(actual, expected):
    assert type(actual) is Float8Tensor
    assert (actual.scaling, actual.dtype) == (expected.scaling, expected.dtype)
    assert_identical(actual.dequantize(), expected.dequantize())


@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_the_value_is_qdata_times_scale(device, tile):
    rng = random.Random(f"tensor {tile}")
    for x in random_tensors(rng, device):
        scaling = Scaling(rng.choice(FORMATS), tile, rng.choice(ROUNDINGS))
        codes, scale = reference.quantize(reference.as_matrix(x), scaling)
        q = quantize(x, scaling)
        assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
        assert_identical(codes_of(q.qdata), codes.view(x.shape))
        assert_identical(q.scale.cpu().float().reshape(scale.shape), scale)
        values = reference.round_trip(x, scaling).float()
        assert_identical(q.dequantize().cpu(), values.to(x.dtype))
        assert_identical(q.dequantize(torch.float32).cpu(), values)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (2, 0, 40)], ids=str)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_scalars_and_empty_tensors(device, tile, shape):
    x = torch.full(shape, 3.0, device=device)
    assert_identical(quantize(x, Scaling(tile=tile, rounding="e8m0")).dequantize(), x)


ROWS = {(0, 0), (1, 0), (1, 32), (1, 128)}
ALL = set(EVERY_TILE)
# A function of a [256, 288] tensor, and the tiles for which it must stay FP8.
VIEWS = {
    "t": (lambda x: x.t(), ALL),
    "mT twice": (lambda x: x.mT.mT, ALL),
    "detach": (lambda x: x.detach(), ALL),
    "clone": (lambda x: x.clone(), ALL),
    "contiguous": (lambda x: x.t().contiguous(), ALL),
    "leading dimensions": (lambda x: x.reshape(4, 64, 288), ALL),
    "unsqueeze": (lambda x: x[None].squeeze(0).unsqueeze(1), ALL),
    "whole tiles": (lambda x: x[128:, 128:-5], ALL),
    "whole tiles from the end": (lambda x: x[-128:, -160:999], ALL),
    "nothing": (lambda x: x[:0], ALL),
    "chunk": (lambda x: x.chunk(2)[1], ALL),
    "split": (lambda x: x.split([128, 160], -1)[1], ALL),
    "some rows": (lambda x: x[3:200:2], ROWS | {(0, 1)}),
    "one row": (lambda x: x[-7], ROWS | {(0, 1)}),
    "unbind": (lambda x: x.reshape(2, 128, 288).unbind()[1], ROWS | {(0, 1)}),
    "a middle slice": (lambda x: x.reshape(2, 128, 288)[:, :5], ROWS | {(0, 1)}),
    "some columns": (lambda x: x[:, 5:77:3], {(0, 0), (1, 0), (0, 1), (32, 1), (128, 1)}),
    "leading transpose": (lambda x: x.reshape(4, 64, 288).transpose(0, 1), {(0, 0)}),
    "one column": (lambda x: x[:, 9], {(0, 0)}),
    "flatten": (lambda x: x.flatten(), {(0, 0)}),
    "permute": (lambda x: x.reshape(4, 64, 288).permute(2, 0, 1), {(0, 0)}),
    "expand": (lambda x: x.expand(2, -1, -1), {(0, 0)}),
    "as_strided": (lambda x: x.as_strided((2, 2), (1, 3)), set()),
    "unfold": (lambda x: x.unfold(1, 5, 7), set()),
    "a view of such a view": (lambda x: x.unfold(1, 5, 7)[3].t(), set()),
    "unsafe_split": (lambda x: x.unsafe_split(5)[1], set()),
    "diagonal": (lambda x: x.diagonal(), {(0, 0)}),
}


@both_modes
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_lossless_views_stay_fp8_and_the_rest_keep_the_values(device, tile, mode):
    with mode():
        q = quantize(varied(256, 288, device=device), Scaling(tile=tile, rounding="e8m0"))
        for name, (view, stays) in VIEWS.items():
            result = view(q)
            assert isinstance(result, Float8Tensor) == (tile in stays), name
            assert torch.equal(result, view(q.dequantize())), name
            assert torch.equal(result.dequantize(), view(q.dequantize())), name


@pytest.mark.parametrize("used", [nullcontext, torch.no_grad, torch.inference_mode])
@both_modes
@pytest.mark.parametrize("scaling", [TENSOR, ROW, SQUARE], ids=text_of)
def test_every_view_reads_and_refuses_writes_in_every_mode(device, scaling, mode, used):
    with mode():
        q = quantize(varied(256, 288, device=device), scaling)
    with used():
        for name, (view, _) in VIEWS.items():
            assert torch.equal(view(q), view(q.dequantize())), name
            with pytest.raises(RuntimeError, match="read-only"):
                view(q).zero_()


def test_a_view_that_dequantizes_acts_as_its_values(device):
    x = varied(5, 40, device=device).requires_grad_()
    q = quantize(x, ROW)
    view, values = q.view(-1)[7:], q.dequantize().view(-1)[7:]
    assert_identical(*(torch.autograd.grad(each.square().sum(), x) for each in (view, values)))
    assert view.tolist() == values.tolist()
    for duplicate in (through_torch_save, copy.deepcopy, torch.clone):
        assert_identical(duplicate(view.detach()).add_(1), values.detach() + 1)
    assert torch.equal(view, values)


@some_scalings
def test_a_view_shares_the_data(device, scaling):
    q = quantize(varied(200, 64, device=device), scaling)
    assert q.t()[:, 128:].qdata.data_ptr() == q.qdata[128].data_ptr()


READS = {
    "add": lambda x: x + x,
    "sum": lambda x: x.sum(0),
    "gelu": functional.gelu,
    "cat": lambda x: torch.cat([x, x]),
    "index": lambda x: x[[2, 0]],
    "compare": lambda x: x > 0,
    "double": lambda x: x.double(),
    "integers": lambda x: x.long(),
    "copy out": lambda x: torch.empty(x.shape, device=x.device).copy_(x),
    "zeros_like": torch.zeros_like,
    "an ordinary partner": lambda x: x @ torch.ones(x.shape[1], 3, device=x.device),
    "a copy of a view": lambda x: x.as_strided((2, 2), (1, 3)).clone(),
    "a copying reshape": lambda x: x.t().reshape(-1) * 1,
    "item": lambda x: torch.tensor(x[1, 2].item()),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "format": lambda x: torch.tensor(float(f"{x[1, 2]:.3e}")),
}


@both_modes
@some_scalings
def test_other_reads_dequantize(device, scaling, mode):
    with mode():
        q = quantize(varied(5, 40, device=device), scaling)
        for name, read in READS.items():
            assert type(read(q)) is torch.Tensor, name
            assert torch.equal(read(q), read(q.dequantize())), name


@some_scalings
def test_writes_are_refused(device, scaling):
    q = quantize(varied(5, 40, device=device), scaling)
    before = q.dequantize()
    for write in (
        lambda: q.mul_(2),
        lambda: q.copy_(before),
        lambda: q.__setitem__((slice(None), 3), 0),
        lambda: torch.neg(before, out=q),
        lambda: torch._foreach_zero_([q]),
        lambda: q.data.zero_(),
        lambda: setattr(q, "data", quantize(before * 2, scaling)),
        lambda: q.view(-1).__setitem__(3, 0),
        lambda: q.view(torch.int32).bitwise_not_(),
        lambda: functional.batch_norm(before, q[0], q[1], training=True),
    ):
        with pytest.raises(RuntimeError, match=r"read-only.*dequantize"):
            write()
    q.dequantize().zero_()
    assert_identical(q.dequantize(), before)


def test_a_collective_does_not_write_into_a_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    q, gathered = quantize(varied(5, 40, device="cpu")), torch.empty(5, 40)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        dist.all_gather_into_tensor(gathered, q)
        assert_identical(gathered, q.dequantize())
        for write in (dist.all_reduce, lambda q: dist.all_gather_into_tensor(q, gathered)):
            with pytest.raises(RuntimeError, match="read-only"):
                write(q)
    finally:
        dist.destroy_process_group()


def test_an_array_of_it_is_read_only():
    q = quantize(varied(5, 40, device="cpu"))
    assert q.numpy().tolist() == q.tolist()
    with pytest.raises(ValueError, match="read-only"):
        q.numpy()[0] = 0


@pytest.mark.parametrize("view", [lambda q: q, lambda q: q.view(-1)], ids=["fp8", "dequantized"])
def test_no_way_leads_to_the_null_storage(view):
    q = view(quantize(varied(5, 40, device="cpu"), ROW))
    for reach in (
        torch.from_dlpack,
        torch.to_dlpack,
        lambda q: q.apply_(abs),
        lambda q: q.untyped_storage().clone(),
        lambda q: q.untyped_storage().tolist(),
        lambda q: q.untyped_storage().fill_(0),
        lambda q: q.untyped_storage().share_memory_(),
        lambda q: torch.empty(0).set_(q.untyped_storage()).sum(),
    ):
        with pytest.raises(RuntimeError, match=r"no memory to share.*dequantize"):
            reach(q)
    assert not hasattr(q, "__cuda_array_interface__")
    values = q.dequantize()
    assert not q.is_shared()
    assert q.share_memory_().is_shared()
    assert torch.equal(q, values)


def test_a_parameter_moves_with_its_module(device):
    q, layer = quantize(varied(5, 40, device="cpu"), ROW), torch.nn.Linear(40, 5)
    layer.weight = torch.nn.Parameter(q, requires_grad=False)
    moved = copy.deepcopy(layer).share_memory().to(device, torch.bfloat16)
    assert_same_tensor(moved.weight.data, q.to(device, torch.bfloat16))


def operand_values(data, scale, text):
    return torch.ops.torchfp8._dequantize(data, scale, text, torch.float32)


@pytest.mark.parametrize("shape", [(256, 128), (3, 50, 130)], ids=str)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_the_quantize_operator_gives_the_bytes_that_it_holds(device, tile, shape):
    x, scaling = varied(*shape, device=device), Scaling(tile=tile, rounding="e8m0")
    q, turned = quantize(x, scaling), Scaling(tile=tile[::-1], rounding="e8m0")
    texts = [each.text if each.tile in TILES else None for each in (scaling, turned)]
    with OperatorLog() as log:
        actual = torch.ops.torchfp8.quantize(q, *texts)
    assert not {"torchfp8._dequantize", "torchfp8.quantize"} & set(log.names)
    expected = torch.ops.torchfp8.quantize(x, *texts)
    layouts = [
        [each if each is None else (each.shape, each.stride(), each.dtype) for each in results]
        for results in (actual, expected)
    ]
    assert layouts[0] == layouts[1]
    for first, text in zip((0, 2), texts, strict=True):
        if text is not None:
            assert_identical(codes_of(actual[first]), codes_of(expected[first]))
            assert_identical(*(operand_values(*r[first:][:2], text) for r in (actual, expected)))
    if shape == (256, 128) and texts[0]:
        assert actual[0].data_ptr() == q.qdata.data_ptr()


def test_the_quantize_operator_casts_the_values_for_anything_else(device):
    q, operator = quantize(varied(20, 40, device=device), ROW), torch.ops.torchfp8.quantize
    amax = torch.full((20,), 1e3, device=device)
    for arguments in (
        (TENSOR.text,),
        (ROW.text, None, amax),
        (ROW.text, None, None, None, True, True),
        (ROW.text, ROW.text),
    ):
        pairs = zip(operator(q, *arguments), operator(q.dequantize(), *arguments), strict=True)
        for index, (actual, expected) in enumerate(pairs):
            if expected is None:
                assert actual is None
            elif index in (0, 2):
                assert_identical(codes_of(actual), codes_of(expected))
            else:
                torch.testing.assert_close(actual[:20], expected[:20])


PRODUCTS = {
    "mm": lambda a, w, bias: torch.mm(a, w.t()),
    "matmul": lambda a, w, bias: a.view(3, 7, -1) @ w.T,
    "addmm": lambda a, w, bias: torch.addmm(bias, a, w.t()),
    "weighted addmm": lambda a, w, bias: torch.addmm(bias[None], a, w.t(), beta=2, alpha=0.5),
    "linear": functional.linear,
    "linear of a batch": lambda a, w, bias: functional.linear(a.view(3, 7, -1), w, bias),
    "linear of a vector": lambda a, w, bias: functional.linear(a[:1].squeeze(0), w),
}


@both_modes
@some_scalings
def test_products_reach_scaled_mm(device, scaling, mode):
    with mode():
        a, w = (quantize(varied(rows, 150, device=device), scaling) for rows in (21, 9))
        bias = torch.randn(9, device=device)
        for name, multiply in PRODUCTS.items():
            with OperatorLog() as log:
                actual = multiply(a, w, bias)
            assert log.names.count("torchfp8.scaled_mm") == 1, name
            assert "torchfp8._dequantize" not in log.names, name
            expected = multiply(a.dequantize(), w.dequantize(), bias)
            assert relative_error(actual, expected) < gemm_tolerance(device), name


def test_a_product_under_torch_autocast_stays_fp8(device):
    a = quantize(varied(21, 40, device=device))
    with torch.autocast(device, torch.bfloat16), OperatorLog() as log:
        actual = functional.linear(a, a)
    assert "torchfp8._dequantize" not in log.names
    assert_identical(actual, scaled_mm(a, a, out_dtype=torch.bfloat16))


def test_a_product_across_the_tiles_warns(device):
    a = quantize(varied(8, 8, device=device), ROW)
    with pytest.warns(UserWarning, match=r"\(1, 0\) and \(1, 0\) runs in high precision"):
        assert_identical(a @ a, a.dequantize() @ a.dequantize())


@some_scalings
def test_gradients_pass_straight_through(device, scaling):
    x, w = (varied(rows, 40, device=device).requires_grad_() for rows in (6, 9))
    qx, qw = quantize(x, scaling), quantize(w, scaling)
    functional.linear(qx.view(2, 3, 40)[1], qw).sum().backward()
    torch.testing.assert_close(x.grad[3:], qw.dequantize().sum(0).expand(3, 40))
    assert not x.grad[:3].any()
    torch.testing.assert_close(w.grad, qx.dequantize()[3:].sum(0).expand(9, 40))


@pytest.mark.parametrize("dtype", DTYPES, ids=text_of)
def test_moving_between_devices_stays_fp8(device, dtype):
    q = quantize(varied(5, 40, device=device).to(dtype), MX)
    assert_same_tensor(q.cpu().to(device), q)
    assert q.to("meta").scale.is_meta


def through_torch_save(q):
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@some_scalings
@pytest.mark.parametrize(
    "duplicate", [through_torch_save, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))]
)
def test_copies(device, scaling, duplicate):
    q = quantize(varied(5, 40, device=device).bfloat16(), scaling).t()
    assert_same_tensor(duplicate(q), q)
    assert duplicate(q).qdata.data_ptr() != q.qdata.data_ptr()


def test_repr():
    assert repr(quantize(torch.ones(2, 3), ROW)) == (
        "Float8Tensor(shape=(2, 3), scaling='e4m3/1x0/none', dtype=torch.float32, device='cpu')"
    )


@compiles
@pytest.mark.parametrize("scaling", [TENSOR, MX], ids=text_of)
def test_it_compiles_as_an_input_and_within_a_graph(device, scaling):
    w = quantize(varied(9, 40, device=device), scaling)

    def function(x, w):
        q = quantize(x, scaling)
        return functional.linear(q, w), scaled_mm(q, w), q.dequantize(), w.view(-1) * x.sum()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (21, 32, 200, 512):
        x = varied(tokens, 40, device=device).requires_grad_()
        actual, expected = compiled(x, w), function(x, w)
        assert_identical(actual, expected)
        gradients = [torch.autograd.grad(outputs, x, expected) for outputs in (actual, expected)]
        torch.testing.assert_close(*gradients)
    assert counter.frame_count == 1


@compiles
@pytest.mark.parametrize("scaling", [ROW, Scaling(tile=(0, 1))], ids=text_of)
def test_the_parts_of_one_that_a_graph_made_can_be_read_in_it(device, scaling):
    def function(x):
        q = quantize(x, scaling)
        return q.qdata.float() * q.scale

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (21, 32):
        x = varied(tokens, 40, device=device)
        assert_identical(compiled(x), function(x))


@compiles
def test_inductor_returns_one(device):
    def function(x):
        return quantize(x, Scaling(tile=(1, 0))).t()

    x = varied(5, 40, device=device)
    assert_same_tensor(torch.compile(function, fullgraph=True)(x), function(x))
