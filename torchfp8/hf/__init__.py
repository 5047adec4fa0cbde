"""Hugging Face's Trainer and checkpoints. Each name imports what it needs on first use."""

import importlib as _importlib

# Each public name, and the module that defines it.
_HOMES = {
    "Float8Callback": "_callback",
    "ScalingState": "_accelerate",
    "export": "_export",
    "load": "_load",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
