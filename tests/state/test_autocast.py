import copy
import functools
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PRESETS, assert_identical, batch, run_step, take_gradients, tanh_mlp
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import torchfp8
from torchfp8 import Recipe, autocast
from torchfp8._state import regions as _regions

both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])
compiles = pytest.mark.usefixtures("fresh_compiler")


def region(recipe):
    return autocast(enabled=recipe is not None, recipe=recipe)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def checkpointed(function, reentrant):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@pytest.mark.parametrize("recipe", [None, *PRESETS[1:], Recipe.delayed(amax_history_len=2)])
@pytest.mark.parametrize("own", ["tensorwise", "delayed"])
def test_a_region_equals_a_model_made_with_its_recipe(device, own, recipe):
    model, expected = tanh_mlp(device, own), tanh_mlp(device, recipe)
    for step in range(4):
        assert_identical(
            run_step(model, batch(device, step), region(recipe)(model)),
            run_step(expected, batch(device, step)),
        )


def test_regions_nest_and_end(device):
    model, x = tanh_mlp(device), batch(device)
    own, rowwise, plain = (
        tanh_mlp(device, recipe)(x) for recipe in ("tensorwise", "rowwise", None)
    )
    assert not torch.equal(own, rowwise)
    reused = autocast(recipe="rowwise")
    with reused:
        with autocast(enabled=False):
            assert_identical(model(x), plain)
            with autocast():
                assert_identical(model(x), own)
            with reused:
                assert_identical(model(x), rowwise)
            assert_identical(model(x), plain)
        assert_identical(model(x), rowwise)
    with pytest.raises(KeyError), autocast(enabled=False):
        raise KeyError
    assert_identical(model(x), own)


def test_a_region_is_thread_local(device):
    model, x = tanh_mlp(device), batch(device)
    own = model(x)
    with autocast(enabled=False):
        assert_identical(on_another_thread(lambda: model(x)), own)


def test_other_recipes_leave_a_layers_history_alone(device):
    model = tanh_mlp(device, "delayed")
    run_step(model, batch(device))
    before = torchfp8.scaling_state_dict(model)
    for recipe in (None, "rowwise"):
        run_step(model, batch(device, 1), region(recipe)(model))
    assert_identical(torchfp8.scaling_state_dict(model), before)


def test_switching_off_allows_double_backward(device):
    model, x = tanh_mlp(device), batch(device)
    with autocast(enabled=False):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    gradient.square().sum().backward()
    assert model[0].weight.grad.any()


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"enabled is 'rowwise'.*recipe='rowwise'"):
        autocast("rowwise")
    with pytest.raises(ValueError, match=r"unknown recipe 'colwise'.*rowwise"):
        autocast(recipe="colwise")


def mixed(model, wrap):
    """Functions that mix settings, with `wrap` at each place where a checkpoint could be."""
    rowwise, off = region("rowwise"), region(None)
    head, tail = model[:2], model[2:]
    return {
        "outside": rowwise(wrap(model)),
        "off outside": off(wrap(model)),
        "inside": wrap(rowwise(model)),
        "inside, at the end": wrap(lambda x: off(tail)(head(x))),
        "inside, one layer both ways": wrap(lambda x: off(model)(model(x))),
        "both": rowwise(wrap(lambda x: off(tail)(head(x)))),
        "two settings": lambda x: wrap(model)(rowwise(wrap(model))(off(wrap(model))(x))),
        "innermost": off(lambda x: wrap(tail)(rowwise(wrap(head))(x))),
        "nested": rowwise(wrap(lambda x: wrap(tail)(head(x)))),
        "between nested": rowwise(wrap(lambda x: off(wrap(tail))(head(x)))),
        "only nested": rowwise(wrap(lambda x: wrap(tail)(off(head)(x)))),
    }


CASES = list(mixed(tanh_mlp("meta"), lambda function: function))


@both_checkpoints
@pytest.mark.parametrize("backward", ["after", "in another region", "on another thread"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_recomputation_uses_what_forward_used(device, case, backward, reentrant):
    model, x = tanh_mlp(device), batch(device)
    expected = run_step(model, batch(device), mixed(model, lambda function: function)[case])
    output = mixed(model, lambda function: checkpointed(function, reentrant))[case](x)
    run_backward = output.square().sum().backward
    if backward == "on another thread":
        on_another_thread(run_backward)
    elif backward == "in another region":
        region("blockwise")(run_backward)()
    else:
        run_backward()
    # Where a layer runs three times, the order of summing its gradients may differ.
    torch.testing.assert_close([output, *take_gradients(model, x)], expected, rtol=1e-5, atol=1e-6)


@both_checkpoints
def test_backward_inside_the_region_and_a_later_step_outside(device, reentrant):
    model = tanh_mlp(device)
    forward = checkpointed(model, reentrant)
    with autocast(recipe="rowwise"):
        inside = run_step(model, batch(device), forward)
    assert_identical(inside, run_step(tanh_mlp(device, "rowwise"), batch(device)))
    assert_identical(
        run_step(model, batch(device), forward), run_step(tanh_mlp(device), batch(device))
    )


@both_checkpoints
def test_threads_with_equal_sequence_numbers_keep_their_own_settings(device, reentrant):
    model, recipes = tanh_mlp(device), [None, "rowwise", "tensorwise"]
    together = threading.Barrier(len(recipes))

    def forward(recipe):
        x = batch(device)
        with region(recipe):
            together.wait()
            return x, checkpointed(model, reentrant)(x)

    with ThreadPoolExecutor(len(recipes)) as pool:
        results = list(pool.map(forward, recipes))
    for recipe, (x, output) in zip(recipes, results, strict=True):
        output.square().sum().backward()
        assert_identical(
            take_gradients(model, x), run_step(tanh_mlp(device, recipe), batch(device))[1:]
        )


def test_only_a_reentrant_checkpoint_forgets_and_that_is_an_error(device, monkeypatch):
    monkeypatch.setattr(_regions, "REMEMBERED_SPANS", 2)
    monkeypatch.setattr(_regions, "_spans", _regions._Spans())
    model, x = tanh_mlp(device), batch(device)
    kept = region(None)(checkpointed(model, False))(x)
    outputs = [region(None)(checkpointed(model, True))(batch(device)) for _ in range(3)]
    kept.square().sum().backward()
    assert_identical(take_gradients(model, x), run_step(tanh_mlp(device, None), batch(device))[1:])
    outputs[1].sum().backward()
    with pytest.raises(RuntimeError, match="switched more than 2 times"):
        outputs[0].sum().backward()


def random_program(rng, depth):
    """A list of steps: a layer's index, or a context's name with the program inside it."""
    contexts = ["reentrant", "non-reentrant"] * 3 + [None, "rowwise", "mxfp8"] * 2 + ["hooks"]
    return [
        (rng.choice(contexts), random_program(rng, depth - 1))
        if depth and rng.random() < 0.75
        else rng.choice((0, 2))
        for _ in range(rng.randint(1, 2))
    ]


def run_program(program, model, checkpoints, x):
    for step in program:
        if isinstance(step, int):
            x = model[step](x).tanh()
            continue
        context, inner = step[0], functools.partial(run_program, step[1], model, checkpoints)
        if context == "hooks":
            with torch.autograd.graph.save_on_cpu():
                x = inner(x)
        elif context in ("reentrant", "non-reentrant"):
            x = checkpointed(inner, context == "reentrant")(x) if checkpoints else inner(x)
        else:
            x = region(context)(inner)(x)
    return x


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_nestings_equal_the_program_without_checkpoints(device, seed):
    rng, model = random.Random(seed), tanh_mlp(device)[:3]
    for _ in range(40):
        program, x = random_program(rng, depth=5), batch(device)
        plain = functools.partial(run_program, program, model, False)
        expected = run_step(model, batch(device), plain)
        output = run_program(program, model, True, x)
        around = rng.choice([lambda run: run(), on_another_thread, lambda run: region(None)(run)()])
        around(output.square().sum().backward)
        actual = [output, *take_gradients(model, x)]
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, msg=str(program))


def test_a_backward_inside_a_recomputation(device):
    model = tanh_mlp(device)

    def step(outer, inner):
        def function(x):
            probe = x.detach().requires_grad_()
            region("mxfp8")(inner(model))(probe).sum().backward()
            return model(x * probe.grad)

        return run_step(model, batch(device), region("rowwise")(outer(function)))[:2]

    assert_identical(
        step(lambda f: checkpointed(f, False), lambda f: checkpointed(f, True)),
        step(lambda f: f, lambda f: f),
    )


def foreign_checkpoint(function):
    """A non-reentrant checkpoint with hooks of its own, as DeepSpeed has."""

    def forward(x):
        saved, indices = [], itertools.count()

        def unpack(index):
            if not saved:
                with torch.enable_grad(), saved_tensors_hooks(saved.append, lambda _: None):
                    function(x.detach().requires_grad_())
            return saved[index]

        with saved_tensors_hooks(lambda _: next(indices), unpack):
            return function(x)

    return forward


@pytest.mark.parametrize("case", [name for name in CASES if "nested" not in name])
def test_another_librarys_checkpoint(device, case):
    model = tanh_mlp(device)
    actual, expected = (
        run_step(model, batch(device), mixed(model, wrap)[case])
        for wrap in (foreign_checkpoint, lambda function: function)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@compiles
def test_a_compiled_model_follows_the_region_and_compiles_once_for_each(device):
    model, counter = tanh_mlp(device), CompileCounterWithBackend("aot_eager")
    forward = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(2):
        assert_identical(forward(batch(device)), model(batch(device)))
        for recipe in (None, "rowwise"):
            assert_identical(
                run_step(model, batch(device), region(recipe)(forward)),
                run_step(tanh_mlp(device, recipe), batch(device)),
            )
    assert counter.frame_count == 3


@compiles
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: checkpointed(f, False)], ids=["", "ac"])
def test_regions_inside_a_full_graph(device, wrap):
    model, off = tanh_mlp(device), region(None)(torch.nn.Sequential.forward)

    def inner(x):
        with autocast(recipe="rowwise"):
            x = model[0](x)
            with autocast(enabled=False):
                x = model[2](x)
        return model[4](x)

    def function(x):
        return off(model, wrap(inner)(x))

    with autocast(recipe="mxfp8"):
        actual = run_step(model, batch(device), compiled(function))
        assert_identical(actual, run_step(model, batch(device), function))


@compiles
def test_a_decorated_function_compiles(device):
    model = tanh_mlp(device)
    actual = run_step(model, batch(device), compiled(region("rowwise")(lambda x: model(x))))
    assert_identical(actual, run_step(tanh_mlp(device, "rowwise"), batch(device)))


@compiles
def test_a_graph_break_inside_a_region(device):
    model, x = tanh_mlp(device), batch(device)

    def function(x):
        with autocast(enabled=False):
            x = model[0](x)
            torch._dynamo.graph_break()
            x = model[2](x)
        return model[4](x)

    assert_identical(torch.compile(function, backend="aot_eager")(x), function(x))


@compiles
@both_checkpoints
def test_a_checkpoint_around_a_compiled_model(device, reentrant):
    model = tanh_mlp(device)
    forward = checkpointed(compiled(model), reentrant)
    actual = run_step(model, batch(device), region("rowwise")(forward))
    assert_identical(actual, run_step(tanh_mlp(device, "rowwise"), batch(device)))


@compiles
@pytest.mark.parametrize("inside", [False, True])
def test_compiled_layers_without_state_switch_to_delayed(device, inside):
    model, counter = copy.deepcopy(tanh_mlp(device)), CompileCounterWithBackend("aot_eager")

    def run_layer(layer, x, recipe):
        if not inside:
            return layer(x)
        with autocast(recipe=recipe):
            return layer(x)

    run = torch.compile(run_layer, backend=counter, fullgraph=True, dynamic=True)
    for length in (5, 2):
        recipe = Recipe.delayed(amax_history_len=length)
        expected = tanh_mlp(device, recipe)

        def forward(x, recipe=recipe):
            with autocast(recipe=None if inside else recipe):
                for index, module in enumerate(model):
                    x = module(x) if index % 2 else run(module, x, recipe)
            return x

        for step in range(3):
            assert_identical(
                run_step(model, batch(device, step), forward),
                run_step(expected, batch(device, step)),
            )
    assert counter.frame_count == 2
