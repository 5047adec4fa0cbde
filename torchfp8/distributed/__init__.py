"""Tensor-parallel styles that communicate in FP8."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from torchfp8.distributed._tp.styles import (
        Float8ColwiseParallel,
        Float8RowwiseParallel,
        PrepareFloat8ModuleInput,
    )

__all__ = ["Float8ColwiseParallel", "Float8RowwiseParallel", "PrepareFloat8ModuleInput"]


def __getattr__(name: str) -> object:
    # DTensor takes seconds to import, and `import torchfp8` needs this package's lighter modules.
    if name in __all__:
        from torchfp8.distributed._tp import styles

        return getattr(styles, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
