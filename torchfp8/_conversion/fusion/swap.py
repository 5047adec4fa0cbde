"""The fused classes, and the swap to them.

A fused module runs its own code where that is no longer what was recognised, where the operators
would not repeat it exactly, and where FP8 is off.
"""

from collections.abc import Iterable, Set
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._conversion import classes, experts
from torchfp8._conversion.fusion import probe, recognition
from torchfp8._conversion.fusion.mlps import is_idle
from torchfp8._native import _C
from torchfp8._nn import norm
from torchfp8._nn.block import can_stack
from torchfp8._nn.decoder import attention, decoder_layer
from torchfp8._nn.experts import FUSED_GATE, GatedExperts
from torchfp8._nn.linear import Converted, Float8Linear
from torchfp8._nn.mlp import mlp
from torchfp8._nn.patterns import Attention, DecoderLayer, Match, Mlp, TorchNorm, WrittenOutNorm
from torchfp8._state.autocast import current_setting
from torchfp8._torch_compat import in_func_transform, is_exporting

_NORM_LIMITS = (
    f"over one dimension that is a multiple of {_C.NORM_WIDTH_MULTIPLE} and at most "
    f"{_C.WIDEST_NORM}"
)
_verdicts: dict[object, bool] = {}  # Of the probe, by the forward that it ran.

#: Experts have no match: their gate is fused within their own forward.
Fusions = dict[nn.Module, Match | None]


class Fused(nn.Module):
    _float8_match: Match | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles hold these two, which nothing reads.
        unread = ("_float8_consumer", "_float8_saves_fp8")
        super().__setstate__({key: x for key, x in state.items() if key not in unread})
        _set_match(self, recognise(self, traces=True))


def recognise(module: nn.Module, traces: bool) -> Match | None:
    cls = classes.original_class(module)
    if (match := recognition.by_table(module)) is None:
        return recognition.by_trace(module) if traces else None
    if cls.forward not in _verdicts:
        _verdicts[cls.forward] = probe.agrees(module, cls, _run_tiny)
    return match if _verdicts[cls.forward] else None


def _run_tiny(tiny: nn.Module, *args: object, **kwargs: object) -> object:
    """The probe's instance as its row says, with its own norms fused."""
    fuse({x: match for x in tiny.children() if (match := recognise(x, traces=False))})
    match = recognition.by_table(tiny)
    assert match is not None
    return _run(tiny, type(tiny), match, args, kwargs)


def plan(model: nn.Module, in_fp8: Set[nn.Module], traces: bool, warnings: list[str]) -> Fusions:
    """`in_fp8` are the modules that conversion leaves converted."""
    fusions: Fusions = {}
    unsuited = []
    for name, module in model.named_modules() if in_fp8 else ():
        if module in in_fp8:
            if experts.gate_of(module, classes.original_class(module)):
                fusions[module] = None
            continue
        if classes.has_foreign_forward(module) or (match := recognise(module, traces)) is None:
            continue
        pattern = match.pattern
        if isinstance(pattern, Mlp) and in_fp8.isdisjoint(_last_layer(module, pattern)):
            continue
        if not _fits_kernel(module, match):
            unsuited.append(name)
            continue
        classes.rebased(type(module), _fused_class)  # It may refuse a subclass.
        fusions[module] = match
    if unsuited:
        warnings.append(
            f"fuse=True left {len(unsuited)} norms as they are, such as {unsuited[0]}. It fuses "
            f"norms {_NORM_LIMITS}."
        )
    elif in_fp8 and not fusions:
        warnings.append(
            f"fuse=True found no LayerNorm, RMSNorm or MLP in this {type(model).__name__} "
            "whose arithmetic it knows, so nothing was fused."
        )
    return fusions


def fuse(fusions: Fusions) -> None:
    for module, match in fusions.items():
        if match is None:
            vars(module)[FUSED_GATE] = experts.gate_of(module, classes.original_class(module))
        else:
            classes.swap(module, _fused_class)
            _set_match(module, match)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(FUSED_GATE, None)
        if isinstance(module, Fused):
            _link_stack(module, is_linked=False)
            classes.swap(module, classes.unswapped)
            vars(module).pop("_float8_match", None)


def _set_match(module: nn.Module, match: Match | None) -> None:
    vars(module)["_float8_match"] = match
    _link_stack(module, is_linked=True)


def _link_stack(module: Any, is_linked: bool) -> None:
    """Tells q, k and v whether they are one GEMM, for which FSDP2 must give them one scale."""
    layers = layers_on_one_input(module)
    # A copy that began at a layer, and came here through a hook, has not filled that layer in yet.
    states = [x._float8 for x in layers if isinstance(x, Float8Linear) and "_float8" in vars(x)]
    is_attention = bool(layers) and isinstance(module._float8_match.pattern, Attention)
    stacks = is_linked and is_attention and len(states) == len(layers) > 1
    stacks = stacks and can_stack([x.weight for x in layers], [x.bias for x in layers])
    for state in states:
        state.stack = tuple(states) if stacks else ()


def layers_on_one_input(module: nn.Module) -> list[Any]:
    """Those of a fused module, inside any adapters."""
    pattern = getattr(getattr(module, "_float8_match", None), "pattern", None)
    names = pattern.first if isinstance(pattern, Mlp) else getattr(pattern, "projections", ())
    layers = (getattr(module, name, None) for name in names)
    return [getattr(layer, "base_layer", layer) for layer in layers]


def why_not_fused(module: nn.Module) -> str | None:
    """For `summary`: why `fuse` leaves this module to its own code, or None if it does not."""
    if classes.has_foreign_forward(module):
        return "its forward is replaced on the instance"
    if isinstance(module, GatedExperts):
        return None if module._float8_gate_text() else "its gate is not SiLU's, GELU's or gpt-oss's"
    match = module._float8_match if isinstance(module, Fused) else recognise(module, traces=True)
    if match is None and recognition.by_table(module) is not None:
        return "its results are not those of its row in the family table"
    if match is None:
        return "its arithmetic is not known to be that of a norm, or of a SiLU, GELU or ReLU² MLP"
    if not match.holds_for(module):
        return "its code, settings or activation have changed since conversion"
    pattern = match.pattern
    if busy := [x for x in getattr(pattern, "idle", ()) if not is_idle(getattr(module, x))]:
        return f"{busy[0]} is active, or has a hook"
    layers = _last_layer(module, pattern) if isinstance(pattern, Mlp) else None
    if layers is not None and not any(isinstance(x, Converted) for x in layers):
        return f"{pattern.down or pattern.first[0]} is not in FP8"  # type: ignore[union-attr]
    if not _fits_kernel(module, match):
        return f"it is not {_NORM_LIMITS}"
    return None if isinstance(module, Fused) else "it was not converted with fuse=True"


def _last_layer(module: nn.Module, pattern: Mlp) -> Iterable[nn.Module]:
    """With all that it wraps."""
    layer = getattr(module, pattern.down or pattern.first[0], None)
    return layer.modules() if isinstance(layer, nn.Module) else ()


def _fits_kernel(module: nn.Module, match: Match) -> bool:
    pattern = match.pattern
    is_norm = isinstance(pattern, (TorchNorm, WrittenOutNorm))
    return not is_norm or norm.fits_kernel(norm.shape_of(module, pattern))  # type: ignore[arg-type]


def _run(module: Any, cls: Any, match: Match, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's result, from the fused code if that takes these arguments."""
    pattern, rest, is_compiling = match.pattern, dict(kwargs), torch.compiler.is_compiling()
    x = args[0] if args else rest.pop("hidden_states" if len(rest) != 1 else next(iter(rest)), None)
    applies = isinstance(x, Tensor) and not (is_compiling and match.conditions)
    for name in getattr(pattern, "idle", ()):
        applies = applies and is_idle(getattr(module, name))
    output = None
    if applies and isinstance(pattern, DecoderLayer):
        if not (pattern.renamed and any(name in pattern.renamed for name in rest)):
            given = dict(zip(pattern.arguments, args[1:], strict=False))
            output = decoder_layer(module, pattern, x, {**pattern.arguments, **given, **rest})
    elif applies and isinstance(pattern, Attention) and len(args) <= 1:
        output = attention(module, pattern, cls.forward, x, **rest)
    elif applies and len(args) <= 1 and not rest and all(f(module, x) for f in match.conditions):
        if isinstance(pattern, Mlp):
            output = mlp(module, pattern, x)
        elif not is_compiling:  # Inductor fuses a norm that stands alone with its neighbours.
            output = norm.norm_forward(module, pattern, x)  # type: ignore[arg-type]
    return cls.forward(module, *args, **kwargs) if output is None else output


@cache
def _fused_class(cls: Any) -> type:
    if issubclass(cls, Fused):
        return cls

    def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
        match, setting = self._float8_match, current_setting()
        # An exported, traced or vmapped program keeps to the layers' one operator.
        is_off = (setting is not None and not setting.enabled) or is_exporting()
        is_off = is_off or torch.jit.is_tracing() or in_func_transform()
        if match is None or is_off or not match.holds_for(self):
            return cls.forward(self, *args, **kwargs)
        return _run(self, cls, match, args, kwargs)

    # transformers and FSDP's wrapping policies choose blocks by their classes' names.
    keeps_name = cls.__name__.endswith(("DecoderLayer", "Attention"))
    made: Any = classes.with_forward(
        cls, Fused, forward, blank_fused, "" if keeps_name else "Fused"
    )
    made._float8_forward = made.forward
    return made


def blank_fused(original: type) -> object:
    return object.__new__(_fused_class(original))
