import copy
import math
import pickle

import pytest
import torch
from support import PRESETS, assert_identical, converted_copy, gradients, mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchfp8


def by_operand(report):
    return {(record.name, record.operand): record for record in report}


def snr_db(x, dtype):
    """Tensorwise scaling, in torch's own operators."""
    limit = torch.finfo(dtype).max
    multiplier = limit / x.abs().max().double()
    rounded = (x * multiplier.float()).clamp(-limit, limit).to(dtype).double() / multiplier
    return 20 * math.log10(x.double().norm() / (x.double() - rounded).norm())


def test_the_figures_match_a_reference(device):
    layer = converted_copy(nn.Linear(33, 17, device=device))
    x, grad = torch.randn(3, 7, 33, device=device), torch.randn(3, 7, 17, device=device)
    with torchfp8.monitor(layer) as report:
        layer(x).backward(grad)
    operands = {"input": x, "weight": layer.weight.detach(), "grad_output": grad}
    assert {record.operand for record in report} == set(operands)
    for record in report:
        tensor = operands[record.operand]
        dtype = torch.float8_e5m2 if tensor is grad else torch.float8_e4m3fn
        assert record.amax == tensor.abs().max().item()
        assert record.snr_db == pytest.approx(snr_db(tensor, dtype), abs=0.01)
        assert record.saturated == 0
    assert [record.snr_db for record in report] == sorted(record.snr_db for record in report)


@pytest.mark.parametrize(
    ("recipe", "flushed"),
    [("tensorwise", 127), ("rowwise", 31)],
)
def test_an_outlier_flushes_the_nonzero_elements_of_its_tile(device, recipe, flushed):
    layer, x = converted_copy(nn.Linear(32, 16, device=device), recipe), torch.zeros(8, 32)
    x[:4], x[0, 0] = 1, 1e7
    with torchfp8.monitor(layer) as report, torch.no_grad():
        layer(x.to(device))
    assert by_operand(report)["", "input"].flushed == flushed / 128


def test_the_transposed_cast_is_measured_too(device):
    layer, x = converted_copy(nn.Linear(32, 16, device=device), "rowwise"), torch.ones(8, 32)
    x[0] = 1e7
    with torchfp8.monitor(layer) as report:
        layer(x.to(device))
    assert by_operand(report)["", "input"].flushed == 7 / 8


def test_a_stale_delayed_scale_shows_as_saturation(device):
    layer = converted_copy(nn.Linear(32, 16, device=device), "delayed")
    x = torch.ones(8, 32, device=device)
    layer(x).sum().backward()
    x[:2] = 10
    with torchfp8.monitor(layer) as report:
        layer(x).sum().backward()
    worst = next(iter(report))
    assert (worst.operand, worst.amax, worst.saturated) == ("input", 10, 0.25)


def test_calls_accumulate(device):
    layer = converted_copy(nn.Linear(32, 16, device=device))
    x = torch.ones(4, 32, device=device)
    with torchfp8.monitor(layer) as report:
        layer(x.index_fill(0, torch.tensor(0, device=device), 1e7))
        layer(x)
        layer(x[:0])
    record = by_operand(report)["", "input"]
    assert (record.amax, record.flushed) == (1e7, 3 / 8)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["weight", "grad_output"])
def test_the_source_of_a_divergence_comes_first(device, source, value):
    model = converted_copy(nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).to(device))

    def spoil_gradient(module, args, output):
        output = output.clone()
        output.register_hook(lambda grad: grad * value)
        return output

    if source == "weight":
        model[2].weight.data[3, 3] = value
    else:
        model[2].register_forward_hook(spoil_gradient)
    with torchfp8.monitor(model) as report:
        model(torch.randn(4, 16, device=device)).square().sum().backward()
    worst = next(iter(report))
    assert (worst.name, worst.operand, worst.snr_db) == ("2", source, -math.inf)
    assert sum(not math.isfinite(record.amax) for record in report) > 1
    assert str(report).splitlines()[1].split()[:2] == ["2", source]


@pytest.mark.parametrize("recipe", PRESETS)
def test_monitoring_changes_no_result(device, recipe):
    model = converted_copy(mlp(device), recipe)
    twin = copy.deepcopy(model)
    for factor in (1, 4):
        x = torch.randn(5, 32, device=device) * factor
        with torchfp8.monitor(model) as report:
            checkpoint(model, x, use_reentrant=False).relu_().sum().backward()
        twin(x).relu_().sum().backward()
        assert_identical(gradients(model), gradients(twin))
    assert by_operand(report)["2", "grad_output"].amax == 1
    assert all(record.snr_db > 5 for record in report)


def test_the_flat_dict(device):
    model = converted_copy(mlp(device))
    with torchfp8.monitor(model) as report, torch.autocast(device, torch.bfloat16):
        model(torch.full((4, 32), 3.0, device=device)).sum().backward()
    flat = report.as_dict()
    assert len(flat) == 2 * (3 * 4 + 1)
    assert {type(value) for value in flat.values()} == {float}
    assert flat["fp8/0/input/amax"] == report.as_dict(prefix="")["0/input/amax"] == 3


def test_a_report_pickles_without_an_iterator():
    """Python 3.12 warns of pickling those of itertools, and 3.14 refuses."""
    model = converted_copy(mlp("cpu"))
    with torchfp8.monitor(model) as report:
        model(torch.randn(4, 32)).sum().backward()
    pickled = pickle.dumps(report)
    assert b"itertools" not in pickled
    assert list(pickle.loads(pickled)) == list(report)


def test_a_cast_without_noise_has_an_infinite_ratio(device):
    layer = converted_copy(nn.Linear(32, 16, device=device), "rowwise")
    for value in (0.0, 1.0):
        with torchfp8.monitor(layer) as report:
            layer(torch.full((4, 32), value, device=device))
        record = by_operand(report)["", "input"]
        assert (record.snr_db, record.flushed, record.saturated) == (math.inf, 0, 0)


def test_layers_that_never_ran_are_named(device):
    model = converted_copy(mlp(device))
    with torchfp8.monitor(model) as report, torch.inference_mode():
        model[0](torch.randn(4, 32, device=device))
    assert report.uncalled == ["2"]
    assert str(report).endswith("Never called in FP8: 2")


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        return func(*args, **(kwargs or {}))


def operators_run(model, x):
    with OperatorLog() as log:
        torch.autograd.grad(model(x).sum(), model[0].weight)
    return log.operators


def test_it_never_waits_for_the_device_and_leaves_nothing_behind(device):
    model, x = converted_copy(mlp(device)), torch.randn(4, 32, device=device)
    before = operators_run(model, x)
    with pytest.raises(KeyError), torchfp8.monitor(model):  # noqa: PT012 (the exit is under test)
        during = operators_run(model, x)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        raise KeyError
    assert len(during) > len(before)
    assert torch.ops.aten._local_scalar_dense.default not in during
    for each in (model, *copies):
        assert operators_run(each, x) == before


def test_monitors_nest(device):
    model, x = converted_copy(mlp(device)), torch.ones(4, 32, device=device)
    with torchfp8.monitor(model) as outer:
        with torchfp8.monitor(model[0]) as inner:
            model(x * 2)
        model(x)
    assert by_operand(outer)["0", "input"].amax == by_operand(inner)["", "input"].amax == 2


def test_a_compiled_model_is_monitored_without_recompiling(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(converted_copy(mlp(device)), backend=backend, fullgraph=True)
    x = torch.randn(4, 32, device=device)
    expected = model(x)
    with torchfp8.monitor(model) as report:
        model(x).sum().backward()
    assert_identical(model(x), expected)
    assert (len(report), len(graphs)) == (6, 1)


def test_an_unconverted_model_is_refused():
    with pytest.raises(ValueError, match="convert_to_float8 first"), torchfp8.monitor(mlp("cpu")):
        pass
