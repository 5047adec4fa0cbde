"""Tells what a module computes: from the family table, or for `fuse=True` from a trace."""

import builtins
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfp8._conversion import classes, families
from torchfp8._conversion.fusion import activations, mlps, trace
from torchfp8._conversion.fusion.probe import on_a_new_thread
from torchfp8._conversion.fusion.trace import Formula, Trace, operation_of
from torchfp8._nn.patterns import (
    AfterRotation,
    Assumption,
    Attention,
    DecoderLayer,
    Match,
    Mlp,
    TorchNorm,
    WrittenOutNorm,
)
from torchfp8._tensor.float8_tensor import DTYPES

_TORCH_NORMS = {nn.LayerNorm.forward: TorchNorm(True), nn.RMSNorm.forward: TorchNorm(False)}
_ROPE = ("apply_rotary_pos_emb", "rotate_half")


def by_table(module: nn.Module) -> Match | None:
    cls = classes.original_class(module)
    if (pattern := families.pattern_of(cls)) is None:
        return None
    assumptions = [trace.same_forward(module)]
    if isinstance(pattern, Mlp):
        if (activation := activations.held_by(module, pattern.activation)) is None:
            return None
        pattern = pattern._replace(activation=activation.name)
        assumptions += activation.assumptions
    elif isinstance(pattern, DecoderLayer):
        parameters = list(inspect.signature(cls.forward).parameters.values())[2:]
        named = (x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        arguments = {x.name: x.default for x in named}
        pattern = pattern._replace(arguments=arguments, renamed=_old_argument_names(cls.forward))
    elif isinstance(pattern, Attention):
        if "clip_qkv" in inspect.unwrap(cls.forward).__code__.co_names:
            # OLMo clips its projections' outputs in place, which a stack's cannot be.
            assumptions.append(lambda x: x.config.clip_qkv is None)
        pattern = pattern._replace(after_rotation=_after_rotation(cls) if pattern.rotates else None)
    elif isinstance(pattern, WrittenOutNorm):
        # Its name varies with the family and with the release.
        pattern = pattern._replace(epsilon="eps") if hasattr(module, "eps") else pattern
        if hasattr(cls, "_norm"):
            if families.home_of(cls._norm) != cls.__module__:
                return None
            assumptions.append(trace.same_method(module, "_norm"))
    return Match(pattern, assumptions)


def _after_rotation(cls: Any) -> AfterRotation | None:
    """A copy of attention's forward, with globals of its own in which rotating changes nothing."""
    own, home = inspect.unwrap(cls.forward), sys.modules[cls.__module__]
    is_own = all(families.home_of(getattr(home, name, None)) == home.__name__ for name in _ROPE)
    if not is_own:
        return None
    read = {
        name: vars(home)[name] for name in (*own.__code__.co_names, *_ROPE) if name in vars(home)
    }
    namespace = read | {_ROPE[0]: _as_they_are, "__builtins__": vars(builtins)}
    forward = types.FunctionType(own.__code__, namespace, None, own.__defaults__, own.__closure__)
    has_norms = "q_norm" in own.__code__.co_names

    def applies_its_norms(module: nn.Module) -> bool:
        applies = has_norms and getattr(module, "use_qk_norm", True)
        return ("q_norm" in module._modules) == applies

    def has_no_other_kernel(module: nn.Module) -> bool:
        """`kernelize` gives these a forward of their own."""
        return all(
            "forward" not in x.__dict__ for x in getattr(module, "_kernel_funcs", {}).values()
        )

    assumptions = [
        applies_its_norms,
        has_no_other_kernel,
        *(_same_global(home, *x) for x in read.items()),
    ]
    return AfterRotation(_decorated_like(cls.forward, forward), assumptions)


def _decorated_like(outer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` inside copies of the decorators of `outer`, which may rename its arguments."""
    if (wrapped := getattr(outer, "__wrapped__", None)) is None:
        return forward
    inner = types.CellType(_decorated_like(wrapped, forward))
    cells = tuple(inner if x.cell_contents is wrapped else x for x in outer.__closure__)
    return types.FunctionType(outer.__code__, outer.__globals__, None, outer.__defaults__, cells)


def _old_argument_names(forward: Any) -> frozenset[str]:
    """Those that transformers' `deprecate_kwarg` renames."""
    if not hasattr(forward, "__wrapped__"):
        return frozenset()
    own = inspect.getclosurevars(forward).nonlocals.get("old_name")
    return _old_argument_names(forward.__wrapped__) | ({own} if own else set())


def _as_they_are(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q, k


def _same_global(home: types.ModuleType, name: str, value: object) -> Assumption:
    return lambda _: getattr(home, name) is value


def by_trace(module: nn.Module) -> Match | None:
    if (norm := _TORCH_NORMS.get(classes.original_class(module).forward)) is not None:
        return Match(norm, [trace.same_forward(module)])
    for path in trace.traces_of(module):
        conditions = [trace.same_outcome(*each) for each in path.conditions]
        if found := mlps.from_formula(path.formula, module) or _layer_norm(path.formula, module):
            return Match(found[0], [*path.assumptions, *found[1]], conditions)
        if written_out := _written_out_norm(path, module):
            return Match(written_out, path.assumptions, conditions)
    return None


def _layer_norm(formula: Formula, module: nn.Module) -> tuple[TorchNorm, list[Assumption]] | None:
    """A subclass of `nn.LayerNorm` whose own forward makes the same call, as timm's does."""
    if not isinstance(module, nn.LayerNorm):
        return None
    own = {name: getattr(module, name) for name in ("normalized_shape", "bias", "eps", "weight")}
    constants = {name: x for name, x in own.items() if not isinstance(x, Tensor)}
    (_, shape), *keywords = ((name, constants.get(name, ("attribute", name))) for name in own)
    if formula != ("layer_norm", ("input",), shape, *keywords):
        return None
    return TorchNorm(centered=True), [trace.same_attribute(*each) for each in constants.items()]


def _written_out_norm(path: Trace, module: nn.Module) -> WrittenOutNorm | None:
    nodes = trace.ancestors(path.output)
    names = {node.target for node in nodes if node.op == "get_attr"}
    operations = {operation_of(node) for node in nodes if node.op.startswith("call")}
    if len(names) != 1 or operations - trace.ARITHMETIC or not operations & {"mean", "sum"}:
        return None
    weight = getattr(module, name := str(names.pop()))
    if not isinstance(weight, Tensor) or weight.dim() != 1 or weight.shape[0] == 0:
        return None
    width = weight.shape[0]
    added = (arg for node in nodes if operation_of(node) == "add" for arg in node.args)
    candidates = [
        WrittenOutNorm(name, epsilon, rounds_first, adds_one)
        for epsilon in added
        if isinstance(epsilon, float)
        for rounds_first, adds_one in ((True, False), (False, False), (False, True))
    ]
    passing = (each for each in candidates if _passes_probe(each, path, width))
    return on_a_new_thread(lambda: next(passing, None))


def _passes_probe(norm: WrittenOutNorm, path: Trace, width: int) -> bool:
    """These operations are smooth, so a formula that is not the norm differs almost anywhere."""
    generator, epsilon = torch.Generator().manual_seed(0), float(norm.epsilon)
    sizes = torch.tensor([abs(epsilon) ** 0.5, 1.0, 30.0])[:, None]  # One where epsilon matters.
    for dtype, leading in zip(DTYPES, ((2, 2, 3), (max(2, 256 // width), 3), (3,)), strict=True):
        x = ((torch.randn(*leading, width, generator=generator) + 0.3) * sizes).to(dtype)
        weight = torch.randn(width, generator=generator).to(dtype)
        normalized = F.rms_norm(x.float(), (width,), eps=epsilon)
        factor = 1 + weight.float() if norm.adds_one else weight
        expected = factor * (normalized.to(dtype) if norm.rounds_before_weight else normalized)
        try:
            actual = trace.evaluate(path.output, x, lambda _, weight=weight: weight)  # type: ignore[misc]
        except (RuntimeError, TypeError, IndexError, AttributeError):
            return False
        if not isinstance(actual, Tensor) or (actual.dtype, actual.shape) != (dtype, x.shape):
            return False
        # Another order of rounding moves a quarter of the 16-bit results by a step.
        differs = ~torch.isclose(actual, expected.to(dtype), rtol=1e-5, atol=0)
        if differs.float().mean() > (0 if dtype == torch.float32 else 0.05):
            return False
    return True
