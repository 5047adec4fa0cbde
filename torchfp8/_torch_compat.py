"""The fragile uses of private torch, each with a canary in tests/test_torch_compat.py.

torch has no public form of any of them, from 2.11 to 2.16. Those that are slow to import are in
distributed/_fsdp/records.py and distributed/_tp/pipelining.py.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as module_registry
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)

Function = TypeVar("Function", bound=Callable[..., object])
Value = TypeVar("Value")
Wrapper = TypeVar("Wrapper", bound=Tensor)

#: `fully_shard` sets this on each module whose parameters it has just sharded.
FSDP_MARK = "_is_fsdp_managed_module"

#: The types that behave as ordinary tensors. A dry run's are fake.
PLAIN_TENSORS = (Tensor, nn.Parameter, FakeTensor)

_opaque: list[Callable[..., object]] = []

#: What code called before F.grouped_mm existed, and what that calls.
GROUPED_MMS = (torch._grouped_mm, torch.ops.aten._grouped_mm, torch.ops.aten._grouped_mm.default)


def backward_pass_id() -> int | None:
    """Of the backward pass that runs on this thread. A forward inside one is a recomputation."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def call_as_backward_ends(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pair. Each non-reentrant checkpoint has its own, as has each recomputation."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_function_forward() -> bool:
    """Whether this is the forward of an `autograd.Function`, as a reentrant checkpoint's is."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_selective_checkpoint() -> bool:
    """Whether a policy is recording or replaying operators, which must then come in one order."""
    kinds = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)
    return any(isinstance(mode, kinds) for mode in _get_current_dispatch_mode_stack())


def is_tracing_operators() -> bool:
    """Whether results are fake tensors, or operators are being recorded in a graph."""
    keys = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
    return torch.jit.is_tracing() or any(torch._C._get_dispatch_mode(key) for key in keys)


def is_compiler_running() -> bool:
    """Also in code that Dynamo itself calls, where `torch.compiler.is_compiling` is false."""
    return torch._guards.CompileContext.try_get() is not None


def watch_for_writes(x: Tensor) -> bool:
    """Marks x's storage copy-on-write, with no second owner. False if torch did not allocate it.

    Whoever then asks for a writable pointer removes the mark, at no copy. That shows the writes
    that raise no version: through `.data`, by a collective, or in another library's kernel.
    """
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    return True


def is_watched(x: Tensor) -> bool:
    return torch._C._is_cow_tensor(x)  # type: ignore[attr-defined]


def checkpoint_like(operator: Any, known: Any, arguments: Callable[..., Sequence[object]]) -> None:
    """Where a selective checkpoint's policy would recompute `operator`, asks it about `known`.

    `arguments` translates the operator's. It serves eager and compiled code alike.
    """

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> object:
        policy: Any = vars(mode).get("policy_fn")  # After torch 2.11, recomputation has none.

        def for_both(context: object, _: object, *args: object, **kwargs: object) -> object:
            answer = policy(context, func, *args, **kwargs)
            is_default = answer is False or answer == CheckpointPolicy.PREFER_RECOMPUTE
            return policy(context, known, *arguments(*args)) if is_default else answer

        mode.policy_fn = for_both
        try:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        finally:
            mode.policy_fn = policy

    for kind in (_CachingTorchDispatchMode, _CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(operator, kind, rule)


def in_func_transform() -> bool:
    """Under `torch.func`, a tensor's type does not show that it is wrapped."""
    return torch._C._are_functorch_transforms_active()


def has_hooks(module: nn.Module) -> bool:
    """Whether `hooks_around` would give any."""
    own = module._forward_pre_hooks or module._forward_hooks
    own = own or module._backward_pre_hooks or module._backward_hooks
    return len(own) > 0 or bool(module_registry._has_any_global_hook())


def hooks_around(module: nn.Module) -> Iterator[Callable[..., object]]:
    """The hooks that a call of `module` runs, in forward or backward, global ones included."""
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        module_registry._global_forward_pre_hooks,
        module_registry._global_forward_hooks,
        module_registry._global_backward_pre_hooks,
        module_registry._global_backward_hooks,
    ):
        if hooks:
            yield from hooks.values()


def remove_forward_hook(module: nn.Module, hook: Callable[..., object]) -> None:
    """Removes it before and after forward. A copy of a module has no handle to do that with."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, each in hooks.items() if each is hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def wrap_newest_pre_hook(module: nn.Module, wrap: Callable[[Any], Callable[..., object]]) -> None:
    hooks = module._forward_pre_hooks
    key = next(reversed(hooks))
    hooks[key] = wrap(hooks[key])


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, FSDP_MARK, False)


def after_ddp_forward(wrapper: DistributedDataParallel, hook: Callable[[object], None]) -> None:
    """Calls `hook` with each output. A forward hook would miss the composable `replicate`."""
    vars(wrapper)["_post_forward"] = _AfterDdpForward(wrapper, hook)


class _AfterDdpForward:
    def __init__(self, wrapper: DistributedDataParallel, hook: Callable[[object], None]) -> None:
        self.wrapper, self.hook = weakref.ref(wrapper), hook

    def __reduce__(self) -> tuple[object, ...]:
        return _AfterDdpForward, (self.wrapper(), self.hook)

    def __call__(self, output: object) -> object:
        wrapper: Any = self.wrapper()
        output = type(wrapper)._post_forward(wrapper, output)
        if not wrapper._use_python_reducer:  # That one is compiled whole, and cannot call out.
            self.hook(output)
        return output


def is_compiled(module: nn.Module) -> bool:
    """Whether it is what `torch.compile` returned, or has had its `compile` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def tensor_without_memory(
    cls: type[Wrapper],
    shape: Sequence[int],
    stride: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
    refusal: str,
) -> Wrapper:
    """A subclass's instance. C++ that would follow its null pointer, as DLPack does, raises."""
    tensor = Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, refusal)
    return tensor


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`. Dynamo can tell this, but no storage."""
    return x if x._base is None else x._base


def shard_of(dtensor: Any) -> Tensor:
    """What `to_local()` returns, or returns a view of."""
    return dtensor._local_tensor


def written_by(func: Any, args: Sequence[object], kwargs: dict[str, Any]) -> list[object]:
    """The arguments that an operator writes to, and the items of those that are lists."""
    arguments = func._schema.arguments
    given = {each.name: value for each, value in zip(arguments, args, strict=False)} | kwargs
    names = [each.name for each in arguments if each.is_write]
    # The schemas of collectives and of batch normalization leave out what they write.
    if func.namespace == "c10d" and func.name().endswith("_"):
        names.append(arguments[0].name)
    if given.get("training"):
        names += ["running_mean", "running_var"]
    return tree_leaves([given.get(name) for name in names]) if names else []


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its slow import of Dynamo."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def never_starts_a_graph(function: Function) -> Function:
    """Dynamo traces it as part of a caller, and otherwise lets it run."""
    frames: Any = torch._C._dynamo.eval_frame  # This is `skip_code`, without Dynamo's slow import.
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def change_while_tracing(change: Callable[[Value], None], value: Value) -> None:
    """Dynamo refuses side effects inside a checkpoint, unless they are made through this."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change, value)


def set_while_tracing(target: object, flag: str) -> None:
    """Sets the attribute to True as Dynamo traces this. The compiled code gains no work."""
    torch._dynamo.comptime.comptime(_set_traced_flag)


def _set_traced_flag(context: Any) -> None:
    target = context.get_local("target")._i_will_not_complain_if_bc_breaks_VariableTracker()
    # A copy that Dynamo made in the traced code has no object yet.
    if (value := getattr(target, "value", None)) is not None:
        setattr(value, context.get_local("flag").as_python_constant(), True)


def untraced(holder: Value) -> Value:
    """A view of `holder`, whose `__getattr__` Dynamo calls, in guards too, and does not trace."""
    return weakref.proxy(holder)


def opaque_to_dynamo(function: Function) -> Function:
    """`torch.compiler.allow_in_graph`, put off until traced code calls `register_opaque`."""
    _opaque.append(function)
    return function


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo: it runs, untraced."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_dynamo
def register_opaque() -> bool:
    torch.compiler.allow_in_graph(_opaque)
    return True


@constant_to_dynamo
def show_grouped_mm_to_modes() -> bool:
    """Has Dynamo pass `torch._grouped_mm` to a TorchFunctionMode, as eager code does."""
    torch._dynamo.variables.torch.get_overridable_functions().add(torch._grouped_mm)
    return True


@constant_to_dynamo
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which Dynamo 2.11 takes to be true whenever it traces."""
    return torch.compiler.is_exporting()


def autocast_widens(operator: str, device_type: str) -> bool:
    """Whether `torch.autocast` is on, and runs this norm of ATen's in fp32 on that device."""
    return torch.is_autocast_enabled(
        device_type
    ) and torch._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::{operator}", f"Autocast{device_type.upper()}"
    )
