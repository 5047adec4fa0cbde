"""The fused classes, and the swap to them.

A fused module runs its own code where that is no longer what was recognised, where the operators
would not repeat it exactly, and where FP8 is off. So does a norm when compiled.
"""

from collections.abc import Callable, Iterable, Set
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from torchfp8._conversion import classes, experts, sharing
from torchfp8._conversion.adapters import converted_class
from torchfp8._conversion.fusion import activations, patterns
from torchfp8._conversion.fusion.mlps import Mlp, is_idle
from torchfp8._conversion.fusion.patterns import Match, TorchNorm, WrittenOutNorm
from torchfp8._native import _C
from torchfp8._nn.experts import FUSED_ACTIVATION, GatedExperts
from torchfp8._nn.linear import Converted
from torchfp8._nn.mlp import Formula, mlp
from torchfp8._nn.norm import are_plain, fits_norm_kernel, fused_norm, memory_order
from torchfp8._recipe import Recipe
from torchfp8._state.autocast import current_setting
from torchfp8._torch_compat import autocast_widens, is_exporting

# What `nn.RMSNorm(eps=None)` adds, whatever the input's dtype.
_DEFAULT_EPSILON = torch.finfo(torch.float32).eps
_RELEASED_ATTRIBUTE = "_float8_consumer"


class Fused(sharing.HoldsFormula):
    _float8_match: Match | None = None
    #: False for an MLP that the first release pickled, which keeps the gradients that it had.
    _float8_saves_fp8 = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: x for key, x in state.items() if key != _RELEASED_ATTRIBUTE})
        self._float8_match = patterns.recognise(self)
        if _RELEASED_ATTRIBUTE in state:
            self._float8_saves_fp8 = False

    def _float8_holds_formula(self) -> bool:
        return self._float8_match is not None and self._float8_match.holds_for(self)


#: Experts have no match: their gate is fused within their own forward.
Fusions = dict[nn.Module, Match | None]


def plan(model: nn.Module, in_fp8: Set[nn.Module], warnings: list[str]) -> Fusions:
    """`in_fp8` are the modules that conversion leaves converted."""
    fusions: Fusions = {}
    unsuited = []
    for name, module in model.named_modules():
        if module in in_fp8:
            is_gated = issubclass(classes.rebased(type(module), converted_class), GatedExperts)
            if is_gated and _has_swiglu(module):
                fusions[module] = None
            continue
        if classes.has_foreign_forward(module) or (match := patterns.recognise(module)) is None:
            continue
        if isinstance(match.pattern, Mlp):
            if in_fp8.isdisjoint(_last_layer(module, match.pattern)):
                continue
        elif not _fits_kernel(module, match.pattern):
            unsuited.append(name)
            continue
        classes.rebased(type(module), _fused_class)  # It may refuse a subclass.
        fusions[module] = match
    if unsuited:
        warnings.append(
            f"fuse=True left {len(unsuited)} norms as they are, such as {unsuited[0]}. It fuses "
            f"norms over one dimension that is a multiple of {_C.NORM_WIDTH_MULTIPLE} and at most "
            f"{_C.WIDEST_NORM}."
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
            vars(module)[FUSED_ACTIVATION] = module.act_fn
        else:
            classes.swap(module, _fused_class)
            vars(module)["_float8_match"] = match
            vars(module).pop("_float8_saves_fp8", None)


def why_not_fused(module: nn.Module) -> str | None:
    """For `summary`: why `fuse` leaves this norm or MLP to its own code, or None if it does not."""
    if classes.has_foreign_forward(module):
        return "its forward is replaced on the instance"
    if isinstance(module, GatedExperts):
        return None if module._float8_fuses() else "its experts' gate is not a plain SwiGLU"
    match = module._float8_match if isinstance(module, Fused) else patterns.recognise(module)
    if match is None:
        return "its arithmetic is not known to be that of a norm, or of a SiLU or GELU MLP"
    if not match.holds_for(module):
        return "its code, settings or activation have changed since conversion"
    if isinstance(match.pattern, Mlp):
        if not any(isinstance(x, Converted) for x in _last_layer(module, match.pattern)):
            return f"{match.pattern.down or match.pattern.first[0]} is not in FP8"
    elif not _fits_kernel(module, match.pattern):
        return (
            f"it is not over one dimension that is a multiple of {_C.NORM_WIDTH_MULTIPLE} and at "
            f"most {_C.WIDEST_NORM}"
        )
    return None if isinstance(module, Fused) else "it was not converted with fuse=True"


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(FUSED_ACTIVATION, None)
        if isinstance(module, Fused):
            classes.swap(module, classes.unswapped)
            for name in ("_float8_match", "_float8_saves_fp8"):
                vars(module).pop(name, None)


def _has_swiglu(module: nn.Module) -> bool:
    is_gated = experts.has_default_gate(module, classes.original_class(module))
    activation = activations.held_by(module, "act_fn") if is_gated else None
    return activation is not None and activation.name == "silu"


def _last_layer(module: nn.Module, pattern: Mlp) -> Iterable[nn.Module]:
    """With all that it wraps."""
    layer = getattr(module, pattern.down or pattern.first[0], None)
    return layer.modules() if isinstance(layer, nn.Module) else ()


def _fits_kernel(module: nn.Module, norm: TorchNorm | WrittenOutNorm) -> bool:
    return len(shape := _norm_shape(module, norm)) == 1 and fits_norm_kernel(*shape)


def _norm_shape(module: Any, norm: TorchNorm | WrittenOutNorm) -> tuple[int, ...]:
    if isinstance(norm, TorchNorm):
        return tuple(module.normalized_shape)
    return tuple(getattr(module, norm.weight).shape)


def _run(module: Fused, own_code: Callable[[], Any], inputs: tuple[Any, ...]) -> Any:
    match, setting = module._float8_match, current_setting()
    if match is None or (setting is not None and not setting.enabled):
        return own_code()
    x, pattern = next(iter(inputs), None), match.pattern
    recipe = None if setting is None else setting.recipe
    applies = len(inputs) == 1 and isinstance(x, Tensor)
    applies = applies and match.holds_for(module) and match.accepts(module, inputs[0])
    if isinstance(pattern, Mlp):
        if not (applies and _are_idle(module, pattern)):
            return sharing.in_scope(module, own_code)
        return sharing.in_scope(module, lambda: _mlp(module, pattern, inputs[0], recipe))
    output = None
    if applies and are_plain(x) and x.shape[-1:] == _norm_shape(module, pattern):
        run = _torch_norm if isinstance(pattern, TorchNorm) else _written_out_norm
        output = run(module, pattern, x, recipe) if fits_norm_kernel(x.shape[-1]) else None  # type: ignore[arg-type]
    return own_code() if output is None else output


def _run_compiled(module: Fused, own_code: Callable[[], Any], inputs: tuple[Any, ...]) -> Any:
    """The compiler fuses a norm itself. An exported program keeps to the layers' one operator."""
    match = module._float8_match
    if match is None or not isinstance(match.pattern, Mlp) or is_exporting():
        return own_code()
    setting = current_setting()
    if match.conditions or (setting is not None and not setting.enabled):
        return own_code()
    applies = len(inputs) == 1 and isinstance(inputs[0], Tensor)
    if not (applies and match.holds_for(module) and _are_idle(module, match.pattern)):
        return own_code()
    return _mlp(module, match.pattern, inputs[0], None)


def _are_idle(module: nn.Module, pattern: Mlp) -> bool:
    return all(is_idle(getattr(module, name)) for name in pattern.idle)


def _mlp(module: Fused, pattern: Mlp, x: Tensor, recipe: Recipe | None) -> Tensor:
    first = [getattr(module, name) for name in pattern.first]
    down = None if pattern.down is None else getattr(module, pattern.down)
    options = (pattern.packed, pattern.up_runs_first, module._float8_saves_fp8)
    formula = Formula(first, down, pattern.activation, *options)
    output = mlp(module, x, formula, recipe)
    for name in pattern.after:
        output = getattr(module, name)(output)
    return output


def _torch_norm(module: Any, norm: TorchNorm, x: Tensor, recipe: Recipe | None) -> Tensor | None:
    # LayerNorm's result is contiguous. RMSNorm's has the input's order on some devices.
    if not norm.centered and memory_order(x) != list(range(x.dim())):
        return None
    weight, bias = module.weight, module.bias if norm.centered else None
    if autocast_widens("layer_norm" if norm.centered else "rms_norm", x.device.type):
        x, weight, bias = x.float(), *(t if t is None else t.float() for t in (weight, bias))
    if not are_plain(x, weight, bias):
        return None
    return fused_norm(
        module,
        x,
        weight,
        bias,
        epsilon=_DEFAULT_EPSILON if module.eps is None else module.eps,
        centered=norm.centered,
        normalized_dtype=torch.float32,
        recipe=recipe,
    )


def _written_out_norm(
    module: nn.Module, norm: WrittenOutNorm, x: Tensor, recipe: Recipe | None
) -> Tensor | None:
    weight, order = getattr(module, norm.weight), memory_order(x)
    epsilon = getattr(module, norm.epsilon) if isinstance(norm.epsilon, str) else norm.epsilon
    if order is None or not are_plain(x, weight) or not isinstance(epsilon, float):
        return None
    is_permuted = order != sorted(order)
    y = fused_norm(
        module,
        x.permute(order) if is_permuted else x,
        1 + weight.float() if norm.adds_one else weight,
        None,
        epsilon=epsilon,
        centered=False,
        normalized_dtype=x.dtype if norm.rounds_before_weight else torch.float32,
        recipe=recipe,
    )
    return y.movedim(sorted(order), order) if is_permuted else y


@cache
def _fused_class(cls: Any) -> type:
    if issubclass(cls, Fused):
        return cls
    made = classes.subclass(cls, f"Fused{cls.__name__}", (Fused, cls), blank_fused)
    classes.wrap_forward(made, _run, _run_compiled)
    return made


def blank_fused(original: type) -> object:
    return object.__new__(_fused_class(original))
