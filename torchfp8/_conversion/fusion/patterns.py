"""The norms and MLPs whose arithmetic the fused operators repeat, and how to recognise one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchfp8._conversion import classes, known_code
from torchfp8._conversion.fusion import trace
from torchfp8._conversion.fusion.trace import Assumption, Trace, operation_of
from torchfp8._nn.linear import DTYPES
from torchfp8._torch_compat import hooks_around


class TorchNorm(NamedTuple):
    centered: bool


class WrittenOutNorm(NamedTuple):
    """An RMSNorm in torch operators that works in fp32. Strings are attribute names."""

    weight: str
    epsilon: str | float
    rounds_before_weight: bool


class GatedMlp(NamedTuple):
    """`down(silu(gate(x)) * up(x))`. Strings are attribute names."""

    gate: str
    up: str
    down: str
    activation: str | None
    up_runs_first: bool = False


Pattern = TorchNorm | WrittenOutNorm | GatedMlp

_LLAMA_LIKE = (
    *("Llama", "Mistral", "Ministral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Qwen3VLText"),
    *("SmolLM3", "Granite", "DeepseekV3", "Glm4Moe", "Olmoe"),
)
# The classes of transformers, by name. A test holds each against its trace.
TABLE: dict[str, Pattern] = {
    **{
        f"{family}RMSNorm": WrittenOutNorm("weight", "variance_epsilon", True)
        for family in (*_LLAMA_LIKE, "Mixtral", "Phi3", "Glm4")
    },
    **{
        f"{family}RMSNorm": WrittenOutNorm("weight", "variance_epsilon", False)
        for family in ("Olmo2", "Olmo3", "GptOss")
    },
    **{
        f"{family}MLP": GatedMlp("gate_proj", "up_proj", "down_proj", "act_fn")
        for family in (*_LLAMA_LIKE, "Olmo", "Olmo2", "Olmo3", "Cohere", "Cohere2")
    },
}
_TORCH_NORMS = {"LayerNorm": TorchNorm(centered=True), "RMSNorm": TorchNorm(centered=False)}


@dataclass(frozen=True)
class Match:
    """A module's pattern, and what must still be true for the module to compute it."""

    pattern: Pattern
    assumptions: Sequence[Assumption]
    conditions: Sequence[tuple[fx.Node, bool]] = ()

    def holds_for(self, module: nn.Module) -> bool:
        return all(assumption(module) for assumption in self.assumptions)

    def accepts(self, module: nn.Module, x: Tensor) -> bool:
        """Whether the forward's own asserts and branches lead this input to the pattern."""
        return all(
            bool(trace.evaluate(node, x, lambda name: getattr(module, name))) == outcome
            for node, outcome in self.conditions
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of a module is recognised anew, by the code of its day.


def recognise(module: nn.Module) -> Match | None:
    forward = classes.original_class(module).forward
    home = known_code.home_of(forward)
    owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
    table = _TORCH_NORMS if home == nn.LayerNorm.__module__ else {}
    if pattern := (TABLE if home in known_code.MODELLING_FILES else table).get(owner):
        return Match(pattern, [trace.same_forward(forward)])
    return recognise_by_trace(module)


def recognise_by_trace(module: nn.Module) -> Match | None:
    for path in trace.traces_of(module):
        tested = (each for node, _ in path.conditions for each in trace.ancestors(node))
        calls_in_test = any(operation_of(each) == "__call__" for each in tested)
        if not calls_in_test and (pattern := _gated_mlp(path) or _written_out_norm(path, module)):
            return Match(pattern, path.assumptions, path.conditions)
    return None


def is_silu(activation: object) -> bool:
    """Whether calling `activation` applies SiLU and does nothing else."""
    if not isinstance(activation, nn.Module):
        return activation is F.silu
    if "forward" in vars(activation) or any(hooks_around(activation)):
        return False
    forward = type(activation).forward
    if (known_code.home_of(forward), forward.__qualname__) in _SILU_FORWARDS:
        return not getattr(activation, "inplace", False)
    path = next(trace.traces_of(activation), None)
    if path is None or path.conditions or len(path.graph.nodes) != 2:
        return False
    return _silu_input(path.output) is not None


_SILU_FORWARDS = {
    ("torch.nn.modules.activation", "SiLU.forward"),
    ("transformers.activations", "SiLUActivation.forward"),
}


def _silu_input(node: Any) -> fx.Node | None:
    is_silu_call = isinstance(node, fx.Node) and node.target is F.silu
    return node.args[0] if is_silu_call and not node.kwargs.get("inplace") else None


def _called(node: Any) -> tuple[str | None, Any]:
    """The child that `node` calls with one argument, and that argument."""
    is_call = isinstance(node, fx.Node) and node.target == "__call__" and not node.kwargs
    if is_call and len(node.args) == 2 and node.args[0].op == "get_attr":
        return node.args[0].target, node.args[1]
    return None, None


def _gated_mlp(path: Trace) -> GatedMlp | None:
    down, product = _called(path.output)
    if down is None or not isinstance(product, fx.Node) or operation_of(product) != "mul":
        return None
    x = next(iter(path.graph.nodes))
    # Any other call of a child, or of an in-place SiLU, could have a side effect.
    effects = [node for node in path.graph.nodes if operation_of(node) in ("__call__", "silu")]
    for activated, lifted in (product.args, product.args[::-1]) if len(product.args) == 2 else ():
        activation, gated = _called(activated)
        gated = gated or _silu_input(activated)
        (gate, gate_input), (up, up_input) = _called(gated), _called(lifted)
        if gate and up and gate_input is x and up_input is x and len(effects) == 4:
            return GatedMlp(
                gate, up, down, activation, effects.index(lifted) < effects.index(gated)
            )
    return None


def _written_out_norm(path: Trace, module: nn.Module) -> WrittenOutNorm | None:
    if any(operation_of(node) in ("__call__", "silu") for node in path.graph.nodes):
        return None
    formula = trace.ancestors(path.output)
    names = {node.target for node in formula if node.op == "get_attr"}
    operations = {operation_of(node) for node in formula if node.op.startswith("call")}
    if len(names) != 1 or operations & trace.TESTS or not operations & {"mean", "sum"}:
        return None
    weight = getattr(module, name := str(names.pop()))
    if not isinstance(weight, Tensor) or weight.dim() != 1 or weight.shape[0] == 0:
        return None
    width = weight.shape[0]
    added = (arg for node in formula if operation_of(node) == "add" for arg in node.args)
    candidates = [
        WrittenOutNorm(name, epsilon, rounds_first)
        for epsilon in added
        if isinstance(epsilon, float)
        for rounds_first in (True, False)
    ]
    # A new thread is outside the caller's modes: autocast, fake tensors, a default device.
    with ThreadPoolExecutor(1) as pool:
        passing = (each for each in candidates if _passes_probe(each, path, width))
        return pool.submit(next, passing, None).result()


def _passes_probe(norm: WrittenOutNorm, path: Trace, width: int) -> bool:
    """These operations are smooth, so a formula that is not the norm differs almost anywhere."""
    generator, epsilon = torch.Generator().manual_seed(0), float(norm.epsilon)
    sizes = torch.tensor([abs(epsilon) ** 0.5, 1.0, 30.0])[:, None]  # One where epsilon matters.
    for dtype, leading in zip(DTYPES, ((2, 2, 3), (max(2, 256 // width), 3), (3,)), strict=True):
        x = ((torch.randn(*leading, width, generator=generator) + 0.3) * sizes).to(dtype)
        weight = torch.randn(width, generator=generator).to(dtype)
        normalized = F.rms_norm(x.float(), (width,), eps=epsilon)
        expected = weight * (normalized.to(dtype) if norm.rounds_before_weight else normalized)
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
