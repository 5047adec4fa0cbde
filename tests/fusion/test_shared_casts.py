import copy
import gc
import pickle
import weakref

import pytest
import torch
from fusion_support import (
    PRESETS,
    Qkv,
    Reads,
    assert_identical,
    converted,
    results,
    without_sharing,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torchfp8

SHAPE = (3, 16, 32)


def fp8_storages_saved_by(model, x):
    saved = []

    def note(tensor):
        if tensor.dtype == torch.float8_e4m3fn:
            saved.append(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return {storage.data_ptr() for storage in saved}


@pytest.mark.parametrize("recipe", PRESETS)
def test_siblings_cast_their_input_once_with_the_same_results(device, recipe):
    model = Qkv().to(device)
    shared, apart = converted(model, recipe), without_sharing(model, recipe)
    for step in range(3):
        x = torch.randn(SHAPE, device=device) * (step + 1)
        assert_identical(results(shared, x), results(apart, x))
    for candidate, casts in ((shared, 1), (apart, 3)):
        with Reads() as reads:
            candidate(x)
        assert reads.casts[SHAPE] == casts


def test_siblings_save_one_copy(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    assert len(fp8_storages_saved_by(converted(model), x)) == 1
    assert len(fp8_storages_saved_by(without_sharing(model), x)) == 3


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_compiled_siblings_cast_their_input_once(device, recipe):
    casts = []

    def count(graph, inputs):
        quantize = torch.ops.torchfp8.quantize.default
        nodes = graph.graph.find_nodes(op="call_function", target=quantize)
        casts.extend(node for node in nodes if node.args[0].meta["val"].shape == SHAPE)
        return graph

    backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
    torch._dynamo.reset()
    model, x = converted(Qkv().to(device), recipe), torch.randn(SHAPE, device=device)
    torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(x.requires_grad_())
    assert len(casts) == 1


def through_data(x):
    x.data.mul_(3)


def through_numpy(x):
    x.detach().numpy()[0] = 7


class Changes(Qkv):
    """Each subclass changes the input between two layers."""

    def forward(self, x):
        x = x.clone()
        return self.q(x) + self.k(self.change(x))


class InPlace(Changes):
    def change(self, x):
        return x.mul_(3)


class ThroughAView(Changes):
    def change(self, x):
        x[1].add_(5)
        return x


class ThroughDetach(Changes):
    def change(self, x):
        x.detach().mul_(3)
        return x


class ThroughData(Changes):
    def change(self, x):
        through_data(x)
        return x


class ThroughNumpy(Changes):
    def change(self, x):
        if x.is_cpu:
            through_numpy(x)
        return x


class OtherLayout(Changes):
    def change(self, x):
        return x.as_strided(x.shape, (1, 3, 48))


class FreedAndReallocated(Qkv):
    def forward(self, x):
        return self.q(x + 1) + self.k(x + 2) + self.v(x + 3)


@pytest.mark.parametrize(
    "kind",
    [InPlace, ThroughAView, ThroughDetach, ThroughData, ThroughNumpy, OtherLayout],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_changed_input_is_cast_again(device, kind, mode):
    model, x = kind().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted(model), without_sharing(model)
    with mode():
        assert_identical(shared(x), apart(x))


def test_a_new_tensor_at_an_old_address_is_cast_again(device):
    model, x = FreedAndReallocated().to(device), torch.randn(SHAPE, device=device)
    assert_identical(results(converted(model), x), results(without_sharing(model), x))


def test_a_hook_that_writes_through_data_is_seen(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted(model), without_sharing(model)
    for each in (shared, apart):
        each.k.register_forward_pre_hook(lambda module, args: through_data(args[0]))
    assert_identical(shared(x.clone()), apart(x.clone()))


def test_nothing_is_remembered_between_calls(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted(model), without_sharing(model)
    shared(x)
    through_data(x)
    assert_identical(shared(x), apart(x))


def test_siblings_with_other_recipes_or_needs_get_their_own_casts(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    model.q.requires_grad_(False)
    shared, apart = converted(model), without_sharing(model)
    for each in (shared, apart):
        torchfp8.convert_to_float8(each.v, "blockwise")
    assert_identical(results(shared, x), results(apart, x))


class Fails(Qkv):
    def forward(self, x):
        self.q(x)
        raise LookupError


@pytest.mark.parametrize("kind", [Qkv, Fails])
def test_no_tensor_outlives_the_call(device, kind):
    model, x = converted(kind().to(device)), torch.randn(SHAPE, device=device)
    casts = []

    def note(tensor):
        if tensor.dtype == torch.float8_e4m3fn:
            casts.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        if kind is Fails:
            with pytest.raises(LookupError):
                model(x)
        else:
            model(x)
    tensor, storage = weakref.ref(x), StorageWeakRef(x.untyped_storage())
    del x
    gc.collect()
    assert casts
    assert all(cast.expired() for cast in casts)
    assert tensor() is None
    assert storage.expired()


class CheckpointsOne(Qkv):
    reentrant = False

    def forward(self, x):
        return self.q(x) + checkpoint(self.k, x, use_reentrant=self.reentrant) + self.v(x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_a_checkpoint_among_siblings(device, recipe, reentrant):
    model = CheckpointsOne().to(device)
    model.reentrant = reentrant
    shared, apart = converted(model, recipe), without_sharing(model, recipe)
    for step in range(3):
        x = torch.randn(SHAPE, device=device) * (step + 1)
        assert_identical(results(shared, x), results(apart, x))


def test_copies_share_too_and_converting_back_leaves_no_hook(device):
    model, x = converted(Qkv().to(device)), torch.randn(SHAPE, device=device)
    torchfp8.convert_to_float8(model)
    assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert len(fp8_storages_saved_by(twin, x)) == 1
        torchfp8.convert_from_float8(twin)
        assert not twin._forward_pre_hooks
        assert not twin._forward_hooks
        assert not twin._forward_hooks_always_called


def test_a_chain_of_layers_gets_no_hooks():
    model = converted(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
    assert not model._forward_pre_hooks
