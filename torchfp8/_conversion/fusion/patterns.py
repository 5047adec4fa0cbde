"""The norms and MLPs whose arithmetic the fused operators repeat, and how to recognise one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchfp8._conversion import classes, known_code
from torchfp8._conversion.fusion import mlps, trace
from torchfp8._conversion.fusion.mlps import Mlp
from torchfp8._conversion.fusion.trace import Assumption, Trace, operation_of
from torchfp8._tensor.float8_tensor import DTYPES


class TorchNorm(NamedTuple):
    centered: bool


class WrittenOutNorm(NamedTuple):
    """An RMSNorm in torch operators that works in fp32. Strings are attribute names."""

    weight: str
    epsilon: str | float
    rounds_before_weight: bool
    #: It applies `1 + weight`, summed in fp32.
    adds_one: bool = False


Pattern = TorchNorm | WrittenOutNorm | Mlp

_LLAMA_LIKE = (
    *("Llama", "Mistral", "Ministral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Qwen3VLText"),
    *("SmolLM3", "Granite", "DeepseekV3", "Glm4Moe", "Olmoe"),
)
_GEMMAS = ("Gemma", "Gemma2", "Gemma3")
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
        f"{family}RMSNorm": WrittenOutNorm("weight", "eps", False, adds_one=True)
        for family in _GEMMAS
    },
    **{
        f"{family}MLP": Mlp(("gate_proj", "up_proj"), "down_proj", "act_fn")
        for family in (*_LLAMA_LIKE, *_GEMMAS, "Olmo", "Olmo2", "Olmo3", "Cohere", "Cohere2")
    },
    **{
        f"{family}MLP": Mlp(("gate_up_proj",), "down_proj", "activation_fn", packed=True)
        for family in ("Phi3", "Glm4")
    },
    "GPT2MLP": Mlp(("c_fc",), "c_proj", "act", after=("dropout",)),
    "BertIntermediate": Mlp(("dense",), None, "intermediate_act_fn"),
}
_TORCH_NORMS = {"LayerNorm": TorchNorm(centered=True), "RMSNorm": TorchNorm(centered=False)}
_NOT_IN_A_NORM = {"__call__", *trace.LAYERS}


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
    pattern = (TABLE if home in known_code.MODELLING_FILES else table).get(owner)
    if pattern is None:
        return recognise_by_trace(module)
    found = mlps.from_table(pattern, module) if isinstance(pattern, Mlp) else (pattern, [])
    return found and Match(found[0], [trace.same_forward(module), *found[1]])


def recognise_by_trace(module: nn.Module) -> Match | None:
    for path in trace.traces_of(module):
        tested = (each for node, _ in path.conditions for each in trace.ancestors(node))
        if any(operation_of(each) == "__call__" for each in tested):
            continue
        if found := mlps.from_trace(path, module) or _layer_norm(path, module):
            return Match(found[0], [*path.assumptions, *found[1]], path.conditions)
        if norm := _written_out_norm(path, module):
            return Match(norm, path.assumptions, path.conditions)
    return None


def _layer_norm(path: Trace, module: nn.Module) -> tuple[TorchNorm, list[Assumption]] | None:
    """A subclass of `nn.LayerNorm` whose own forward makes the same call, as timm's does."""
    call, names = path.output, ("normalized_shape", "weight", "bias", "eps")
    effects = [node for node in path.graph.nodes if operation_of(node) in _NOT_IN_A_NORM]
    if not isinstance(module, nn.LayerNorm) or call.target is not F.layer_norm or effects != [call]:
        return None
    given = dict(zip(("input", *names), call.args, strict=False)) | call.kwargs
    assumptions = []
    for name in names:
        argument, own = given[name], getattr(module, name)
        if isinstance(argument, fx.Node):
            if (argument.op, argument.target) != ("get_attr", name):
                return None
        elif isinstance(own, Tensor) or argument != own:
            return None
        else:
            assumptions.append(trace.same_attribute(name, own))
    return (TorchNorm(centered=True), assumptions) if given["input"].op == "placeholder" else None


def _written_out_norm(path: Trace, module: nn.Module) -> WrittenOutNorm | None:
    if any(operation_of(node) in _NOT_IN_A_NORM for node in path.graph.nodes):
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
        WrittenOutNorm(name, epsilon, rounds_first, adds_one)
        for epsilon in added
        if isinstance(epsilon, float)
        for rounds_first, adds_one in ((True, False), (False, False), (False, True))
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
