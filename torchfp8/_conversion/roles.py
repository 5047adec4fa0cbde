"""Tells what a weight does in its model: the defaults leave some roles in high precision."""

import contextlib
import enum
import re
from collections.abc import Sequence

from torch import Tensor, nn

from torchfp8._conversion import classes
from torchfp8._conversion.names import Modules, is_adapter, without_wrappers


class Role(enum.Enum):
    BODY = "body"
    #: Gives the logits of a vocabulary.
    HEAD = "head"
    #: Chooses each token's experts.
    ROUTER = "router"
    ADAPTER = "adapter"
    #: A stack of experts' weights. The module's class declares it.
    EXPERT = "expert"


# The routers of transformers and torchtitan, which are linear layers or hold some.
_ROUTER_CLASS = re.compile(r"(Router(MLP)?|TopKGating|Mo[eE]\w*Gate)$")
# These name a router only beside `experts`.
_GATE_NAMES = ("gate", "gating", "wg", "router_gate")
# These name a head only if the weight has an embedding's shape.
_OUTPUT_NAMES = ("output", "head", "decoder", "embed_out", "unembed")


class Roles:
    """Reads one model, given as all of its modules by name."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        tables = [each for each in modules.values() if isinstance(each, nn.Embedding)]
        self._table_shapes = {(each.num_embeddings, each.embedding_dim) for each in tables}
        self._table_weights = {id(weight) for each in tables for weight in each.parameters()}
        self._heads = {id(each) for owner in modules.values() for each in _declared_heads(owner)}
        # A wrapper comes before what it wraps, so the innermost module is the one that stays.
        self._unwrapped = {without_wrappers(name, modules): each for name, each in modules.items()}

    def of(
        self,
        module: nn.Module,
        names: Sequence[str],
        weights: Sequence[Tensor],
        shape: tuple[int, ...],
    ) -> Role:
        if any(map(is_adapter, names)):
            return Role.ADAPTER
        if id(module) in self._heads or not self._table_weights.isdisjoint(map(id, weights)):
            return Role.HEAD
        for name in names:
            path, _, leaf = without_wrappers(name, self._modules).rpartition(".")
            if leaf == "lm_head" or (leaf in _OUTPUT_NAMES and shape in self._table_shapes):
                return Role.HEAD
            owner = self._unwrapped.get(path) if leaf else None
            is_gate = leaf in _GATE_NAMES and _has_experts(owner)
            if leaf == "router" or is_gate or _is_router(module) or _is_router(owner):
                return Role.ROUTER
        return Role.BODY


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    """The output embeddings of a Hugging Face model, with all that a wrapper of them holds."""
    head = None
    if (getter := getattr(type(module), "get_output_embeddings", None)) is not None:
        # Composite models ask a part that may have no head.
        with contextlib.suppress(AttributeError, NotImplementedError):
            head = getter(module)
    return list(head.modules()) if isinstance(head, nn.Module) else []


def _has_experts(module: nn.Module | None) -> bool:
    return module is not None and any(name.endswith("experts") for name in module._modules)


def _is_router(module: nn.Module | None) -> bool:
    if module is None or _has_experts(module):
        return False
    return _ROUTER_CLASS.search(classes.original_class(module).__name__) is not None
