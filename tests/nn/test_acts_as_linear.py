"""A converted layer works wherever nn.Linear does."""

import copy
import io
import pickle

import pytest
import torch
from support import (
    PRESETS,
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    gradients,
    mlp,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfp8


@pytest.fixture(params=PRESETS)
def recipe(request):
    return request.param


@pytest.fixture
def plain(device):
    return mlp(device)


@pytest.fixture
def model(plain, recipe):
    return converted_copy(plain, recipe)


@pytest.fixture
def x(device):
    return torch.randn(2, 5, 32, device=device, requires_grad=True)


def test_inference_mode_and_training_after_it(model, x):
    expected = copy.deepcopy(model)(x)
    with torch.inference_mode():
        assert_identical(model(x), expected)
    output = model(x)
    output.sum().backward()
    assert_identical(output, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, plain, model, x, dtype):
    with torch.autocast(device, dtype):
        output, expected = model(x), plain(x)
    assert_fp8_rounding_of(output, expected)
    output.float().square().sum().backward()
    expected.float().square().sum().backward()
    assert_fp8_rounding_of(model[0].weight.grad, plain[0].weight.grad, limit=0.2)


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**8, False), (2.0**40, True)])
def test_grad_scaler_skips_exactly_the_steps_that_overflow(device, model, x, scale, overflows):
    scaler = torch.amp.GradScaler(device, init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = model[0].weight.clone()
    with torch.autocast(device, torch.float16):
        loss = model(x).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model[0].weight, before) == overflows
    assert scaler.get_scale() == (scale / 2 if overflows else scale)


def test_an_in_place_op_on_the_output(model, x):
    twin = copy.deepcopy(model)
    model[0](x).mul_(2).relu_().sum().backward()
    (twin[0](x) * 2).relu().sum().backward()
    assert_identical(gradients(model[0]), gradients(twin[0]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, x, reentrant):
    twin = copy.deepcopy(model)
    for factor in (1, 3, 2):
        checkpoint(model, x * factor, use_reentrant=reentrant).square().sum().backward()
        twin(x * factor).square().sum().backward()
        assert_identical(gradients(model), gradients(twin))


def test_gradients_accumulate(model, x):
    twin = copy.deepcopy(model)
    parts = [torch.autograd.grad(twin(batch).sum(), twin[0].weight)[0] for batch in x]
    for batch in x:
        model(batch).sum().backward()
    assert_identical(model[0].weight.grad, parts[0] + parts[1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_independent(model, x, clone):
    model(x).sum().backward()
    twin = clone(model)
    expected = model(x * 2)
    assert_identical(twin(x * 2), expected)
    twin(x * 100).sum().backward()
    torchfp8.convert_from_float8(twin)
    assert_identical(model(x * 2), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(model, x, strict):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x.detach(),), dynamic_shapes=shapes, strict=strict)
    larger = torch.randn(7, 5, 32, device=x.device)
    assert_identical(program.module()(larger), model(larger))


def test_an_exported_program_saves_and_loads(plain, x):
    model, file = converted_copy(plain), io.BytesIO()
    torch.export.save(torch.export.export(model, (x.detach(),)), file)
    file.seek(0)
    assert_identical(torch.export.load(file).module()(x), model(x))


def test_jagged_input(device, model):
    twin = copy.deepcopy(model)
    values = torch.randn(9, 32, device=device, requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 9], device=device))
    output, expected = (model(jagged) + jagged).values(), twin(values) + values
    assert_identical(output, expected)
    assert_identical(
        torch.autograd.grad(output.sum(), [values, *model.parameters()]),
        torch.autograd.grad(expected.sum(), [values, *twin.parameters()]),
    )


def test_jagged_input_compiles(device, plain):
    layer = converted_copy(plain[0])
    pieces = [torch.randn(length, 32, device=device) for length in (2, 7)]
    jagged = torch.nested.nested_tensor(pieces, layout=torch.jagged)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(jagged).values(), layer(jagged).values())


def test_the_holes_of_a_jagged_input_do_not_set_its_scale(device, plain):
    layer, padded = converted_copy(plain[0]), torch.randn(2, 6, 32, device=device)
    starts, lengths = torch.tensor([1, 0], device=device), torch.tensor([3, 6], device=device)
    padded[0, 0] = padded[0, 4:] = float("nan")
    jagged = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert_fp8_rounding_of(torch.cat(layer(jagged).unbind()), plain[0](torch.cat(jagged.unbind())))


def test_functional_call(model, x):
    other = converted_copy(mlp(x.device), model[0].recipe)
    assert_identical(torch.func.functional_call(model, dict(other.named_parameters()), x), other(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_equals_a_loop(model, x):
    expected = torch.stack([copy.deepcopy(model)(sample) for sample in x])
    assert_identical(torch.func.vmap(model)(x), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.jacrev(f)(x),
    ],
    ids=["grad", "jvp", "jacrev"],
)
def test_torch_func_derivatives_raise_an_error_that_says_so(model, x, transform):
    with pytest.raises(RuntimeError, match=r"functorch|torch\.func"):
        transform(model, x.detach())


def test_double_backward_raises_an_error_that_says_so(model, x):
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def test_higher_derivatives_work_with_fp8_switched_off(plain, model, x):
    def derivatives(f):
        [grad] = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x), torch.func.jacrev(f)(x[0, 0].detach())

    with torchfp8.autocast(enabled=False):
        assert_identical(derivatives(model), derivatives(plain))


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 0, 32), (1, 2, 3, 32)])
def test_any_leading_dimensions(device, plain, model, shape):
    x = torch.randn(shape, device=device)
    output = model(x)
    output.sum().backward()
    torch.testing.assert_close(output, plain(x), atol=0.1, rtol=0)


def test_float8_linear_initialises_as_linear_does(device):
    torch.manual_seed(1)
    layer = torchfp8.Float8Linear(32, 16, device=device, dtype=torch.bfloat16, recipe="rowwise")
    torch.manual_seed(1)
    expected = nn.Linear(32, 16, device=device, dtype=torch.bfloat16)
    assert_identical(layer.state_dict(), expected.state_dict())
    assert repr(layer).endswith("bias=True, recipe=rowwise)")
