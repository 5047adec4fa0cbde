"""Pins what is public. A line of public_api.txt changes only with a line in CHANGELOG.md."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import torchfp8
from torchfp8._diagnostics.fused import FusionRecord
from torchfp8._diagnostics.report import Report
from torchfp8._diagnostics.summary import LayerRecord, Summary
from torchfp8._diagnostics.tally import OperandRecord

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".compat.torchao", ".distributed", ".hf", ".lightning", ".testing"]
# These import packages that only their own tests have, which use each of their names.
PLUGINS = ["axolotl", "torchtitan"]
# Users get these from `summary` and `monitor`, and never make one.
RESULTS = [Summary, LayerRecord, FusionRecord, Report, OperandRecord]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("torchfp8")


def shown(default):
    """A value whose own fields are pinned elsewhere shows as its type."""
    if dataclasses.is_dataclass(default) or callable(default):
        return f"<{type(default).__name__}>"
    return repr(default)


def signature(function):
    def bare(parameter):
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        given = parameter.default is not parameter.empty
        return f"{text}={shown(parameter.default)}" if given else text

    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    words = list(map(bare, parameters))
    kinds = [x.kind for x in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return f"({', '.join(words)})"


def members(name, cls):
    """What torchfp8 defines, and not what the class inherits from torch or Lightning."""
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    owners = list(filter(is_ours, cls.__mro__))
    keys = {key for owner in owners for key in vars(owner) if key[0] != "_"}
    if cls is torchfp8.Float8Tensor:  # Its other members serve stored and gathered weights.
        keys &= {"qdata", "scale", "scaling", *dir(torch.Tensor)}
    for member in sorted(keys):
        value = getattr(cls, member)
        if inspect.isclass(value) or inspect.isfunction(value):
            yield from described(f"{name}.{member}", value)
        elif isinstance(value, property):
            yield f"{name}.{member}"
    if dataclasses.is_dataclass(cls):
        yield f"{name} has {', '.join(field.name for field in dataclasses.fields(cls))}"


def described(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    constructors = [each for each in (value.__init__, value.__new__) if is_ours(each)]
    constructors = [value] if "__signature__" in vars(value) else constructors
    yield name + (signature(constructors[0]).replace("(cls, ", "(") if constructors else "")
    yield from members(name, value)


def surface():
    for path in MODULES:
        module = importlib.import_module(f"torchfp8{path}")
        for name in sorted(module.__all__):
            yield from described(f"torchfp8{path}.{name}", getattr(module, name))
    for cls in RESULTS:
        yield from members(cls.__name__, cls)
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("torchfp8::") and not name.startswith("torchfp8::_"):
            yield str(getattr(torch.ops.torchfp8, name.partition("::")[2]).default._schema)


def test_the_public_names_and_signatures():
    pytest.importorskip("transformers")
    pytest.importorskip("lightning")
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


def test_nothing_else_is_public():
    found = {module.name for module in pkgutil.iter_modules(torchfp8.__path__)}
    submodules = {path.split(".")[1] for path in MODULES[1:]} | {*PLUGINS}
    assert {name for name in found if name[0] != "_"} - {"libtorchfp8"} == submodules
    assert {name for name in vars(torchfp8) if name[0] != "_"} - submodules == {*torchfp8.__all__}


def test_the_reference_page_has_every_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    pytest.importorskip("lightning")
    for path in MODULES:
        for name in importlib.import_module(f"torchfp8{path}").__all__:
            assert f"`{name}(" in page or f"`{name}`" in page, name
