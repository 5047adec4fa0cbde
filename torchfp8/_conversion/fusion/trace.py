"""Records a module's forward as a torch.fx graph, with all that the recording took for granted.

The forward runs on proxies, on a stand-in for the module and on a stand-in for its globals, so it
can change nothing, and what it may reach is a short list.
"""

import dis
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchfp8._conversion import classes
from torchfp8._nn.patterns import Assumption

# What a written-out norm may hold, as functions or as methods.
ARITHMETIC = {
    *("add", "mul", "truediv", "div", "pow", "square", "sqrt", "rsqrt", "reciprocal"),
    *("mean", "sum", "to", "type", "type_as", "float"),
    *("getattr", "getitem", "size", "dim", "numel", "len"),
}
# What a trace may hold: also layers' functions, and tests.
_OPERATIONS = ARITHMETIC | {
    *("silu", "gelu", "relu", "chunk", "layer_norm"),
    *("eq", "ne", "lt", "le", "gt", "ge", "mod", "invert", "isinstance", "all", "any"),
    *("isnan", "isinf", "isfinite", "is_contiguous", "is_floating_point"),
}
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda")
_NAMESPACES = (torch, nn, F, math)
_ADMITTED = [
    *(vars(home)[name] for home in (torch, F) for name in _OPERATIONS & vars(home).keys()),
    *(math.sqrt, Tensor),
]
_CONSTANTS = (bool, int, float, str, types.NoneType, torch.dtype)
# Past these, a forward is no norm or MLP.
_MOST_NODES, _MOST_CONDITIONS = 96, 5
_DEFAULT_KEYWORDS = (("inplace", False), ("approximate", "none"))

#: What a node computes, as nested tuples that a `match` statement can take apart: a constant,
#: `("input",)`, `("attribute", name)`, `("call", child, argument, position in the forward)`, or
#: `(operation, *arguments, *keywords)`. Keywords are `(name, value)`, in the order of their names.
Formula = Any


class _Refused(BaseException):
    """The forward does something that a trace cannot show. No `except Exception` catches this."""


class Trace(NamedTuple):
    """One path through a forward of one tensor. Each call of a child is part of its formula."""

    output: fx.Node
    formula: Formula
    #: The asserts and branches on the way, with their outcomes.
    conditions: list[tuple[fx.Node, bool]]
    assumptions: list[Assumption]


def traces_of(module: nn.Module, answers: Sequence[bool] = ()) -> Iterator[Trace]:
    """Each path that ends in a tensor. `answers` are the outcomes of the first conditions."""
    tracer = _Tracer(module, answers)
    try:
        output = tracer.stand_in.forward(tracer.create_proxy("placeholder", "x", (), {})).node
        # A call whose result is dropped is made for its side effect.
        if tracer.calls <= ancestors(output) and not tracer.has_written():
            yield Trace(output, tracer.formulas[output], tracer.conditions, tracer.assumptions)
    except (_Refused, Exception):  # Whatever the forward raises, this path has no formula.
        pass
    outcomes = [outcome for _, outcome in tracer.conditions]
    for index in range(len(answers), len(outcomes)):
        yield from traces_of(module, [*outcomes[:index], False])


def operation_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def ancestors(node: fx.Node) -> set[fx.Node]:
    """`node`, and all that it is computed from."""
    found = {node}
    for each in reversed(node.graph.nodes):
        if each in found:
            found.update(each.all_input_nodes)
    return found


def evaluate(node: fx.Node, x: Tensor, attribute: Callable[[str], object]) -> Any:
    values: dict[fx.Node, Any] = {}
    needed = ancestors(node)
    for each in (each for each in node.graph.nodes if each in needed):
        args, kwargs = fx.map_arg((each.args, each.kwargs), values.__getitem__)
        if each.op == "placeholder":
            values[each] = x
        elif each.op == "get_attr":
            values[each] = attribute(each.target)
        elif each.op == "call_method":
            values[each] = getattr(args[0], each.target)(*args[1:], **kwargs)
        else:
            values[each] = each.target(*args, **kwargs)
    return values[node]


def same_outcome(test: fx.Node, outcome: bool) -> Callable[[nn.Module, Tensor], bool]:
    return lambda module, x: bool(evaluate(test, x, lambda name: getattr(module, name))) == outcome


def same_attribute(name: str, value: object) -> Assumption:
    return lambda module: getattr(module, name, _Refused) is value


def same_method(module: nn.Module, name: str) -> Assumption:
    function = getattr(classes.original_class(module), name)
    return lambda each: name not in each.__dict__ and getattr(type(each), name) is function


class _Proxy(fx.Proxy):
    # fx would record these as if they were not in place, and they could change the caller's tensor.
    __iadd__ = __imul__ = __itruediv__ = __ipow__ = None
    # A set or a formatted string would take the proxy for its value, and leave no condition.
    __hash__ = __repr__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        tracer: Any = self.tracer
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "type" and self.node.args[1:] == ("device",):
            raise _Refused  # It is no method, as a tensor's is.
        if name in _OPERATIONS:
            return lambda *args, **kw: tracer.create_proxy("call_method", name, (self, *args), kw)
        if name not in _PROPERTIES:
            value = tracer.read_of_child(self.node, name)
            if not isinstance(value, Tensor):
                return value
        return tracer.create_proxy("call_function", getattr, (self, name), {})

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("node", "tracer"):
            raise _Refused
        vars(self)[name] = value


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, module: nn.Module, answers: Sequence[bool]) -> None:
        super().__init__(fx.Graph())
        self.module, self.stand_in = module, _StandIn(self._read_attribute)
        self.formulas: dict[fx.Node, Formula] = {}
        self.calls: set[fx.Node] = set()  # Of children.
        self.conditions: list[tuple[fx.Node, bool]] = []
        self.assumptions: list[Assumption] = []
        self._answers = iter(answers)
        self._globals: list[_Globals] = []
        self._cells: list[tuple[types.CellType, object]] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if len(self.formulas) == _MOST_NODES or "out" in node.kwargs or node.kwargs.get("inplace"):
            raise _Refused
        self.formulas[node] = self._formula_of(node)
        return _Proxy(node, self)

    def _formula_of(self, node: fx.Node) -> Formula:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.formulas.__getitem__)
        keywords = sorted(x for x in kwargs.items() if x not in _DEFAULT_KEYWORDS)
        match node.op, operation_of(node), args:
            case "placeholder", _, _:
                return ("input",)
            case "get_attr", name, _:
                return ("attribute", name)
            case _, "__call__", (("attribute", child), argument) if not kwargs:
                self.calls.add(node)
                return ("call", child, argument, len(self.calls))
            case _, operation, () if operation in _OPERATIONS and "input" in kwargs:
                return (operation, kwargs["input"], *(x for x in keywords if x[0] != "input"))
            case _, operation, _ if operation in _OPERATIONS:
                return (operation, *args, *keywords)
        raise _Refused

    def create_arg(self, a: Any) -> Any:
        return a if a is Tensor else super().create_arg(a)

    def to_bool(self, obj: fx.Proxy) -> bool:
        # Each call makes these tests anew, and must not run a child twice.
        if len(self.conditions) == _MOST_CONDITIONS or self.calls & ancestors(obj.node):
            raise _Refused
        self.conditions.append((obj.node, next(self._answers, True)))
        return self.conditions[-1][1]

    def has_written(self) -> bool:
        """Whether the forward assigned to a global, or to a variable of a closure."""
        return any(len(each) > 1 for each in self._globals) or any(
            cell.cell_contents is not value for cell, value in self._cells
        )

    def read(self, look_up: Callable[[], object]) -> Any:
        """What the forward gets in place of a value from outside the module."""
        value = look_up()
        self.assumptions.append(lambda _: look_up() is value)
        if isinstance(value, _CONSTANTS) or any(value is each for each in _ADMITTED):
            return value
        if any(value is each for each in _NAMESPACES):
            return _StandIn(lambda name: self.read(lambda: getattr(value, name)))
        if isinstance(value, types.FunctionType):
            return self.confined(value)
        raise _Refused

    def confined(self, function: types.FunctionType) -> types.FunctionType:
        """A copy that reads its globals and its closure through `read`."""
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if len(self._globals) > _MOST_NODES or not all(isinstance(x, _CONSTANTS) for x in defaults):
            raise _Refused
        if _hides_a_branch(function.__code__):
            raise _Refused
        self._globals.append(namespace := _Globals(self, function.__globals__))
        held = [self.read(lambda c=c: c.cell_contents) for c in function.__closure__ or ()]  # type: ignore[misc]
        cells = tuple(map(types.CellType, held))
        self._cells += zip(cells, held, strict=True)
        copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _read_attribute(self, name: str) -> object:
        module, assumptions = self.module, self.assumptions
        member = inspect.getattr_static(classes.original_class(module), name, None)
        # A forward on the instance wraps the class's, or else is never fused.
        is_overridden = name != "forward" and name in vars(module)
        if isinstance(member, types.FunctionType) and not is_overridden:
            same = same_forward(module) if name == "forward" else same_method(module, name)
            assumptions.append(same)
            return types.MethodType(self.confined(member), self.stand_in)
        if not isinstance(member, _CONSTANTS):
            raise _Refused
        value = getattr(module, name)
        if isinstance(value, Tensor) or callable(value):
            assumptions.append(lambda module: getattr(module, name, None) is not None)
            return self.create_proxy("get_attr", name, (), {})  # Looked up anew in each call.
        is_shape = type(value) is tuple and all(type(side) is int for side in value)
        if not (is_shape or isinstance(value, _CONSTANTS)):
            raise _Refused
        assumptions.append(same_attribute(name, value))
        return value

    def read_of_child(self, child: fx.Node, name: str) -> object:
        """A constant or a tensor that a submodule holds, such as `in_features` or `bias`."""

        def look_up(module: nn.Module) -> object:
            holder = getattr(module, str(child.target), None)
            return getattr(holder, name, _Refused) if isinstance(holder, nn.Module) else _Refused

        value = look_up(self.module) if child.op == "get_attr" else _Refused
        if isinstance(value, Tensor):
            self.assumptions.append(lambda module: isinstance(look_up(module), Tensor))
        elif isinstance(value, _CONSTANTS):
            self.assumptions.append(lambda module: look_up(module) is value)
        else:
            raise _Refused
        return value


class _Globals(dict[str, object]):
    def __init__(self, tracer: _Tracer, real: dict[str, object]) -> None:
        super().__init__(__builtins__={})
        self._tracer, self._real = tracer, real

    def __missing__(self, name: str) -> object:
        if name not in self._real and name in ("len", "isinstance"):
            builtin = len if name == "len" else isinstance
            return lambda *args: self._tracer.create_proxy("call_function", builtin, args, {})
        real = self._real
        return self._tracer.read(lambda: real.get(name, _Refused))


class _StandIn:
    """For the module, or for a namespace such as `torch`."""

    def __init__(self, read: Callable[[str], object]) -> None:
        vars(self)["_read"] = read

    def __getattr__(self, name: str) -> Any:
        return self._read(name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise _Refused


def _hides_a_branch(code: types.CodeType) -> bool:
    """Whether the code may go one way on proxies and another on tensors, and leave no condition."""
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        # No proxy can intercept `is`, so it would answer False. Only `is None` is right that way.
        if second.opname == "IS_OP" and (first.opname, first.argval) != ("LOAD_CONST", None):
            return True
        if second.opname in ("MATCH_CLASS", "MATCH_SEQUENCE"):  # These ask for the proxy's type.
            return True
        # A bare `except` would catch `_Refused`. Python 3.10 starts one with a jump to two pops.
        is_old_handler = first.opname == "POP_TOP" and first.is_jump_target
        if second.opname == "POP_TOP" and (first.opname == "PUSH_EXC_INFO" or is_old_handler):
            return True
    return any(_hides_a_branch(x) for x in code.co_consts if isinstance(x, types.CodeType))


def same_forward(module: nn.Module) -> Assumption:
    cls = classes.original_class(module)
    function = cls.forward
    return lambda _: cls.forward is function
