"""Reads from a module's source what its forward does, since running it could change its state."""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from torchfp8._nn.linear import CAST_METHODS

# An attribute path from `self`: ("proj", "weight") is `self.proj.weight`, and () is `self`.
Path = tuple[str, ...]

METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad", "is_cuda"}


@dataclass
class Usage(ast.NodeVisitor):
    """What one method mentions."""

    self_name: str
    paths: set[Path] = field(default_factory=set)
    super_methods: set[str] = field(default_factory=set)
    #: The global functions that it gives `self` as their first argument.
    helpers: set[str] = field(default_factory=set)
    applies_linear_to_weight: bool = False
    #: Whether the weight reaches `F.linear` through a cast or a local name.
    passes_weight_indirectly: bool = False
    #: The local names that hold the weight or a cast of it, so far in the method.
    weight_names: set[str] = field(default_factory=set)

    def is_weight(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return node.func.attr in CAST_METHODS and self.is_weight(node.func.value)
        return ast.unparse(node) in (f"{self.self_name}.weight", *self.weight_names)

    def visit_Assign(self, node: ast.Assign) -> None:
        bound = {target.id for target in node.targets if isinstance(target, ast.Name)}
        holders = bound if self.is_weight(node.value) else set()
        self.visit(node.value)
        for target in node.targets:
            self.visit(target)
        self.weight_names |= holders

    def visit_Name(self, node: ast.Name) -> None:
        if node.id == self.self_name:
            self.paths.add(())
        if not isinstance(node.ctx, ast.Load):
            self.weight_names.discard(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        root: ast.expr = node
        path: Path = ()
        while isinstance(root, ast.Attribute):
            path = (root.attr, *path)
            root = root.value
        if isinstance(root, ast.Name) and root.id == self.self_name:
            self.paths.add(path)
        elif isinstance(root, ast.Call) and ast.unparse(root.func) == "super":
            self.super_methods.add(path[0])
        else:
            self.visit(root)

    def visit_Compare(self, node: ast.Compare) -> None:
        # `self.proj is not None` cannot lead to a call of the layer.
        if not (isinstance(node.left, ast.Attribute) and type(node.ops[0]) in (ast.Is, ast.IsNot)):
            self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        callee = ast.unparse(node.func).split(".")
        weights = node.args[1:2] + [k.value for k in node.keywords if k.arg == "weight"]
        is_linear = callee[-2:] in (["F", "linear"], ["functional", "linear"], ["linear"])
        takes_weight = any(ast.unparse(w) == f"{self.self_name}.weight" for w in weights)
        if (is_linear and takes_weight) or callee[-2:] == ["Linear", "forward"]:
            self.applies_linear_to_weight = True
        elif is_linear and any(map(self.is_weight, weights)):
            self.applies_linear_to_weight = self.passes_weight_indirectly = True
        takes_self = bool(node.args) and ast.unparse(node.args[0]) == self.self_name
        if takes_self and isinstance(node.func, ast.Name):
            self.helpers.add(node.func.id)
            for argument in (*node.args[1:], *node.keywords):
                self.visit(argument)
        else:
            self.generic_visit(node)


def reached_from_forward(cls: type) -> dict[Callable[..., Any], Usage | None]:
    """The methods that `cls.forward` may run. One whose source is unavailable maps to None."""
    reached: dict[Callable[..., Any], Usage | None] = {}

    def follow(name: str, classes: Sequence[type]) -> None:
        owner = next((each for each in classes if name in vars(each)), None)
        if owner is None:
            return
        member = vars(owner)[name]
        visit(member.fget if isinstance(member, property) else member, owner)

    def visit(method: Any, owner: type) -> None:
        if not inspect.isfunction(method) or method in reached:
            return
        usage = reached[method] = _usage(method)
        if usage is None:
            return
        for path in filter(None, usage.paths):
            follow(path[0], cls.__mro__)
        for inherited in usage.super_methods:
            follow(inherited, cls.__mro__[cls.__mro__.index(owner) + 1 :])
        for name in usage.helpers:
            helper = _function_of(inspect.unwrap(method).__globals__.get(name))
            if inspect.isfunction(helper):
                visit(helper, owner)
            else:  # Such as `getattr`, which may reach anything.
                reached[method] = replace(usage, paths={*usage.paths, ()})

    follow("forward", cls.__mro__)
    return reached


def bypasses_child(parent: type, child: str) -> bool:
    """Whether `parent.forward` is sure to compute with a child's weight and never to call it."""
    paths: set[Path] = set()
    for usage in reached_from_forward(parent).values():
        if usage is None:
            return False
        paths |= usage.paths
    may_call = {(), (child,), (child, "forward"), (child, "__call__")}
    if paths & may_call or any(path[0] == "_modules" for path in paths):
        return False
    return any(path[:2] == (child, "weight") and not METADATA & set(path[2:]) for path in paths)


@lru_cache(maxsize=4096)
def _usage(method: Callable[..., Any]) -> Usage | None:
    try:
        source = inspect.getsource(method)
        # Dedenting would fail on a string that has a line in column 0.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    definition = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if definition is None or not (arguments := definition.args.posonlyargs + definition.args.args):
        return None
    usage = Usage(arguments[0].arg)
    for statement in definition.body:
        usage.visit(statement)
    return usage


def _function_of(helper: object) -> object:
    """transformers wraps a function in a module if an equivalent kernel may replace it."""
    if type(helper).__qualname__ != "_create_func_module.<locals>.Func":
        return helper
    return inspect.getclosurevars(type(helper).forward).nonlocals.get("func")  # type: ignore[attr-defined]
