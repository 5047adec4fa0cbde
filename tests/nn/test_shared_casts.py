import contextlib
import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from support import (
    PRESETS,
    Block,
    Qkv,
    Reads,
    assert_identical,
    converted_copy,
    results,
    without_sharing,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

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
    shared, apart = converted_copy(model, recipe), without_sharing(model, recipe)
    for step in range(3):
        x = torch.randn(SHAPE, device=device) * (step + 1)
        assert_identical(results(shared, x), results(apart, x))
    for candidate, casts in ((shared, 3 if recipe == "delayed" else 1), (apart, 3)):
        with Reads() as reads:
            candidate(x)
        assert reads.casts[SHAPE] == casts


def test_siblings_save_one_copy(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    assert len(fp8_storages_saved_by(converted_copy(model), x)) == 1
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
    model, x = converted_copy(Qkv().to(device), recipe), torch.randn(SHAPE, device=device)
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


@torchfp8.allow_shared_casts
class VouchedChanges(Qkv):
    def forward(self, x):
        x = x.clone()
        return self.q(x) + self.k(self.change(x))


class InPlace(VouchedChanges):
    def change(self, x):
        return x.mul_(3)


class ThroughAView(VouchedChanges):
    def change(self, x):
        x[1].add_(5)
        return x


class ThroughDetach(VouchedChanges):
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


class OtherLayout(VouchedChanges):
    def change(self, x):
        return x.as_strided(x.shape, (1, 3, 48))


@torchfp8.allow_shared_casts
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
    shared, apart = converted_copy(model), without_sharing(model)
    with mode():
        assert_identical(shared(x), apart(x))


def test_a_new_tensor_at_an_old_address_is_cast_again(device):
    model, x = FreedAndReallocated().to(device), torch.randn(SHAPE, device=device)
    assert_identical(results(converted_copy(model), x), results(without_sharing(model), x))


def test_a_hook_that_writes_through_data_is_seen(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted_copy(model), without_sharing(model)
    for each in (shared, apart):
        each.k.register_forward_pre_hook(lambda module, args: through_data(args[0]))
    assert_identical(shared(x.clone()), apart(x.clone()))


def test_nothing_is_remembered_between_calls(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted_copy(model), without_sharing(model)
    shared(x)
    through_data(x)
    assert_identical(shared(x), apart(x))


def test_siblings_with_other_recipes_or_needs_get_their_own_casts(device):
    model, x = Qkv().to(device), torch.randn(SHAPE, device=device)
    model.q.requires_grad_(False)
    shared, apart = converted_copy(model), without_sharing(model)
    for each in (shared, apart):
        torchfp8.convert_to_float8(each.v, "blockwise")
    assert_identical(results(shared, x), results(apart, x))


@torchfp8.allow_shared_casts
class Fails(Qkv):
    def forward(self, x):
        self.q(x)
        raise LookupError


@pytest.mark.parametrize("kind", [Qkv, Fails])
def test_no_tensor_outlives_the_call(device, kind):
    model, x = converted_copy(kind().to(device)), torch.randn(SHAPE, device=device)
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


@torchfp8.allow_shared_casts
class CheckpointsOne(Qkv):
    reentrant = False

    def forward(self, x):
        return self.q(x) + checkpoint(self.k, x, use_reentrant=self.reentrant) + self.v(x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_a_checkpoint_among_siblings(device, recipe, reentrant):
    model = CheckpointsOne().to(device)
    model.reentrant = reentrant
    shared, apart = converted_copy(model, recipe), without_sharing(model, recipe)
    for step in range(3):
        x = torch.randn(SHAPE, device=device) * (step + 1)
        assert_identical(results(shared, x), results(apart, x))


def test_copies_share_too_and_converting_back_restores_the_class(device):
    model, x = converted_copy(Qkv().to(device)), torch.randn(SHAPE, device=device)
    torchfp8.convert_to_float8(model)
    assert type(model).__name__ == "Qkv"
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert len(fp8_storages_saved_by(twin, x)) == 1
        assert type(torchfp8.convert_from_float8(twin)) is Qkv


def test_a_chain_of_layers_keeps_its_class():
    assert (
        type(converted_copy(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))) is nn.Sequential
    )


class Unvouched(Qkv):
    def forward(self, x):
        return self.q(x) + self.k(x) + self.v(x)


def sharing_of(model):
    return [record.shares_in for record in torchfp8.summary(model)]


def test_only_a_forward_that_was_vouched_for_shares_and_summary_shows_which():
    class Inherits(Qkv):
        pass

    x = torch.randn(SHAPE)
    for kind, copies, parent in ((Unvouched, 3, None), (Inherits, 1, "Inherits")):
        model = converted_copy(kind())
        assert len(fp8_storages_saved_by(model, x)) == copies
        assert sharing_of(model) == [parent] * 3
    assert "shares casts in Inherits" in str(torchfp8.summary(model))
    with pytest.raises(TypeError, match="cls is a Qkv"):
        torchfp8.allow_shared_casts(Qkv())


def writing_forward(self, x):
    first = self.q(x)
    through_data(x)
    return first + self.k(x)


def patch_the_class(model):
    type(model).__mro__[-3].forward = writing_forward


def patch_the_instance(model):
    model.forward = partial(writing_forward, model)


def patch_a_layer(model):
    inner = model.k.forward
    model.k.forward = lambda x: (through_data(x), inner(x))[1]


def hook_a_layer(model):
    model.q.register_forward_hook(lambda module, args, output: through_data(args[0]))


@pytest.mark.parametrize(
    "patch", [patch_the_class, patch_the_instance, patch_a_layer, hook_a_layer]
)
def test_code_that_comes_after_conversion_is_not_trusted(patch):
    @torchfp8.allow_shared_casts
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.q(x) + self.k(x)

    model, x = Own(), torch.randn(SHAPE)
    shared, apart = converted_copy(model), without_sharing(model)
    assert sharing_of(shared) == ["Own"] * 2
    for each in (shared, apart):
        patch(each)
    assert_identical(shared(x.clone()), apart(x.clone()))
    assert sharing_of(shared) == [None] * 2


def test_a_global_hook_is_not_trusted():
    def write(module, args):
        if isinstance(module, nn.Linear):
            through_data(args[0])

    model, x = Qkv(), torch.randn(SHAPE)
    shared, apart = converted_copy(model), without_sharing(model)
    with nn.modules.module.register_module_forward_pre_hook(write):
        assert_identical(shared(x.clone()), apart(x.clone()))


@torchfp8.allow_shared_casts
class Interrupted(Qkv):
    def forward(self, x):
        self.q(x)
        raise KeyboardInterrupt


def test_an_interrupt_leaves_nothing_open():
    model, x = converted_copy(Interrupted()), torch.randn(SHAPE)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    model.q(x)
    through_data(x)
    assert_identical(model.k(x), model.k(x.clone()))


@torchfp8.allow_shared_casts
class Counts(Qkv):
    calls = 0

    def forward(self, x):
        self.calls += isinstance(self, Counts) and isinstance(self.q, nn.Linear)
        return super().forward(x) + self.k(input=x) * self.q.weight[0, 0]


def test_a_forward_may_use_its_module_as_it_likes(device):
    model, x = Counts().to(device), torch.randn(SHAPE, device=device)
    shared, apart = converted_copy(model), without_sharing(model)
    assert_identical(shared(x), apart(x))
    assert shared.calls == 1
    assert len(fp8_storages_saved_by(shared, x)) == 2


@torchfp8.allow_shared_casts
class CheckpointsAMethod(Qkv):
    def inner(self, x):
        return self.q(x) * self.k(x)

    def forward(self, x):
        return self.v(x) + saving_casts(self.inner, x)


def saving_casts(function, x):
    saved = [torch.ops.torchfp8.quantize.default, torch.ops.torchfp8._amax_candidates.default]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("reuses", [False, True])
@pytest.mark.parametrize("where", ["around the scope", "inside it", "around fused modules"])
def test_selective_checkpointing_gives_the_same_gradients(device, where, reuses):
    kind = {"inside it": CheckpointsAMethod, "around the scope": Qkv}.get(where, Block)
    model, x = (
        converted_copy(kind().to(device), fuse=kind is Block),
        torch.randn(SHAPE, device=device),
    )
    call = model if kind is CheckpointsAMethod else partial(saving_casts, model)
    plain = (lambda x: model.v(x) + model.inner(x)) if kind is CheckpointsAMethod else model
    expected = results(model, x, plain)
    with torchfp8.reuse_weights(model) if reuses else contextlib.nullcontext():
        for _ in range(2):
            assert_identical(results(model, x, call), expected)


def test_blocks_of_one_class_keep_one_class():
    model = converted_copy(nn.Sequential(Qkv(), Qkv()), filter_fn=lambda _, name: name[0] == "0")
    assert type(model[0]) is type(model[1]) is not Qkv


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler"
)
def test_torchscripts_tracer_and_its_modules():
    model, x = Qkv(), torch.randn(SHAPE)
    model.scripted = torch.jit.script(nn.SiLU())
    with pytest.warns(UserWarning, match="nothing was fused"):
        model = converted_copy(model, fuse=True)
    assert_identical(torch.jit.trace(model, x, check_trace=False)(2 * x), model(2 * x))


def test_a_hook_may_go_between_a_selective_checkpoint_and_its_backward():
    model, x = converted_copy(Qkv()), torch.randn(SHAPE)

    def hooked_in_forward(x):
        with model.k.register_forward_hook(lambda *_: None):
            return saving_casts(model, x)

    assert_identical(results(model, x, hooked_in_forward), results(model, x))
