import gc

import pytest
import torch
from support import PRESETS, Reads, assert_identical, converted_copy, results
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

WEIGHT = (48, 32)


def layer_pair(device, recipe="tensorwise"):
    layer = nn.Linear(*WEIGHT[::-1], device=device)
    return converted_copy(layer, recipe), converted_copy(layer, recipe)


@pytest.mark.parametrize("recipe", PRESETS)
def test_microbatches_cast_the_weight_once_with_the_same_results(device, recipe):
    reusing, plain = layer_pair(device, recipe)
    batches = torch.randn(4, 20, 32, device=device)
    with Reads() as usual:
        expected = [results(plain, x) for x in batches]
    with torchfp8.reuse_weights(reusing), Reads() as reads:
        actual = [results(reusing, x) for x in batches]
    assert_identical(actual, expected)
    assert (reads.casts[WEIGHT], usual.casts[WEIGHT]) == (1, 8)


class WritesData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-0.1)


def load_doubled(layer):
    layer.load_state_dict({key: 2 * value for key, value in layer.state_dict().items()})


def replace_data(layer):
    layer.weight.data = 2 * layer.weight.data


UPDATES = {
    "plain": lambda layer: torch.optim.AdamW(layer.parameters(), 0.1, foreach=False).step(),
    "foreach": lambda layer: torch.optim.AdamW(layer.parameters(), 0.1, foreach=True).step(),
    "fused": lambda layer: torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step(),
    "through data": lambda layer: WritesData(layer.parameters()).step(),
    "load_state_dict": load_doubled,
    "init": lambda layer: nn.init.constant_(layer.weight, 0.25),
    "new data": replace_data,
    "write through data": lambda layer: layer.weight.data.mul_(2),
    "a row through data": lambda layer: layer.weight.data[3].zero_(),
    "write through DLPack": lambda layer: torch.from_dlpack(layer.weight.detach()).mul_(2),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(3 * layer.weight)),
}


@pytest.mark.parametrize("update", UPDATES)
def test_any_update_invalidates(device, update):
    reusing, plain = layer_pair(device)
    x = torch.randn(20, 32, device=device)
    before = results(plain, x)
    UPDATES[update](plain)
    with torchfp8.reuse_weights(reusing):
        results(reusing, x)
        UPDATES[update](reusing)
        after = results(reusing, x)
    assert_identical(after, results(plain, x))
    assert not torch.equal(after[0], before[0])


def test_the_casts_are_freed_when_the_block_ends(device):
    casts = []

    class NoteCasts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.torchfp8.quantize.default and args[0].shape == WEIGHT:
                casts.append(StorageWeakRef(result[0].untyped_storage()))
            return result

    layer, _ = layer_pair(device)
    with torchfp8.reuse_weights(layer):
        with NoteCasts():
            results(layer, torch.randn(20, 32, device=device))
        gc.collect()
        assert [cast.expired() for cast in casts] == [False]
    assert casts[0].expired()


def test_an_unconverted_model_is_refused():
    with pytest.raises(ValueError, match="convert_to_float8"), torchfp8.reuse_weights(nn.ReLU()):
        pass


class PerturbsThenCalls(torch.optim.Optimizer):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(0.1)
        return closure()


def test_an_optimizers_closure_sees_the_present_weights(device):
    layer, x = layer_pair(device)[0], torch.randn(20, 32, device=device)
    with torchfp8.reuse_weights(layer):
        layer(x)
        inside = PerturbsThenCalls(layer.parameters(), {}).step(lambda: layer(x))
        after = layer(x)
    assert_identical([inside, after], [layer(x)] * 2)


def test_a_step_leaves_other_and_frozen_weights_alone(device):
    model = converted_copy(nn.Sequential(*(nn.Linear(n, n + 16) for n in (32, 48, 64))).to(device))
    model[2].requires_grad_(False)
    optimizer = torch.optim.SGD([*model[0].parameters(), *model[2].parameters()])
    x = torch.randn(20, 32, device=device)
    with torchfp8.reuse_weights(model), Reads() as reads:
        for _ in range(3):
            results(model, x)
            optimizer.step()
    assert [reads.casts[tuple(layer.weight.shape)] for layer in model] == [3, 1, 1]


def test_a_step_of_master_copies_drops_the_casts(device):
    layer, x = layer_pair(device)[0], torch.randn(20, 32, device=device)
    optimizer = torch.optim.SGD([layer.weight.detach().clone().requires_grad_()])
    with torchfp8.reuse_weights(layer):
        layer(x)
        optimizer.step()
        layer.weight.data.mul_(2)
        actual = layer(x)
    assert_identical(actual, layer(x))


def test_a_graph_that_outlives_its_backward_holds_no_cast(device):
    layer, casts = layer_pair(device)[0], []

    class NoteCasts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.torchfp8.quantize.default and args[0].shape == WEIGHT:
                casts.append(StorageWeakRef(result[2].untyped_storage()))
            return result

    with torchfp8.reuse_weights(layer), NoteCasts():
        loss = layer(torch.randn(20, 32, device=device, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    assert not casts[0].expired()
    loss.backward()
    assert casts[0].expired()


def test_a_weight_that_outgrew_its_history_is_not_kept_clipped(device):
    reusing, plain = layer_pair(device, "delayed")
    x = torch.randn(20, 32, device=device)
    for layer in (reusing, plain):
        results(layer, x)
        load_doubled(layer)
    with torchfp8.reuse_weights(reusing):
        actual = [results(reusing, x)[0] for _ in range(2)]
    assert_identical(actual[1], [results(plain, x)[0] for _ in range(2)][1])


def test_a_merged_adapter_and_its_unmerging_are_seen(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(layer_pair(device)[0]), config)
    x = torch.randn(20, 32, device=device)
    for change in (model.merge_adapter, model.unmerge_adapter):
        with torchfp8.reuse_weights(model):
            model(x)
            change()
            inside = model(x)
        assert_identical(inside, model(x))


def test_weights_in_one_buffer_each_see_a_write_to_it(device):
    model = nn.ModuleList(layer_pair(device))
    buffer, x = torch.randn(2, *WEIGHT, device=device), torch.randn(20, 32, device=device)
    model[0].weight.data, model[1].weight.data = buffer
    with torchfp8.reuse_weights(model):
        for _ in range(2):
            buffer.data.mul_(2)
            inside = [layer(x) for layer in model]
    assert_identical(inside, [layer(x) for layer in model])


def test_memory_that_cannot_be_watched_is_cast_as_usual():
    layer, x = layer_pair("cpu")[0].share_memory(), torch.randn(20, 32)
    with torchfp8.reuse_weights(layer), pytest.warns(UserWarning, match="cannot be seen"):
        layer(x)
    with torchfp8.reuse_weights(layer), Reads() as reads:
        layer(x), layer(x)
    assert reads.casts[WEIGHT] == 2


def test_neither_a_dry_run_nor_a_trace_shares_casts_with_real_calls(device):
    (layer, plain), x = layer_pair(device), torch.randn(20, 32, device=device)
    with torchfp8.reuse_weights(layer):
        with FakeTensorMode(allow_non_fake_inputs=True):
            layer(torch.empty(20, 32, device=device))
        assert_identical(layer(x), plain(x))
        graph = make_fx(lambda weight, x: torch.func.functional_call(layer, {"weight": weight}, x))
        traced = graph(layer.weight, x)
    assert_identical(
        traced(2 * layer.weight, x),
        torch.func.functional_call(plain, {"weight": 2 * plain.weight}, x),
    )
