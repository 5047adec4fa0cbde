import copy
import io

import pytest
import torch
from support import assert_identical, batch, run_step, tanh_mlp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchfp8
from torchfp8 import Recipe, load_scaling_state_dict, scaling_state_dict

SHORT = Recipe.delayed(amax_history_len=2)


def run_steps(model, steps):
    return [run_step(model, batch(model[0].weight.device, step)) for step in steps]


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("store", [through_torch_save, through_safetensors])
@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("by_autocast", [False, True])
def test_a_resumed_run_is_identical(device, store, used_before, by_autocast):
    model, resumed, cold = (tanh_mlp(device, "rowwise" if by_autocast else SHORT) for _ in range(3))
    with torchfp8.autocast(recipe=SHORT if by_autocast else None):
        run_steps(model, range(2))
        if used_before:
            run_steps(resumed, [3])
        load_scaling_state_dict(resumed, store(scaling_state_dict(model)))
        expected = run_steps(model, range(2, 6))
        assert_identical(run_steps(resumed, range(2, 6)), expected)
        assert not torch.equal(run_steps(cold, [2])[0][0], expected[0][0])
    assert_identical(scaling_state_dict(resumed), scaling_state_dict(model))


def test_the_result_is_a_copy_and_saving_changes_nothing(device):
    model, unsaved = tanh_mlp(device, SHORT), tanh_mlp(device, SHORT)
    for step in range(4):
        assert_identical(run_steps(model, [step]), run_steps(unsaved, [step]))
        for tensor in scaling_state_dict(model).values():
            tensor.fill_(7)


def test_a_model_without_histories_has_only_the_version(device):
    model = tanh_mlp(device)
    with torch.no_grad(), torchfp8.autocast(recipe="delayed"):
        model(batch(device))
    state = scaling_state_dict(model)
    assert_identical(state, {"format_version": torch.tensor(1)})
    with torchfp8.autocast(recipe="delayed"):
        run_steps(model, [0])
    assert "0.autocast_amax_history_1024" in scaling_state_dict(model)
    load_scaling_state_dict(model, state)
    assert_identical(scaling_state_dict(model), state)


def test_version_1_still_loads(device):
    stored = {
        "format_version": torch.tensor(1),
        "0.amax_history": torch.tensor([[2.0, 1.0, 0.25], [4.0, 1.0, 0.125]]),
    }
    model = nn.Sequential(torchfp8.Float8Linear(16, 16, False, device, recipe=SHORT))
    nn.init.eye_(model[0].weight)
    load_scaling_state_dict(model, stored)
    assert_identical(scaling_state_dict(model), stored)
    x = torch.full((1, 16), 100.0, device=device, requires_grad=True)
    output = model(x)
    output.sum().backward()
    assert [output[0, 0].item(), x.grad[0, 0].item()] == pytest.approx([4.0, 0.25], rel=1e-3)


def test_names_ignore_wrappers(device):
    model = tanh_mlp(device, SHORT)
    run_steps(model, [0])
    wrapped = copy.deepcopy(model)
    wrapped[0] = checkpoint_wrapper(wrapped[0])
    wrapped[2] = torch.compile(wrapped[2], backend="eager")
    wrapped = torch.compile(nn.DataParallel(wrapped), backend="eager")
    assert_identical(scaling_state_dict(wrapped), scaling_state_dict(model))
    own_child = nn.ModuleDict({"module": model[0]})
    assert "module.amax_history" in scaling_state_dict(own_child)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("4.amax_history", None, r"4\.amax_history is missing"),
        ("5.amax_history", torch.ones(2, 3), r"5\.amax_history matches no layer"),
        ("4.amax_history", torch.ones(3, 3), r"4\.amax_history has shape \(3, 3\).*len=2"),
        ("4.amax_history", torch.ones(2, 3).half(), r"4\.amax_history is torch\.float16"),
        ("4.amax_history", [1.0], r"4\.amax_history is a list"),
        ("4.amax_history", -torch.ones(2, 3), r"4\.amax_history holds a negative"),
        ("4.amax_history", torch.full((2, 3), torch.inf), r"4\.amax_history .* non-finite"),
        ("4.amax_history", torch.ones(2, 3, device="meta"), r"4\.amax_history is on the meta"),
        ("4.autocast_amax_history_4", torch.ones(2, 3), r"history_4 has shape \(2, 3\)"),
        ("5.autocast_amax_history_2", torch.ones(2, 3), r"history_2 matches no layer"),
        ("format_version", torch.tensor(2), r"format_version is 2.*reads version 1"),
        ("format_version", None, r"no 'format_version'"),
    ],
)
def test_a_misfit_is_refused_by_name_with_nothing_loaded(device, key, value, message):
    source, model = tanh_mlp(device, SHORT), tanh_mlp(device, SHORT)
    run_steps(source, [1])
    run_steps(model, [0])
    before = scaling_state_dict(model)
    state = {**scaling_state_dict(source), key: value}
    with pytest.raises(ValueError, match=message):
        load_scaling_state_dict(model, {k: v for k, v in state.items() if v is not None})
    assert_identical(scaling_state_dict(model), before)


def test_histories_are_refused_by_a_model_with_another_recipe(device):
    state = scaling_state_dict(tanh_mlp(device, "delayed"))
    with pytest.raises(ValueError, match=r"0\.amax_history matches no layer with a delayed"):
        load_scaling_state_dict(tanh_mlp(device, "rowwise"), state)
    with pytest.raises(TypeError, match="model is a dict"):
        load_scaling_state_dict(state, tanh_mlp(device))
    with pytest.raises(TypeError, match="state is a str"):
        load_scaling_state_dict(tanh_mlp(device), "state.pt")


def test_loading_keeps_the_addresses(device):
    model = tanh_mlp(device, SHORT)

    def addresses():
        state = model[0]._float8.amax_state
        return [x.data_ptr() for x in (state.history, state.seen, state.pending, state.anchor)]

    before = addresses()
    load_scaling_state_dict(model, scaling_state_dict(model))
    assert addresses() == before
