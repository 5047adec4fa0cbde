"""A canary for each fragile use of private torch, so that a new release fails here, and by name."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torchfp8 import _torch_compat as compat


def seen_by(probe, wrap):
    """What `probe` returns in each run of a function that `wrap` calls, backward included."""
    seen = []

    def function(x):
        seen.append(probe())
        return x.sin().sin()

    wrap(function, torch.ones(2, requires_grad=True)).sum().backward()
    return seen


checkpointed = partial(checkpoint, use_reentrant=False)


def test_backward_pass_id():
    assert [x is None for x in seen_by(compat.backward_pass_id, checkpointed)] == [True, False]


def test_call_as_backward_ends():
    x, grads = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: compat.call_as_backward_ends(lambda: grads.append(x.grad.item())))
    y.backward()
    assert grads == [2]


def test_saved_tensor_hooks():
    forward, recomputation = seen_by(compat.saved_tensor_hooks, checkpointed)
    assert len({compat.saved_tensor_hooks(), forward, recomputation}) == 3


def test_in_function_forward():
    reentrant = partial(checkpoint, use_reentrant=True)
    assert seen_by(compat.in_function_forward, reentrant) == [True, False]
    with torch.inference_mode():
        assert not compat.in_function_forward()


def test_is_compiler_running():
    seen = []

    def backend(graph, inputs):
        seen.append(compat.is_compiler_running())
        return graph

    torch.compile(torch.sin, backend=backend)(torch.ones(1))
    assert [*seen, compat.is_compiler_running()] == [True, False]


def test_tensor_without_memory():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    hollow = compat.tensor_without_memory(Hollow, (2,), None, torch.float32, "cpu", "it is hollow")
    with pytest.raises(RuntimeError, match="it is hollow"):
        hollow.untyped_storage().data_ptr()


def test_written_by():
    aten, (a, b, c) = torch.ops.aten, "abc"
    assert compat.written_by(aten.add.Tensor, (a, b), {}) == []
    assert compat.written_by(aten.add.out, (a, b), {"out": c}) == [c]
    assert compat.written_by(aten._foreach_add_.List, ([a, b], [c, c]), {}) == [a, b]
    assert compat.written_by(torch.ops.c10d.allreduce_.default, ([a],), {}) == [a]


def test_in_selective_checkpoint():
    contexts = partial(create_selective_checkpoint_contexts, [])
    selective = partial(checkpointed, context_fn=contexts)
    assert seen_by(compat.in_selective_checkpoint, selective) == [True, True]
    assert seen_by(compat.in_selective_checkpoint, checkpointed) == [False, False]


def test_in_func_transform():
    assert seen_by(compat.in_func_transform, lambda f, x: torch.vmap(f)(x)) == [True]
    assert not compat.in_func_transform()


def test_hooks_around_knows_every_kind():
    module, registry = nn.ReLU(), nn.modules.module
    for register in (
        module.register_forward_pre_hook,
        module.register_forward_hook,
        module.register_full_backward_pre_hook,
        module.register_full_backward_hook,
        registry.register_module_forward_pre_hook,
        registry.register_module_forward_hook,
        registry.register_module_full_backward_pre_hook,
        registry.register_module_full_backward_hook,
    ):
        with register(print):
            assert list(compat.hooks_around(module)) == [print]
            assert compat.has_hooks(module)
        assert not compat.has_hooks(module)


def test_remove_forward_hook():
    module, blank = nn.ReLU(), vars(nn.ReLU())
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print, always_call=True)
    compat.remove_forward_hook(module, print)
    assert vars(module) == blank


def test_wrap_newest_pre_hook():
    module = nn.Identity()
    for addend in (1, 2):
        module.register_forward_pre_hook(lambda _, args, addend=addend: args[0] + addend)
    compat.wrap_newest_pre_hook(module, lambda hook: lambda *args: 10 * hook(*args))
    assert module(0) == 30


def test_after_ddp_forward(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, seen = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), []
        compat.after_ddp_forward(model, seen.append)
        output = model(torch.ones(1))
    finally:
        dist.destroy_process_group()
    assert [x is output for x in seen] == [True]


def compiled_with_graphs(function, **options):
    graphs = []
    return torch.compile(function, backend=lambda g, _: graphs.append(g) or g, **options), graphs


def test_never_starts_a_graph():
    @compat.never_starts_a_graph
    def double(x):
        return 2 * x

    for function, count in ((double, 0), (lambda x: double(x), 1)):
        compiled, graphs = compiled_with_graphs(function)
        assert (compiled(torch.ones(1)), len(graphs)) == (2, count)


def test_opaque_to_dynamo():
    @compat.opaque_to_dynamo
    def double(x):
        return 2 * x

    def traced(x):
        compat.register_opaque()
        return double(x)

    compiled, graphs = compiled_with_graphs(traced, fullgraph=True)
    assert compiled(torch.ones(1)).item() == 2
    assert double in [node.target for node in graphs[0].graph.nodes]


def test_never_compiled():
    was_compiling = compat.never_compiled(lambda: torch.compiler.is_compiling())
    assert compiled_with_graphs(lambda x: (x + 1, was_compiling()))[0](torch.ones(1))[1] is False


def test_change_while_tracing():
    holder = nn.Identity()

    def inner(x):
        compat.change_while_tracing(lambda value: setattr(holder, "factor", value), 3)
        return x * holder.factor

    compiled, _ = compiled_with_graphs(lambda x: checkpointed(inner, x), fullgraph=True)
    assert compiled(torch.ones(1, requires_grad=True)).item() == 3


def test_untraced():
    class Lazy:
        def __getattr__(self, name):
            if name != "made":
                raise AttributeError(name)
            return vars(self).setdefault(name, torch.zeros(1))

    holders = [Lazy() for _ in range(3)]
    compiled, graphs = compiled_with_graphs(lambda site: site["view"].made.add_(1), fullgraph=True)
    for holder in holders[:2]:
        compiled({"view": compat.untraced(holder)})
    assert [vars(holder).get("made") for holder in holders] == [1, 1, None]
    assert len(graphs) == 1


def test_autocast_widens(device):
    x = torch.ones(8, device=device, dtype=torch.bfloat16)
    for name in ("layer_norm", "rms_norm"):
        assert not compat.autocast_widens(name, device)
        with torch.autocast(device, torch.bfloat16):
            is_wide = getattr(nn.functional, name)(x, (8,)).dtype == torch.float32
            assert compat.autocast_widens(name, device) == is_wide


def test_is_compiled():
    plain, in_place = torch.nn.ReLU(), torch.nn.ReLU()
    in_place.compile(backend="eager")
    modules = (plain, in_place, torch.compile(plain, backend="eager"))
    assert list(map(compat.is_compiled, modules)) == [False, True, True]


def test_set_while_tracing():
    class Flags:
        traced = False

    def function(x, flags):
        compat.set_while_tracing(flags, "traced")
        return x.sin()

    first, second = Flags(), Flags()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    for flags in (first, second):
        compiled(torch.ones(2), flags)
    assert (first.traced, second.traced) == (True, False)


def test_base_of():
    x = torch.ones(2, 3, 4)
    assert compat.base_of(x.mT[1:]) is compat.base_of(x) is x
    assert compat.base_of(x.mT.contiguous()) is not x


def test_show_grouped_mm_to_modes():
    class Replaces(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -args[0] if func is torch._grouped_mm else func(*args, **(kwargs or {}))

    def function(x):
        compat.show_grouped_mm_to_modes()
        with Replaces():
            return torch._grouped_mm(x, x)

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)) == -1


def test_grouped_mms():
    x, weight, ends = torch.ones(3, 4), torch.ones(1, 4, 4), torch.tensor([3], dtype=torch.int32)
    assert all(grouped_mm(x, weight, ends).eq(4).all() for grouped_mm in compat.GROUPED_MMS)


def test_is_exporting():
    class Marks(nn.Module):
        def forward(self, x):
            return x + compat.is_exporting()

    x = torch.zeros(1)
    assert compiled_with_graphs(Marks(), fullgraph=True)[0](x).item() == 0
    for strict in (False, True):
        assert torch.export.export(Marks(), (x,), strict=strict).module()(x).item() == 1


def test_is_tracing_operators():
    seen = [compat.is_tracing_operators()]
    with FakeTensorMode():
        seen.append(compat.is_tracing_operators())
    make_fx(lambda: seen.append(compat.is_tracing_operators()))()
    assert seen == [False, True, True]


def test_watch_for_writes(device):
    x = torch.ones(4, device=device)
    address = x.data_ptr()
    assert compat.watch_for_writes(x)
    assert (x.sum().item(), compat.is_watched(x)) == (4, True)
    x.data.add_(1)
    assert (compat.is_watched(x), x.data_ptr(), x.sum().item()) == (False, address, 8)
    assert not compat.watch_for_writes(torch.frombuffer(bytearray(4), dtype=torch.uint8))
