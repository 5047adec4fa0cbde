"""`torchfp8.autocast`: another recipe, or none, for a region of a program."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state import regions as _regions
from torchfp8._state.regions import Setting
from torchfp8._torch_compat import change_while_tracing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class autocast:
    """Switches converted layers off, or to another recipe. A context manager or a decorator.

    The innermost one decides, and only for its own thread. Backward and a checkpoint's
    recomputation use what the forward used, wherever they are called.

    Args:
        enabled: With False, converted layers compute what `nn.Linear` does.
        recipe: A preset's name or a `Recipe`. With None, each layer uses its own.

    Example:
        in_fp8 = model(batch)
        with torchfp8.autocast(enabled=False):
            exact = model(batch)
    """

    def __init__(self, enabled: bool = True, recipe: str | Recipe | None = None) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(
                f"enabled is {enabled!r}. Pass True or False, as in "
                "torchfp8.autocast(enabled=True, recipe='rowwise')."
            )
        self._setting = Setting(enabled, None if recipe is None else as_recipe(recipe))

    def __enter__(self) -> "autocast":
        if is_dynamo_compiling():
            change_while_tracing(_store, (*_traced.settings, self._setting))
        else:
            _regions.open_region(self._setting)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling():
            change_while_tracing(_store, _traced.settings[:-1])
        else:
            _regions.close_region()

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        enabled, recipe = self._setting.enabled, self._setting.recipe

        @functools.wraps(function)
        def in_region(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Dynamo enters only a context manager that it has seen being made.
            with autocast(enabled, recipe):
                return function(*args, **kwargs)

        return in_region


def current_setting() -> Setting | None:
    """What a layer that is about to run runs under. None outside every region."""
    if is_dynamo_compiling():
        return _traced.settings[-1] if _traced.settings else _regions.guarded_setting
    return _regions.setting_now() if _regions.ever_used else None


class _Traced(threading.local):
    """The regions that were entered inside the function that Dynamo is tracing."""

    def __init__(self) -> None:
        self.settings: tuple[Setting, ...] = ()


_traced = _Traced()


def _store(settings: tuple[Setting, ...]) -> None:
    _traced.settings = settings
