"""`store_frozen=True`: weights that exist only as FP8."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import PRESETS, assert_identical, converted_copy, relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchfp8
from torchfp8 import Float8Tensor, Recipe, Scaling
from torchfp8._diagnostics import summary as summary_module
from torchfp8._tensor import stored as stored_tensors
from torchfp8._tensor.form import Form

pytestmark = pytest.mark.filterwarnings("ignore:torchfp8. cuBLASLt")
KINDS = ["tensorwise", "rowwise", "blockwise", "mxfp8"]


def frozen(device, widths=(200, 150, 40), dtype=torch.float32):
    layers = [nn.Linear(widths[0], widths[1]), nn.Tanh(), nn.Linear(widths[1], widths[2])]
    model = nn.Sequential(*layers).requires_grad_(False)
    model[0].weight *= 2 ** torch.randn(widths[1], 1)
    return model.to(device, dtype)


def stored(model, recipe="tensorwise"):
    return torchfp8.convert_to_float8(model, recipe, store_frozen=True)


def step(model, x):
    x = x.detach().requires_grad_()
    output = model(x)
    grad = torch.linspace(-1, 2, output.numel(), device=x.device).sin().view_as(output)
    return output, *torch.autograd.grad(output, x, grad.to(output.dtype))


def parts(weight):
    return weight.rowwise_data.clone(), weight.rowwise_scale.clone()


def notes(model):
    return {record.name: "; ".join(record.notes) for record in torchfp8.summary(model)}


class Calls(TorchDispatchMode):
    """Each operator that takes or gives a tensor at least as large as `size`."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in (*args, result) if isinstance(x, torch.Tensor)]
        if not func.is_view and any(x.numel() >= self.size for x in tensors):
            self.names.append(func.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_gemms_multiply_the_stored_bytes(device, recipe, dtype):
    plain, x = frozen(device, dtype=dtype)[0], torch.randn(2, 9, 200, device=device, dtype=dtype)
    expected = step(converted_copy(plain, recipe), x)
    layer = stored(plain, recipe)
    with Calls(layer.weight.numel()) as calls:
        output, grad = step(layer, x)
    assert calls.names == ["scaled_mm", "_transpose", "scaled_mm"]
    assert_identical(output, expected[0])
    if recipe in ("tensorwise", "delayed", "blockwise"):
        assert_identical(grad, expected[1])
    exact = step(lambda x: F.linear(x, layer.weight.clone()), x)[1]
    assert 1e-3 < relative_error(grad, exact) < 0.07


def test_row_scales_do_not_flush_a_small_gradient(device):
    layer = stored(frozen(device)[0], "rowwise")
    x = torch.randn(8, 200, device=device, requires_grad=True)
    grad = torch.randn(8, 150, device=device)
    large, small = (torch.autograd.grad(layer(x), x, grad * size)[0] for size in (1, 2**-38))
    assert_identical(small * 2**38, large)


@pytest.mark.parametrize("recipe", KINDS)
def test_it_takes_half_the_bytes_and_frees_each_original_in_turn(device, recipe, monkeypatch):
    model = frozen(device, (256, 256, 384), torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters())
    originals = [weakref.ref(model[i].weight.untyped_storage()) for i in (0, 2)]
    alive, of_values = [], stored_tensors.store

    def counting(*args):
        alive.append(sum(each() is not None for each in originals))
        return of_values(*args)

    monkeypatch.setattr(stored_tensors, "store", counting)
    gc.disable()
    try:
        stored(model, recipe)
        assert alive == [2, 2, 1]  # The first is a trial.
        assert [each() for each in originals] == [None, None]
    finally:
        gc.enable()
    weight = model[0].weight
    assert optimizer.param_groups[0]["params"][0] is weight
    held = weight.rowwise_data, weight.rowwise_scale
    assert sum(x.untyped_storage().nbytes() for x in held) <= 0.52 * 2 * weight.numel()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 32)
        self.inner = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("read", "typed")})
        for name in ("tied", "aliased", "trained", "normed", "infinite"):
            setattr(self, name, nn.Linear(32, 32))
        self.tied.weight = self.embedding.weight
        self.register_buffer("alias", self.aliased.weight.detach().t())
        nn.utils.parametrizations.weight_norm(self.normed)
        self.requires_grad_(False).trained.requires_grad_()
        self.infinite.weight[1, 2] = torch.inf

    def forward(self, x):
        x = self.inner.typed(x.to(self.inner.typed.weight.dtype))
        return self.inner.read(x) @ self.inner.read.weight


def test_summary_says_why_a_weight_stays():
    model = Reader()
    torchfp8.convert_to_float8(model, store_frozen=True, filter_fn=lambda *_: True)
    assert notes(model) == {
        "inner.read": "stored as e4m3/0x0/none",
        "inner.typed": "stored as e4m3/0x0/none",
        "tied": "not stored: it is tied to embedding.weight",
        "aliased": "not stored: it is tied to alias",
        "trained": "not stored: it needs a gradient",
        "normed": "not stored: it is computed from other tensors",
        "infinite": "not stored: it is not finite",
    }
    assert model.tied.weight is model.embedding.weight


@pytest.mark.parametrize(
    ("output", "reason"),
    [(None, "high precision"), (Recipe.Gemm(*[Scaling(tile=(1, 128))] * 2), "tiles of 1x128")],
)
def test_a_recipe_that_cannot_store_says_so(output, reason):
    with pytest.warns(UserWarning, match="stored no weight"):
        model = stored(frozen("cpu"), Recipe(output, None, None))
    assert reason in notes(model)["0"]


def test_store_frozen_must_be_a_bool():
    with pytest.raises(TypeError, match="store_frozen is 'no'"):
        torchfp8.convert_to_float8(frozen("cpu"), store_frozen="no")


def test_another_recipe_keeps_the_bytes_and_summary_pairs_their_scaling(device, monkeypatch):
    model, x = stored(frozen(device)[:1], "rowwise"), torch.randn(9, 200, device=device)
    before, expected = parts(model[0].weight), step(model, x)
    torchfp8.convert_to_float8(model, "blockwise")
    assert_identical(parts(model[0].weight), before)
    for region in ("blockwise", "delayed"):
        with torchfp8.autocast(recipe=region), Calls(150 * 200) as calls:
            assert max(map(relative_error, step(model, x), expected)) < 0.15
        assert set(calls.names) == {"scaled_mm", "_transpose"}
    monkeypatch.setattr(summary_module._C, "route", lambda device, a, b: f"{a} {b}")
    routes = torchfp8.summary(model)[0].routes
    assert routes["output"] == "e4m3/1x128/pow2 e4m3/1x0/pow2"
    assert routes["grad_input"] == "e4m3/1x128/pow2 e4m3/0x0/pow2"


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_a_file]
)
def test_a_copy_is_stored_and_apart(device, recipe, duplicate):
    model, x = stored(frozen(device), recipe), torch.randn(9, 200, device=device)
    expected, other = step(model, x), duplicate(model)
    model[0].weight.zero_()
    assert type(other[0].weight) is Float8Tensor
    assert isinstance(other[0].weight, nn.Parameter)
    assert_identical(step(other, x), expected)


def test_moving_keeps_the_bytes_even_while_a_graph_lives(device):
    model = stored(frozen("cpu"), "blockwise")
    before, graph = parts(model[0].weight), model(torch.randn(9, 200, requires_grad=True))
    model.to(device, torch.bfloat16)
    assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.bfloat16, device)
    assert model(torch.ones(9, 200, device=device).bfloat16()).dtype == torch.bfloat16
    model[0].weight.data = model[0].weight.data.to("cpu", torch.float16)
    assert model[0].weight.dtype == torch.float16
    assert_identical(parts(model.cpu().share_memory()[0].weight), before)
    assert model[0].weight.is_shared()
    graph.sum().backward()


@pytest.mark.parametrize("recipe", KINDS)
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_are_plain_both_ways(device, recipe, assign):
    plain, x = frozen(device, dtype=torch.bfloat16), torch.randn(9, 200, device=device).bfloat16()
    model = stored(copy.deepcopy(plain), recipe)
    state = model.state_dict()
    assert list(state) == list(plain.state_dict())
    torch.save(state, file := io.BytesIO())
    for saved in (copy.deepcopy(state), torch.load(io.BytesIO(file.getvalue()))):
        assert {(type(x), x.dtype) for x in saved.values()} == {(torch.Tensor, torch.bfloat16)}
    assert 0.01 < relative_error(state["0.weight"], plain[0].weight.cpu()) < 0.04
    for source in (state, plain.state_dict()):
        other = stored(frozen("meta", dtype=torch.bfloat16), recipe)
        (other if assign else other.to_empty(device=device)).load_state_dict(source, assign=assign)
        assert type(other[0].weight) is Float8Tensor
        assert_identical(step(other.to(device), x), step(model, x))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model.load_state_dict(state | {"0.weight": torch.ones(16, 16)})


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_load_into_the_state_dict_reaches_the_weights(device, inference, tmp_path):
    saved, model = frozen(device), stored(frozen(device), "rowwise")
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with torch.inference_mode(inference):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_identical(parts(model[0].weight), parts(stored(saved, "rowwise")[0].weight))
    entry = model.state_dict()["0.weight"]
    entry.clone().zero_(), (entry + 0).zero_()
    assert_identical(parts(model[0].weight), parts(saved[0].weight))
    entry.data[:3] = 0
    assert model[0].weight.clone().any(1).tolist() == [False] * 3 + [True] * 147


def test_a_model_that_is_assigned_the_entries_has_ordinary_parameters(device):
    model, plain = stored(frozen(device)), frozen("meta")
    before = parts(model[0].weight)
    plain.load_state_dict(model.state_dict(), assign=True)
    assert type(plain[0].weight) is nn.Parameter
    plain[0].weight.zero_()
    assert_identical(parts(model[0].weight), before)


def test_convert_from_float8_and_skip_dequantize(device):
    model = stored(frozen(device))
    expected = [model[i].weight.clone() for i in (0, 2)]
    torchfp8.convert_to_float8(model, skip="0")
    assert [type(model[i].weight) for i in (0, 2)] == [nn.Parameter, Float8Tensor]
    torchfp8.convert_from_float8(model).requires_grad_()
    assert [(type(model[i].weight), vars(model[i].weight)) for i in (0, 2)] == [
        (nn.Parameter, {})
    ] * 2
    assert_identical([model[i].weight for i in (0, 2)], expected)


def test_a_gradient_is_refused_with_the_way_out():
    model = stored(frozen("cpu"))
    with pytest.raises(RuntimeError, match="convert_from_float8"):
        model.requires_grad_()
    with pytest.raises(RuntimeError, match="convert_from_float8"):
        model[0].weight.requires_grad = True
    model[0].weight = nn.Parameter(model[0].weight)
    with pytest.raises(RuntimeError, match="convert_from_float8"):
        model(torch.ones(200))


@pytest.mark.parametrize("recipe", KINDS)
def test_compile_checkpointing_and_inference_give_eager_results(device, recipe):
    model, x = stored(frozen(device), recipe), torch.randn(9, 200, device=device)
    expected = step(model, x)
    assert_identical(step(lambda x: checkpoint(model, x, use_reentrant=False), x), expected)
    with torch.inference_mode():
        assert_identical(model(x), expected[0])
        assert_identical(model[0].weight.t()[3], model[0].weight.clone()[:, 3])
    with torchfp8.monitor(model) as report:
        assert_identical(step(model, x), expected)
    assert len(list(report)) > 0
    torch._dynamo.reset()
    assert_identical(step(torch.compile(model, backend="aot_eager", fullgraph=True), x), expected)
    assert type(model.to(torch.float16)[0].weight) is Float8Tensor


def test_with_fp8_off_the_values_are_multiplied(device):
    model, x = stored(frozen(device)), torch.randn(9, 200, device=device)
    expected = step(torchfp8.convert_from_float8(copy.deepcopy(model)), x)
    with torchfp8.autocast(enabled=False):
        torch.testing.assert_close(step(model, x), expected)


WRITES = {
    "copy_": lambda w, new: w.copy_(new),
    "data": lambda w, new: setattr(w, "data", new),
    "transpose": lambda w, new: w.t().copy_(new.t()),
    "flat": lambda w, new: w.view(-1).copy_(new.flatten()),
    "out": lambda w, new: torch.mul(new, 1, out=w),
    "foreach": lambda w, new: torch._foreach_add_([w.zero_()], [new]),
    "item": lambda w, new: w.__setitem__(..., new),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_all_of_it_arrives(device, write):
    layer, other = stored(frozen(device)[0], "rowwise"), frozen(device)[0]
    write(layer.weight, other.weight.detach())
    assert_identical(parts(layer.weight), parts(stored(other, "rowwise").weight))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[0].zero_(),
        lambda w: w.data.__setitem__(slice(3), 0),
        lambda w: w.chunk(2)[1].mul_(2),
        lambda w: w.t_(),
        lambda w: w[:8].untyped_storage().data_ptr(),
        lambda w: setattr(w, "data", torch.ones(3, 3)),
    ],
)
def test_any_other_write_is_refused(write):
    weight = stored(frozen("cpu"))[0].weight
    before = weight.clone()
    with pytest.raises(RuntimeError, match="convert_from_float8"):
        write(weight)
    assert_identical(weight.clone(), before)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_of_matrices_can_be_stored(device, transposed):
    values, scaling = torch.randn(3, 20, 40, device=device), Scaling(tile=(1, 0))
    expected = torchfp8.quantize(values, scaling).dequantize()
    form = Form(scaling, values.shape, transposed)
    weight = stored_tensors.store(values.mT if transposed else values, form)
    assert type(weight.mT) is Float8Tensor
    assert_identical((weight.mT if transposed else weight).clone(), expected)
