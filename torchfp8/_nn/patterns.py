"""What a fused module computes. Strings are the names of its attributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchfp8._nn.stand_in import runs_only_forward

# Whether something that recognition read, of a module or of its code's globals, is as it was.
# Dynamo traces these, and so guards a compiled module on all that they read.
Assumption = Callable[[Any], bool]


def all_hold(assumptions: Sequence[Assumption], module: nn.Module) -> bool:
    for assumption in assumptions:  # noqa: SIM110 (a generator would cost more than these tests)
        if not assumption(module):
            return False
    return True


class TorchNorm(NamedTuple):
    centered: bool


class WrittenOutNorm(NamedTuple):
    """An RMSNorm in torch operators that works in fp32."""

    weight: str
    epsilon: str | float
    rounds_before_weight: bool
    #: It applies `1 + weight`, summed in fp32.
    adds_one: bool = False


class Mlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or without `up`."""

    #: Gate and up; or one layer, which gives both side by side if `packed`.
    first: tuple[str, ...]
    #: None where the module ends with its activation, as BERT's does.
    down: str | None
    #: As the operators name it. In the family table, the attribute that holds it.
    activation: str
    packed: bool = False
    up_runs_first: bool = False
    #: Modules before `down` that must be doing nothing, and the modules that follow it.
    idle: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


class Attention(NamedTuple):
    """It starts with these projections of `hidden_states`, and ends with `o_proj`."""

    #: q, k and v; or one layer, which gives them side by side.
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    #: Whether `q_norm` and `k_norm`, if it has them, and Llama's rotary embedding come next.
    rotates: bool = True
    #: Once recognised, its forward for heads that have been rotated. None if they cannot be.
    after_rotation: "AfterRotation | None" = None


class AfterRotation(NamedTuple):
    forward: Callable[..., Any]
    assumptions: Sequence[Assumption]


class DecoderLayer(NamedTuple):
    """`h + after(f(before(h)))`, where f is `self_attn` and then `mlp`. A norm may be absent."""

    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    #: Dropouts, which must be doing nothing.
    idle: tuple[str, ...] = ()
    #: Once recognised, the arguments that it passes on to attention, with their defaults.
    arguments: Mapping[str, object] = {}
    #: Old names of those, which only its own forward takes.
    renamed: frozenset[str] = frozenset()


Pattern = TorchNorm | WrittenOutNorm | Mlp | Attention | DecoderLayer


@dataclass(frozen=True)
class Match:
    """A module's pattern, and what must still be true for the module to compute it."""

    pattern: Pattern
    assumptions: Sequence[Assumption]
    #: Whether the forward's own asserts and branches lead an input to the pattern.
    conditions: Sequence[Callable[[nn.Module, Tensor], bool]] = ()

    def holds_for(self, module: nn.Module) -> bool:
        return all_hold(self.assumptions, module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of a module is recognised anew, by the code of its day.


def match_of(module: nn.Module) -> Match | None:
    """Its match, if that still holds and its class's forward is the fused one.

    The class decides: a wrapper may pass on its child's attributes, and `__class__` may be set.
    """
    cls: Any = type(module)
    is_fused = hasattr(cls, "_float8_forward") and cls.forward is cls._float8_forward
    match: Any = module._float8_match if is_fused else None
    return match if match is not None and match.holds_for(module) else None


def bypassable_pattern(module: nn.Module) -> Pattern | None:
    """What a call of `module` would compute for any input, if it would run nothing else."""
    match = match_of(module)
    if match is None or match.conditions or not runs_only_forward(module):
        return None
    return match.pattern
