import copy
import pickle

import pytest
import torch
from support import (
    WIDTH,
    assert_identical,
    batch,
    relative_error,
    run_step,
    take_gradients,
    tanh_mlp,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import torchfp8
from torchfp8 import Float8Linear, Recipe, scaling_state_dict

compiles = pytest.mark.usefixtures("fresh_compiler")
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


def layer_with(device, **settings):
    return Float8Linear(WIDTH, WIDTH, False, device, recipe=Recipe.delayed(**settings))


def history(layer):
    return scaling_state_dict(layer)["amax_history"]


def feed(layer, amax, grad_amax=1.0):
    """One step in which every input is `amax` and every gradient `grad_amax`."""
    x = torch.full((4, WIDTH), amax, device=layer.weight.device, requires_grad=True)
    layer.zero_grad()
    output = layer(x)
    output.backward(torch.full_like(output, grad_amax))
    return output, x.grad, layer.weight.grad


def saturation_point(layer):
    """The amax that the layer scales its input by: any larger input comes out as this."""
    with torch.no_grad():
        probe = torch.eye(WIDTH, device=layer.weight.device) * 1e9
        return (layer(probe) * layer.weight.T).sum().item() / layer.weight.square().sum().item()


def identity_layer(device, **settings):
    layer = layer_with(device, **settings)
    torch.nn.init.eye_(layer.weight)
    return layer


def train(model, forward=None, steps=4):
    """Everything that a few steps of SGD compute, and then the scaling state."""
    device, record = model[0].weight.device, []
    for step in range(steps):
        record.append(run_step(model, batch(device, step), forward))
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), record[-1][2:], strict=True):
                parameter -= 0.01 * gradient
    return record, scaling_state_dict(model)


def test_the_first_step_measures_and_later_ones_do_not(device):
    delayed, measured = tanh_mlp(device, "delayed"), tanh_mlp(device, "tensorwise")
    assert_identical(run_step(delayed, batch(device)), run_step(measured, batch(device)))
    assert not torch.equal(delayed(batch(device, 1)), measured(batch(device, 1)))


def test_the_history_holds_each_operands_amax_newest_first(device):
    layer = identity_layer(device, amax_history_len=3)
    for amax in (1.0, 2.0, 3.0, 4.0):
        feed(layer, -amax, grad_amax=amax / 8)
    assert history(layer).tolist() == [[4, 1, 4 / 8], [3, 1, 3 / 8], [2, 1, 2 / 8]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 8),
        ({"amax_history_len": 2}, 3),
        ({"amax_history_len": 1}, 2),
        ({"amax_compute_algo": "most_recent"}, 2),
        ({"margin": 2}, 32),
        ({"amax_compute_algo": lambda amaxes: amaxes.sum(0)}, 13),
        ({"amax_compute_algo": lambda amaxes: amaxes[1], "margin": 1}, 6),
    ],
)
def test_the_scale_comes_from_earlier_steps(device, settings, expected):
    layer = identity_layer(device, **settings)
    for amax in (8.0, 3.0, 2.0):
        feed(layer, amax)
    # The weight's scale moves too, so that its ones may be rounded.
    assert saturation_point(layer) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("result", [0.0, -1.0, torch.inf, torch.nan])
def test_an_unusable_result_of_the_callable_has_the_amax_measured(device, result):
    recipe = Recipe.delayed(amax_compute_algo=lambda amaxes: torch.full_like(amaxes[0], result))
    assert_identical(
        train(tanh_mlp(device, recipe), steps=2)[0], train(tanh_mlp(device), steps=2)[0]
    )


def test_the_callable_cannot_change_the_history_and_must_give_three_amaxes(device):
    layer = identity_layer(device, amax_compute_algo=lambda amaxes: amaxes.zero_()[0])
    feed(layer, 2.0)
    feed(layer, 3.0)
    assert history(layer)[:2, 0].tolist() == [3, 2]
    with pytest.raises(ValueError, match=r"amax_compute_algo returned \(\).*shape \(3,\)"):
        feed(layer_with(device, amax_compute_algo=torch.max), 1.0)


@pytest.mark.parametrize(("fp8_format", "kept"), [("HYBRID", True), ("E4M3", False)])
def test_the_format_decides_the_gradients_range(device, fp8_format, kept):
    layer = identity_layer(device, fp8_format=fp8_format)
    feed(layer, 1.0)
    _, grad_input, _ = feed(layer, 1.0, grad_amax=1e-7)
    assert bool(grad_input.any()) == kept


@both_checkpoints
@pytest.mark.parametrize("calls", [1, 2])
def test_checkpointing_changes_nothing(device, reentrant, calls):
    def repeated(block):
        return lambda x: block(block(x)) if calls == 2 else block(x)

    model, expected = tanh_mlp(device, "delayed"), tanh_mlp(device, "delayed")
    forward = repeated(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_identical(train(model, forward), train(expected, repeated(expected)))


def interleaved(model, forward):
    """A one-forward-one-backward pipeline stage, with two microbatches in flight."""
    inputs = [batch(model[0].weight.device, step) for step in range(5)]
    losses = [forward(inputs[0]).square().sum()]
    for x in inputs[1:]:
        losses.append(forward(x).square().sum())
        losses.pop(0).backward()
    losses.pop().backward()
    return [x.grad for x in inputs]


def test_a_pipeline_records_the_running_maximum(device):
    model = tanh_mlp(device, "delayed")
    interleaved(model, model)
    recorded = scaling_state_dict(model)["0.amax_history"][:, 0]
    amaxes = [batch("cpu", step).abs().max().item() for step in range(5)]
    assert recorded[:5].tolist() == [*(max(amaxes[:count]) for count in (5, 3, 2, 1)), 0]


@both_checkpoints
def test_a_pipeline_recomputes_with_the_newest_scales(device, reentrant):
    recipe = Recipe.delayed(margin=2)
    model, expected = tanh_mlp(device, recipe), tanh_mlp(device, recipe)
    actual = interleaved(model, checkpointed(model, reentrant))
    errors = list(map(relative_error, actual, interleaved(expected, expected)))
    assert errors[0] == 0
    assert 0 < max(errors) < 0.2


def test_the_first_step_has_no_margin(device):
    delayed, measured = tanh_mlp(device, Recipe.delayed(margin=0.5)), tanh_mlp(device)
    assert_identical(run_step(delayed, batch(device)), run_step(measured, batch(device)))


def test_evaluation_and_rest_keep_the_history(device):
    model, expected = tanh_mlp(device, "delayed"), tanh_mlp(device, "delayed")

    def forward(x):
        before = scaling_state_dict(model)
        with torch.no_grad():
            model(x * 100)
        with torch.inference_mode():
            model.eval()(x * 100)
        model.train()(x * 100)  # With no backward.
        assert_identical(scaling_state_dict(model), before)
        return model(x)

    assert_identical(train(model, forward), train(expected))
    resting = history(model[4])
    for step in range(2):
        run_step(model, batch(device, step), model[:3])
    assert_identical(history(model[4]), resting)


def test_a_layer_made_or_first_run_under_inference_mode_trains(device):
    model = tanh_mlp(device)
    with torch.inference_mode(), torchfp8.autocast(recipe="delayed"):
        model(batch(device))
    with torchfp8.autocast(recipe="delayed"):
        assert_identical(train(model)[0], train(tanh_mlp(device, "delayed"))[0])


def test_two_calls_in_a_step_record_once(device):
    layer, ones = identity_layer(device), torch.ones(4, WIDTH, device=device)
    for first, second in ((5, 2), (1, 3)):
        (layer(ones * first) + layer(ones * second)).sum().backward()
    assert history(layer)[:3, 0].tolist() == [3, 5, 0]


def test_a_second_backward_records_no_second_step(device):
    layer = identity_layer(device)
    loss = layer(torch.ones(4, WIDTH, device=device)).sum()
    loss.backward(retain_graph=True)
    (3 * loss).backward()
    assert history(layer)[:2].tolist() == [[1, 1, 3], [0, 0, 0]]


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("operand", [0, 1, 2], ids=["input", "weight", "grad_output"])
def test_inf_and_nan_reach_the_gradients_and_not_the_history(device, operand, earlier_steps, bad):
    layer = identity_layer(device)
    for _ in range(earlier_steps):
        feed(layer, 1.0)
    before = history(layer)
    x, grad = torch.ones(2, 4, WIDTH, device=device).unbind()
    x = x.clone().requires_grad_()
    (x, layer.weight, grad)[operand].data[1, 2] = bad
    output = layer(x)
    output.backward(grad)
    fed = [(output, layer.weight.grad), (output, x.grad), (x.grad, layer.weight.grad)][operand]
    assert not any(tensor.isfinite().all() for tensor in fed)
    assert_identical(history(layer)[:, operand], before[:, operand])
    torch.nn.init.eye_(layer.weight)
    assert all(tensor.isfinite().all() for tensor in feed(layer, 1.0))


def test_a_loss_scaler_skips_overflowing_steps_and_recovers(device):
    model = tanh_mlp(device, "delayed")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30, backoff_factor=2.0**-10)
    stepped = []
    for step in range(4):
        before = model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(batch(device, step)).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        stepped.append(not torch.equal(model[0].weight, before))
    assert stepped == [False, False, True, True]
    assert all(tensor.isfinite().all() for tensor in scaling_state_dict(model).values())


@pytest.mark.parametrize("margin", [-64, 0, 64])
@pytest.mark.parametrize("amax", [0.0, 1e-45, 1e-38, 1e-20, 1e30])
def test_an_extreme_amax_leaves_a_finite_scale(device, amax, margin):
    layer = identity_layer(device, margin=margin)
    # This input's scale is near fp32's largest. cuBLASLt multiplies a GEMM's two scales, so its
    # partners' must stay small.
    partners = 2.0**-margin if (amax, margin) == (1e30, 64) else 1.0
    layer.weight.detach().mul_(partners)
    feed(layer, amax, grad_amax=min(amax, 1.0) * partners)
    assert all(tensor.isfinite().all() for tensor in feed(layer, 1.0))


def test_a_step_of_zeros_or_no_tokens_keeps_the_scale(device):
    layer = identity_layer(device, amax_history_len=1)
    feed(layer, 3.0, grad_amax=2.0)
    feed(layer, 0.0, grad_amax=0.0)
    layer(torch.ones(0, WIDTH, device=device)).sum().backward()
    assert history(layer).tolist() == [[3, 1, 2]]


def test_a_frozen_layer_records_while_gradients_pass_through_it(device):
    frozen, trained = identity_layer(device).requires_grad_(False), identity_layer(device)
    for amax in (2.0, 5.0):
        assert_identical(feed(frozen, amax, amax)[:2], feed(trained, amax, amax)[:2])
    assert_identical(history(frozen), history(trained))


def test_a_frozen_layer_with_no_backward_keeps_measuring(device):
    delayed, measured = (
        tanh_mlp(device, r).requires_grad_(False) for r in ("delayed", "tensorwise")
    )
    for step in range(2):
        x = batch(device, step).detach()
        assert_identical(delayed(x), measured(x))


def test_the_state_stays_exact_under_a_change_of_dtype(device):
    model = tanh_mlp(device, "delayed")
    _, before = train(model, steps=2)
    model.to(torch.bfloat16)
    assert_identical(scaling_state_dict(model), before)
    results = run_step(model, batch(device).detach().bfloat16().requires_grad_())
    assert {tensor.dtype for tensor in results} == {torch.bfloat16}
    assert model.state_dict().keys() == tanh_mlp(device, None).state_dict().keys()


@pytest.mark.parametrize("trained", [False, True])
def test_the_state_survives_to_empty(device, trained):
    expected = tanh_mlp(device, "delayed")
    if trained:
        train(expected, steps=2)
        model = copy.deepcopy(expected)
    else:
        with torch.device("meta"):
            model = tanh_mlp(None, "delayed")
            assert model(torch.empty(3, WIDTH)).shape == (3, WIDTH)
    model.to_empty(device=device)
    for parameter, values in zip(model.parameters(), expected.parameters(), strict=True):
        parameter.data.copy_(values)
    assert_identical(train(model), train(expected))


def with_larger_weights(model):
    return {key: 3 * value for key, value in model.state_dict().items()}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("keys", [slice(None), slice(1)], ids=["all", "one"])
def test_loaded_weights_are_not_scaled_by_the_old_ones_history(device, assign, keys):
    model, fresh = tanh_mlp(device, "delayed"), tanh_mlp(device, "delayed")
    train(model, steps=2)
    loaded = dict(list(with_larger_weights(model).items())[keys])
    fresh.load_state_dict(model.state_dict() | loaded)
    model.load_state_dict(loaded, strict=False, assign=assign)
    with torch.no_grad():
        assert_identical(model(batch(device)), fresh(batch(device)))
    assert_identical(train(model), train(fresh))


@pytest.mark.parametrize("order", ["wh", "hw", "whw", "hww"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_loaded_history_outlasts_loads_of_weights_until_it_has_run(device, order, compiled):
    model, saved = tanh_mlp(device, "delayed"), tanh_mlp(device, "delayed")
    train(saved, steps=2)
    loads = {
        "w": lambda: model.load_state_dict(saved.state_dict()),
        "h": lambda: torchfp8.load_scaling_state_dict(model, scaling_state_dict(saved)),
    }
    for kind in order:
        loads[kind]()
    with torch.no_grad():
        (torch.compile(model, backend="aot_eager") if compiled else model)(batch(device))
    assert_identical(scaling_state_dict(model), scaling_state_dict(saved))
    model.load_state_dict(with_larger_weights(saved))
    assert not scaling_state_dict(model)["0.amax_history"].any()


def test_a_copy_that_is_made_in_inference_mode_loads(device):
    saved = tanh_mlp(device, "delayed")
    train(saved, steps=2)
    with torch.inference_mode():
        model = copy.deepcopy(saved)
        model.load_state_dict(saved.state_dict())
        torchfp8.load_scaling_state_dict(model, scaling_state_dict(saved))
        assert_identical(scaling_state_dict(model), scaling_state_dict(saved))


@pytest.mark.parametrize("own", ["delayed", "tensorwise"])
def test_a_dry_run_on_fake_tensors_leaves_no_trace(device, own):
    model, expected = tanh_mlp(device, own), tanh_mlp(device, own)
    with torchfp8.autocast(recipe="delayed"):
        with FakeTensorMode(allow_non_fake_inputs=True):
            model(torch.empty(3, WIDTH, device=device))
        assert_identical(train(model), train(expected))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_state(device, duplicate):
    model = tanh_mlp(device, "delayed")
    _, before = train(model, steps=2)
    result = train(duplicate(model))
    assert_identical(scaling_state_dict(model), before)
    assert_identical(result, train(model))


def plain(function):
    return function


def checkpointed(function, reentrant=False):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


ARRANGEMENTS = {
    "once": lambda f, compile_: compile_(f),
    "twice in a graph": lambda f, compile_: compile_(lambda x: f(f(x))),
    "a graph twice": lambda f, compile_: (lambda g: lambda x: g(g(x)))(compile_(f)),
    "checkpoint inside": lambda f, compile_: compile_(checkpointed(f)),
    "checkpoint inside, twice": lambda f, compile_: (lambda g: lambda x: g(g(x)))(
        compile_(checkpointed(f))
    ),
    "checkpoint outside": lambda f, compile_: (lambda g: lambda x: g(g(x)))(
        checkpointed(compile_(f))
    ),
    "reentrant outside": lambda f, compile_: (lambda g: lambda x: g(g(x)))(
        checkpointed(compile_(f), reentrant=True)
    ),
}


@compiles
@pytest.mark.parametrize(
    ("arrangement", "backend"),
    [(name, "aot_eager") for name in ARRANGEMENTS]
    + [(name, "inductor") for name in ("twice in a graph", "checkpoint inside, twice")]
    + [("checkpoint outside", "inductor")],
)
def test_compiled_equals_eager(device, arrangement, backend):
    # Nothing but the layers, so that Inductor has no arithmetic of its own to round differently.
    model, expected = (
        torch.nn.Sequential(layer_with(device), layer_with(device)) for _ in range(2)
    )
    expected.load_state_dict(model.state_dict())
    counter = CompileCounterWithBackend(backend)
    arrange = ARRANGEMENTS[arrangement]
    forward = arrange(model, lambda f: torch.compile(f, backend=counter, fullgraph=True))
    assert_identical(train(model, forward), train(expected, arrange(expected, plain)))
    assert counter.frame_count <= 2  # A reentrant checkpoint runs with and without gradients.


@compiles
def test_a_callable_compiles_with_dynamic_shapes(device):
    recipe = Recipe.delayed(amax_compute_algo=lambda amaxes: amaxes[:2].amax(0), margin=1)
    model, expected = tanh_mlp(device, recipe), tanh_mlp(device, recipe)
    counter = CompileCounterWithBackend("aot_eager")
    forward = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for step, tokens in enumerate((24, 7, 40, 19)):
        assert_identical(
            run_step(model, batch(device, step, tokens), forward),
            run_step(expected, batch(device, step, tokens)),
        )
    assert counter.frame_count == 1


@compiles
def test_compiled_evaluation_between_forward_and_backward(device):
    model, expected = tanh_mlp(device, "delayed"), tanh_mlp(device, "delayed")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for step in range(3):
        x = batch(device, step)
        output = compiled(x)
        with torch.no_grad():
            compiled(x * 100)
        output.square().sum().backward()
        assert_identical(take_gradients(model, x), run_step(expected, batch(device, step))[1:])
