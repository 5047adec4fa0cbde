"""Checks that a parallel FP8 model computes what the unsharded FP8 model does.

Call these on every rank, with the same converted, unsharded model. They work on copies of it. An
error is the norm of a difference over the norm of the unsharded value.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from torchfp8._conversion.sites import converted_sites
from torchfp8._native import ops
from torchfp8._state.history import OPERANDS
from torchfp8._state.reuse import ReusedWeight
from torchfp8._tensor.operand import CastSpec, Operand
from torchfp8.distributed._parallel import precompute_scales

__all__ = ["assert_data_parallel_parity", "assert_tensor_parallel_parity"]

_Parallelize = Callable[[Any], nn.Module | None]
_Pairs = dict[str, tuple[Tensor | None, Tensor | None]]  # The parallel value, then the unsharded.

_ADAM = functools.partial(torch.optim.Adam, lr=1e-3)


def assert_data_parallel_parity(
    model: nn.Module,
    parallelize: _Parallelize,
    batches: Iterable[Any],
    loss_fn: Callable[[nn.Module, Any], Tensor],
    *,
    optimizer: Callable[[list[Any]], torch.optim.Optimizer] = _ADAM,
    mp_policy: MixedPrecisionPolicy | None = None,
    group: dist.ProcessGroup | None = None,
    precompute: bool = False,
    tolerance: float = 1e-2,
) -> float:
    """Trains a parallel copy beside an unsharded one with averaged gradients, a step a batch.

    Each step compares the loss, the gradients and the new weights. Both copies then go on from
    the parallel weights, so that the order of a sum cannot lead them apart. Returns the largest
    error.

    Args:
        parallelize: Applies `fully_shard`, DDP, compilation and so on to the model that it is
            given. It returns the module to call, or None for that model.
        batches: This rank's own.
        loss_fn: Called with a model and a batch.
        optimizer: Makes an optimizer from a list of parameters.
        mp_policy: The policy that `parallelize` uses, if any.
        group: The ranks whose gradients are averaged. By default, all.
        precompute: Whether `precompute_scales` follows each step.
        tolerance: The largest error allowed.

    Example:
        torchfp8.convert_to_float8(model, fsdp_all_gather=True)
        batches = [torch.randn(8, 64) for _ in range(3)]
        assert_data_parallel_parity(model, fully_shard, batches, lambda m, x: m(x).square().mean())
    """
    parallel = _parallel_copy(model, parallelize)
    reference = _Reference(model, mp_policy or MixedPrecisionPolicy(), group)
    reference.keep_forward_casts_as(parallel)
    weights = list(zip(reference.names, parallel.parameters(), reference.masters, strict=True))
    optimizers = [optimizer(list(parallel.parameters())), optimizer(reference.masters)]
    errors = []
    for step, batch in enumerate(batches):
        for each in optimizers:
            each.zero_grad(set_to_none=step % 2 == 0)
        loss = loss_fn(parallel, batch)
        loss.backward()
        pairs: _Pairs = {"the loss": (loss, reference.backward(loss_fn, batch))}
        pairs |= {f"the gradient of {name}": (a.grad, b.grad) for name, a, b in weights}
        errors.append(_compare(pairs, tolerance, group, f" in step {step}"))

        for each in optimizers:
            each.step()
        if precompute:
            precompute_scales(parallel)
        updated = {name: (_whole(a, b.device), b) for name, a, b in weights}
        errors.append(_compare({**updated}, tolerance, group, f" after step {step}"))
        for value, master in updated.values():
            master.detach().copy_(value)
    if not errors:
        raise ValueError("batches is empty, so nothing was compared. Pass at least one batch.")
    return max(errors)


def assert_tensor_parallel_parity(
    model: nn.Module,
    parallelize: _Parallelize,
    input: Tensor,
    mesh: DeviceMesh,
    *,
    sequence_dim: int | None = None,
    tolerance: float = 1e-2,
) -> float:
    """Compares the output and all gradients of one pass. Returns the largest error.

    Args:
        model: Maps one tensor to one tensor.
        parallelize: Applies `parallelize_module` and so on to the model that it is given. It
            returns the module to call, or None for that model.
        input: The whole input, the same on every rank.
        mesh: The tensor-parallel mesh, of one dimension.
        sequence_dim: For sequence parallelism, the dimension along which the parallel model's
            input and output are divided.
        tolerance: The largest error allowed.

    Example:
        plan = {"up": Float8ColwiseParallel(), "down": Float8RowwiseParallel()}
        parallelize = lambda model: parallelize_module(model, mesh, plan)
        assert_tensor_parallel_parity(torchfp8.convert_to_float8(mlp), parallelize, x, mesh)
    """

    def own_part(x: Any) -> Any:
        if x is None or sequence_dim is None:
            return x
        return x.chunk(mesh.size(), sequence_dim)[mesh.get_local_rank()]

    parallel, reference = _parallel_copy(model, parallelize), copy.deepcopy(model)
    for _, state in (*converted_sites(parallel), *converted_sites(reference)):
        state.is_stochastic = False  # Ranks that divide a weight's columns make other draws.
    whole_input, own_input = (
        x.detach().clone().requires_grad_(x.is_floating_point()) for x in (input, own_part(input))
    )
    expected, output = reference(whole_input), parallel(own_input)
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)).to(expected)
    expected.backward(grad)
    if isinstance(output, DTensor):
        output = output.full_tensor()
    else:
        expected, grad = own_part(expected), own_part(grad)
    output.backward(grad)

    pairs: _Pairs = {
        "the output": (output, expected),
        "the gradient of the input": (own_input.grad, own_part(whole_input.grad)),
    }
    for ours, (name, theirs) in zip(
        parallel.parameters(), reference.named_parameters(), strict=True
    ):
        pairs[f"the gradient of {name}"] = (ours.grad, theirs.grad)
    return _compare(pairs, tolerance, mesh.get_group())


class _ForwardCast(ReusedWeight):
    def operand(self, weights: list[Tensor], spec: CastSpec, *_: object) -> Operand | None:
        return Operand(*ops._stack_quantize(weights, *CastSpec(spec.rowwise).texts))


class _Reference:
    """The unsharded model, with master weights as FSDP2 keeps them."""

    def __init__(
        self, model: nn.Module, policy: MixedPrecisionPolicy, group: dist.ProcessGroup | None
    ) -> None:
        self.model, self.policy, self.group = copy.deepcopy(model), policy, group
        self.names = [name for name, _ in model.named_parameters()]
        self.masters = copy.deepcopy(list(model.parameters()))
        for parameter in self.model.parameters():
            parameter.data = _cast(parameter.data, policy.param_dtype)
        if policy.cast_forward_inputs:
            self.model.register_forward_pre_hook(
                lambda _, *inputs: _cast(inputs, policy.param_dtype), with_kwargs=True
            )
        self.model.register_forward_hook(lambda _, __, output: _cast(output, policy.output_dtype))

    def keep_forward_casts_as(self, parallel: nn.Module) -> None:
        """Where FSDP2 gathers a weight as FP8, backward multiplies by the bytes of forward."""
        pairs = zip(converted_sites(self.model), converted_sites(parallel), strict=True)
        for (_, own), (_, other) in pairs:
            if other.parallel.gathers_fp8() and own.recipe.history is None:
                own.reuse = _ForwardCast()

    def backward(self, loss_fn: Callable[[nn.Module, Any], Tensor], batch: Any) -> Tensor:
        """Leaves the averaged gradients in the masters, and returns this rank's loss."""
        weights = list(zip(self.model.parameters(), self.masters, strict=True))
        for parameter, master in weights:
            parameter.detach().copy_(master.detach())
            parameter.grad = None
        loss = loss_fn(self.model, batch)
        loss.backward()
        for parameter, master in weights:
            if parameter.grad is not None:
                total = _cast(parameter.grad, self.policy.reduce_dtype)
                dist.all_reduce(total, group=self.group)
                master.grad = (total / dist.get_world_size(self.group)).to(master.dtype)
        for _, site in converted_sites(self.model):
            history, state = site.recipe.history, site.amax_state
            if history is not None and state is not None and history.reduce_amax:
                dist.all_reduce(state.pending[: len(OPERANDS)], dist.ReduceOp.MAX, self.group)
        return loss


def _parallel_copy(model: nn.Module, parallelize: _Parallelize) -> nn.Module:
    if not converted_sites(model):
        raise ValueError(
            f"this {type(model).__name__} has no FP8 layer. Call convert_to_float8 first."
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is already sharded. Pass it whole, and shard in parallelize.")
    duplicate = copy.deepcopy(model)
    wrapped = parallelize(duplicate)
    return duplicate if wrapped is None else wrapped


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _whole(x: Tensor, device: torch.device) -> Tensor:
    x = x.detach().to(device)
    return x.full_tensor() if isinstance(x, DTensor) else x


def _error(actual: Tensor | None, expected: Tensor | None) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else torch.inf
    actual, expected = _whole(actual, expected.device).double(), expected.detach().double()
    if actual.shape != expected.shape:
        return torch.inf
    if torch.equal(actual, expected):
        return 0.0
    return ((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf, torch.inf).item()


def _compare(
    pairs: _Pairs, tolerance: float, group: dist.ProcessGroup | None, when: str = ""
) -> float:
    """Raises on every rank of `group` or on none, so that no rank is left waiting."""
    device = next(expected.device for _, expected in pairs.values() if expected is not None)
    errors = torch.tensor([_error(*pair) for pair in pairs.values()], device=device)
    dist.all_reduce(errors, dist.ReduceOp.MAX, group)
    failed = [
        f"{name}: {error:.2e}"
        for name, error in zip(pairs, errors.tolist(), strict=True)
        if error > tolerance
    ]
    if failed:
        raise AssertionError(
            f"the parallel model differs from the unsharded one{when} by more than {tolerance}:\n  "
            + "\n  ".join(failed)
        )
    return errors.max().item()
