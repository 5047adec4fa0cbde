"""Turns a straight-line forward into a formula, so that modules are known by their arithmetic.

The forward runs on symbols, not on the module. Nothing is computed and no state can change.
"""

import dis
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

# All that a known formula takes from the `torch` namespace.
_TORCH_NAMES = {
    "nn",
    "functional",
    "float",
    "float32",
    "dtype",
    "mean",
    "mul",
    "pow",
    "rsqrt",
    "square",
}
# Past this, a forward is no norm or MLP, and its text could double with each step.
_LONGEST_TEXT = 1000


class NoFormula(Exception):
    """The forward does something that a formula cannot show."""


class Symbol:
    """A value, written out as the expression that made it. Equal spellings give one text."""

    # In-place arithmetic would change the caller's tensor, and these would branch or loop.
    __imul__ = __iadd__ = __bool__ = __iter__ = None
    _SYNONYMS: ClassVar[dict[str, Callable[..., "Symbol"]]] = {
        "float": lambda x: x.to(torch.float32),
        "type_as": lambda x, other: x.to(other.dtype),
        "square": lambda x: x.pow(2),
        "mul": lambda x, other: x * other,
    }

    def __init__(self, text: str, steps: list[str], of: "tuple[Symbol, str] | None" = None) -> None:
        self._text, self._steps, self._of = text, steps, of

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "Symbol":
        if name.startswith("_"):
            raise AttributeError(name)
        return Symbol(f"{self}.{name}", self._steps, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> "Symbol":
        if self._of is not None and self._of[1] in self._SYNONYMS:
            return self._SYNONYMS[self._of[1]](self._of[0], *args, **kwargs)
        if "dim" in kwargs:
            args = (*args, kwargs.pop("dim"))
        named = (f"{key}={value!r}" for key, value in sorted(kwargs.items()))
        return self._step(f"{self}({', '.join([*map(repr, args), *named])})")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(args[0], func.__name__)(*args[1:], **(kwargs or {}))

    def __mul__(self, other: object) -> "Symbol":
        return self._step("({} * {})".format(*sorted(map(repr, (self, other)))))

    def __add__(self, other: object) -> "Symbol":
        return self._step("({} + {})".format(*sorted(map(repr, (self, other)))))

    def __pow__(self, exponent: object) -> "Symbol":
        return self.pow(exponent)

    def _step(self, text: str) -> "Symbol":
        if len(text) > _LONGEST_TEXT:
            raise NoFormula
        self._steps.append(text)
        return Symbol(text, self._steps)


@dataclass(frozen=True)
class Formula:
    text: str
    #: The attributes of `self` that it reads, in the order of their first use.
    attributes: tuple[str, ...]

    def match(self, pattern: Callable[..., Any]) -> tuple[str, ...] | None:
        """The attributes that make `pattern(x, *attributes)` this formula, if any do."""
        if len(self.attributes) + 1 != pattern.__code__.co_argcount:
            return None
        for names in itertools.permutations(self.attributes):
            symbols = (Symbol(text, []) for text in ("x", *(f"self.{name}" for name in names)))
            if repr(pattern(*symbols)) == self.text:
                return names
        return None


@cache
def formula_of(cls: type) -> Formula | None:
    """What `cls.forward(self, x)` returns. None if it could do anything besides."""
    steps: list[str] = []
    attributes: list[str] = []

    class Self:
        def __getattr__(self, name: str) -> Any:
            member = getattr(cls, name, None)
            if inspect.isfunction(member):
                return _checked(member).__get__(self)
            if member is not None:
                raise NoFormula
            attributes.append(name)
            return Symbol(f"self.{name}", steps)

    try:
        result = Self().forward(Symbol("x", steps))
    except (NoFormula, TypeError, AttributeError, LookupError):
        return None
    # A step that the result does not use was taken for its side effect.
    if not isinstance(result, Symbol) or not all(step in repr(result) for step in steps):
        return None
    return Formula(repr(result), tuple(dict.fromkeys(attributes)))


def _checked(function: Any) -> Any:
    """`function`, if it has no branch, stores nothing, and reaches nothing but torch."""
    if function.__closure__ or function.__code__.co_argcount != 2:
        raise NoFormula
    for instruction in dis.get_instructions(function):
        kind = instruction.opname
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            raise NoFormula
        if kind.startswith(("STORE", "DELETE", "IMPORT", "RAISE")) and "FAST" not in kind:
            raise NoFormula
        if kind == "LOAD_GLOBAL" and not _is_torch(function.__globals__.get(instruction.argval)):
            raise NoFormula
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and _is_other_torch_name(instruction.argval):
            raise NoFormula
    return function


def _is_torch(value: object) -> bool:
    return any(value is known for known in (torch, torch.nn, torch.nn.functional, torch.rsqrt))


def _is_other_torch_name(name: str) -> bool:
    """A function of torch's that is given no symbol would really run."""
    return hasattr(torch, name) and name not in _TORCH_NAMES
