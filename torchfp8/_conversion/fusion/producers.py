"""Finds a model's norms and gated MLPs, and swaps their classes for fused subclasses."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, SupportsIndex

from torch import Tensor, nn

from torchfp8._conversion import classes as _classes
from torchfp8._conversion.fusion import patterns
from torchfp8._conversion.fusion.forwards import (
    Consumer,
    Fused,
    GatedMlpForward,
    LayerNormForward,
    LlamaNormForward,
    RMSNormForward,
    fits_norm_kernel,
)
from torchfp8._conversion.sites import weight_shape
from torchfp8._native import _C
from torchfp8._nn.linear import Converted

_UNFUSED = "_float8_unfused"
_TORCH_NORMS: dict[Any, type] = {
    nn.LayerNorm.forward: LayerNormForward,
    nn.RMSNorm.forward: RMSNormForward,
}


def fuse(model: nn.Module) -> None:
    found, unsuited = False, []
    for name, module, consumer in _candidates(model):
        if consumer is None:
            unsuited.append(name)
            continue
        found = True
        _classes.swap(module, _fused)
        module._float8_consumer = consumer  # type: ignore[assignment]
    if unsuited:
        warnings.warn(
            f"fuse=True left {len(unsuited)} norms as they are, such as {unsuited[0]}. It fuses "
            f"norms over one dimension that is a multiple of {_C.NORM_WIDTH_MULTIPLE} and at most "
            f"{_C.WIDEST_NORM}.",
            stacklevel=4,
        )
    elif not found and any(True for _ in _converted_in(model)):
        warnings.warn(
            f"fuse=True found no LayerNorm, RMSNorm or SwiGLU MLP in this {type(model).__name__} "
            "whose arithmetic it knows, so nothing was fused.",
            stacklevel=4,
        )


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            _classes.swap(module, _unfused)
            del module._float8_consumer


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, Consumer | None]]:
    """Each module that is known, with its consumer, or None if the kernels cannot take it."""
    modules = dict(model.named_modules())
    by_width = cache(lambda name: _layers_by_width(modules[name]))
    for name, module in modules.items():
        if not any(True for _ in module.children()):
            shape = _norm_shape(module)
            if shape is None:
                continue
            if len(shape) != 1 or not fits_norm_kernel(shape[0]):
                yield name, module, None
                continue
            nearest = (by_width(ancestor).get(shape[0]) for ancestor in _ancestors(name))
            layer = next((each for each in nearest if each is not None), None)
            yield name, module, Consumer(None if layer is None else layer._float8)
        elif (layer := _mlp_consumer(module)) is not None:
            yield name, module, Consumer(layer._float8)


def _norm_shape(module: Any) -> tuple[int, ...] | None:
    """The shape over which a known norm works."""
    cls = _unfused(_classes.original_class(module))
    if _classes.has_foreign_forward(module):
        return None
    if cls.forward in _TORCH_NORMS:
        return tuple(module.normalized_shape)
    if pattern := patterns.llama_norm(cls):
        weight = getattr(module, pattern.weight, None)
        if isinstance(weight, Tensor) and type(getattr(module, pattern.epsilon, None)) is float:
            return tuple(weight.shape)
    return None


def _mlp_consumer(module: nn.Module) -> Converted | None:
    """The FP8 layer that takes the product, in a known MLP that has one."""
    pattern = patterns.gated_mlp(_unfused(_classes.original_class(module)))
    if pattern is None or _classes.has_foreign_forward(module):
        return None
    if pattern.activation and not patterns.is_silu(getattr(module, pattern.activation, None)):
        return None
    down = getattr(module, pattern.down, None)
    return next(_converted_in(down), None) if isinstance(down, nn.Module) else None


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _converted_in(module: nn.Module) -> Iterator[Converted]:
    return (each for each in module.modules() if isinstance(each, Converted))


def _layers_by_width(module: nn.Module) -> dict[int, Converted]:
    return {weight_shape(layer)[1]: layer for layer in _converted_in(module)}


@cache
def _fused(cls: Any) -> type:
    if issubclass(cls, Fused):
        return cls
    pattern = patterns.llama_norm(cls) or patterns.gated_mlp(cls)
    by_pattern = LlamaNormForward if isinstance(pattern, patterns.LlamaNorm) else GatedMlpForward
    members = {
        _UNFUSED: cls,
        "_float8_pattern": pattern,
        "__reduce_ex__": _reduce,
        "__module__": __name__,
    }
    return type(f"Fused{cls.__name__}", (_TORCH_NORMS.get(cls.forward, by_pattern), cls), members)


def _unfused(cls: type) -> Any:
    return vars(cls).get(_UNFUSED, cls)


def _reduce(module: nn.Module, protocol: SupportsIndex) -> Any:
    """Pickles by the original class, because the fused one cannot be imported."""
    original = getattr(module, _UNFUSED)
    return (_blank_fused, (original,), *original.__reduce_ex__(module, protocol)[2:])


def _blank_fused(original: type) -> Any:
    return object.__new__(_fused(original))
