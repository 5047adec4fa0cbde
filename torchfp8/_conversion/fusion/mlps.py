"""The MLPs whose arithmetic the fused operators repeat, and how to find one in a trace."""

from collections.abc import Sequence

from torch import nn

from torchfp8._conversion.fusion import activations
from torchfp8._conversion.fusion.trace import Formula
from torchfp8._nn.patterns import Assumption, Mlp
from torchfp8._nn.stand_in import runs_only_forward

_IDLE_CLASSES = (nn.Identity, nn.Dropout)
_IDENTITY_FORWARD, _DROPOUT_FORWARD = nn.Identity.forward, nn.Dropout.forward

Found = tuple[Mlp, Sequence[Assumption]]


def is_idle(module: nn.Module) -> bool:
    """Whether a call returns its argument, and does nothing else."""
    if type(module) not in _IDLE_CLASSES or not runs_only_forward(module):
        return False
    if type(module) is nn.Identity:
        return nn.Identity.forward is _IDENTITY_FORWARD
    return nn.Dropout.forward is _DROPOUT_FORWARD and bool(module.p == 0 or not module.training)


def from_formula(formula: Formula, module: nn.Module, chain: tuple[str, ...] = ()) -> Found | None:
    """`chain` are the children that follow `formula`, each on the result of the one before."""
    if found := _hidden(formula, module):
        mlp, assumptions = found
        for index, child in enumerate(chain):
            if type(getattr(module, child)) not in _IDLE_CLASSES:
                mlp = mlp._replace(down=child, idle=chain[:index], after=chain[index + 1 :])
                return mlp, assumptions
        return mlp._replace(after=chain), assumptions
    match formula:
        case ("call", child, argument, _):
            return from_formula(argument, module, (child, *chain))
    return None


def _hidden(formula: Formula, module: nn.Module) -> Found | None:
    """The MLP up to its hidden activation, if `formula` is that."""
    products = [(formula, ())]
    match formula:
        case ("mul", left, right):
            products += [(left, right), (right, left)]
    for activated, lifted in products:
        if (applied := activations.applied_by(activated, module)) is None:
            continue
        (name, assumptions), gated = applied
        match gated, lifted:
            case ("call", layer, ("input",), _), ():
                return Mlp((layer,), None, name), assumptions
            case ("call", gate, ("input",), gate_at), ("call", up, ("input",), up_at):
                mlp = Mlp((gate, up), None, name, up_runs_first=up_at < gate_at)
                return None if up_at == gate_at else (mlp, assumptions)  # One call is not two.
            case ("getitem", first, 0), ("getitem", second, 1):
                if (both := _halved(first)) and both == _halved(second):
                    return Mlp((both[1],), None, name, packed=True), assumptions
    return None


def _halved(formula: Formula) -> Formula:
    """The call of a layer on the input, if `formula` is its `chunk(2, dim=-1)`."""
    match formula:
        case ("chunk", ("call", _, ("input",), _) as call, 2 | ("chunks", 2), -1 | ("dim", -1)):
            return call
    return None
