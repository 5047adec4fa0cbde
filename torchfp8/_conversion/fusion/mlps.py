"""The MLPs whose arithmetic the fused operators repeat, and how to find one in a trace."""

from torch import fx, nn

from torchfp8._conversion.fusion import activations
from torchfp8._conversion.fusion.activations import Activation
from torchfp8._conversion.fusion.trace import Trace, called, operation_of
from torchfp8._nn.patterns import Assumption, Mlp

_IDLE_CLASSES = (nn.Identity, nn.Dropout)
_IDENTITY_FORWARD, _DROPOUT_FORWARD = nn.Identity.forward, nn.Dropout.forward


def is_idle(module: object) -> bool:
    """Whether a call returns its argument, and does nothing else."""
    if activations.runs_only_forward(module, nn.Identity):
        return nn.Identity.forward is _IDENTITY_FORWARD
    if not activations.runs_only_forward(module, nn.Dropout):
        return False
    return nn.Dropout.forward is _DROPOUT_FORWARD and bool(module.p == 0 or not module.training)


def from_trace(path: Trace, module: nn.Module) -> tuple[Mlp, list[Assumption]] | None:
    # From the output, back through the modules that each take the result of the one before.
    chain: list[str] = []
    node = path.output
    while (found := _hidden(node, path, module)) is None:
        name, node = called(node)
        if name is None:
            return None
        chain.insert(0, name)
    mlp, activation = found
    # Any other call of a child, or of an in-place activation, could have a side effect.
    if len(_effects(path)) != len(mlp.first) + 1 + len(chain):
        return None
    working = (i for i, x in enumerate(chain) if type(getattr(module, x)) not in _IDLE_CLASSES)
    if (down := next(working, None)) is None:
        mlp = mlp._replace(after=tuple(chain))
    else:
        idle, after = tuple(chain[:down]), tuple(chain[down + 1 :])
        mlp = mlp._replace(down=chain[down], idle=idle, after=after)
    return mlp, list(activation.assumptions)


def _effects(path: Trace) -> list[fx.Node]:
    calls = (node for node in path.graph.nodes if node.op.startswith("call"))
    return [node for node in calls if operation_of(node) in ("__call__", "silu", "gelu", "relu")]


def _hidden(node: object, path: Trace, module: nn.Module) -> tuple[Mlp, Activation] | None:
    """The MLP up to its hidden activation, if `node` is that."""
    if (applied := activations.applied_by(node, module)) is not None:
        layer = _layer_on_input(applied[1])
        return (Mlp((layer,), None, applied[0].name), applied[0]) if layer else None
    if not isinstance(node, fx.Node) or node.op == "get_attr" or operation_of(node) != "mul":
        return None
    for activated, lifted in (node.args, node.args[::-1]) if len(node.args) == 2 else ():
        applied = activations.applied_by(activated, module)
        if applied is None or not isinstance(lifted, fx.Node):
            continue
        activation, gated = applied
        if (gate := _layer_on_input(gated)) and (up := _layer_on_input(lifted)):
            calls = _effects(path)
            up_runs_first = calls.index(lifted) < calls.index(gated)
            return Mlp((gate, up), None, activation.name, up_runs_first=up_runs_first), activation
        whole = _halved(gated, 0)
        if whole is _halved(lifted, 1) and (both := _layer_on_input(whole)):
            return Mlp((both,), None, activation.name, packed=True), activation
    return None


def _layer_on_input(node: object) -> str | None:
    name, argument = called(node)
    return name if isinstance(argument, fx.Node) and argument.op == "placeholder" else None


def _halved(node: fx.Node, index: int) -> object:
    """What `node` is `chunk(2, dim=-1)[index]` of, or None."""
    if operation_of(node) != "getitem" or node.args[1] != index:
        return None
    chunks = node.args[0]
    if not isinstance(chunks, fx.Node) or not chunks.op.startswith("call"):
        return None
    given = dict(zip(("input", "chunks", "dim"), chunks.args, strict=False)) | chunks.kwargs
    is_halved = operation_of(chunks) == "chunk" and (given["chunks"], given.get("dim")) == (2, -1)
    return given["input"] if is_halved else None
