"""Tells what a weight does in its model: the defaults leave some roles in high precision."""

import contextlib
import enum
import itertools
import re
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from torchfp8._conversion import classes
from torchfp8._conversion.names import Modules, is_adapter, matches, without_wrappers


class Role(enum.Enum):
    BODY = "body"
    #: Gives the logits of a vocabulary.
    HEAD = "head"
    #: Chooses each token's experts.
    ROUTER = "router"
    ADAPTER = "adapter"
    #: A stack of experts' weights.
    EXPERT = "expert"
    #: In a diffusion model, lies before or after the blocks.
    EMBEDDER = "embedder"
    #: In a diffusion model, turns the timestep into a block's scales, shifts and gates.
    MODULATION = "modulation"


# The routers of transformers and torchtitan, which are linear layers or hold some.
_ROUTER_CLASS = re.compile(r"(Router(MLP)?|TopKGating|Mo[eE]\w*Gate)$")
# These name a router only beside `experts`.
_GATE_NAMES = ("gate", "gating", "wg", "router_gate")
# These name a head only if the weight has an embedding's shape.
_OUTPUT_NAMES = ("output", "head", "decoder", "embed_out", "unembed")
# Where transformers' and diffusers' models list the modules that need fp32.
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
# What diffusers calls a modulation layer, or the adaptive norm that holds one.
_MODULATION_NAME = re.compile(r"norm|adaln|modulation|_mod\b|film|time_emb_proj", re.IGNORECASE)
_ATTENTION_CLASS = re.compile("Attention|Attn")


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
        self._fp32_lists = [
            (f"{name}.".lstrip("."), patterns)
            for name, module in modules.items()
            if (patterns := _fp32_list(module))
        ]
        self._outside_blocks = {x for each in modules.values() for x in _outside_blocks(each)}

    def is_kept_in_fp32(self, names: Sequence[str], parameter: str) -> bool:
        return any(
            matches(pattern, without_wrappers(f"{name.removeprefix(prefix)}.{parameter}", {}))
            for prefix, patterns in self._fp32_lists
            for name in names
            if name.startswith(prefix)
            for pattern in patterns
        )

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
            parts = without_wrappers(name, self._modules).split(".")
            if self._is_head(module, parts, shape):
                return Role.HEAD
            if _is_router(module) or any(self._names_router(x) for x in _enclosing(parts)):
                return Role.ROUTER
            if self._is_modulation(parts):
                return Role.MODULATION
        return Role.EMBEDDER if module in self._outside_blocks else Role.BODY

    def _is_modulation(self, parts: list[str]) -> bool:
        """Only the names that diffusers' own modules give their children count."""
        return any(
            _MODULATION_NAME.search(part)
            and _diffusers_bases(self._unwrapped.get(".".join(parts[:depth])))
            for depth, part in enumerate(parts)
        )

    def _is_head(self, module: nn.Module, parts: list[str], shape: tuple[int, ...]) -> bool:
        *wrappers, leaf = parts
        fits_table = shape in self._table_shapes
        if leaf == "lm_head" or (leaf in _OUTPUT_NAMES and fits_table):
            return True
        if "lm_head" in wrappers:  # It may hold a transform too: square, and before the head.
            last = self._last_linear(parts[: parts.index("lm_head") + 1])
            return module is last or (fits_table and shape[0] != shape[1])
        # A numbered block's `output` is no head, though a table of positions may have its shape.
        outside_blocks = itertools.takewhile(lambda part: not part.isdigit(), wrappers)
        return fits_table and any(
            part in _OUTPUT_NAMES and module is self._last_linear(parts[: depth + 1])
            for depth, part in enumerate(outside_blocks)
        )

    def _last_linear(self, parts: list[str]) -> nn.Module | None:
        wrapper = self._unwrapped.get(".".join(parts))
        inner = [] if wrapper is None else list(wrapper.modules())
        return next((x for x in reversed(inner) if isinstance(x, nn.Linear)), None)

    def _names_router(self, parts: list[str]) -> bool:
        module, owner = (self._unwrapped.get(".".join(x)) for x in (parts, parts[:-1]))
        leaf = parts[-1] if parts else ""
        is_named = leaf == "router" or (leaf in _GATE_NAMES and _has_experts(owner))
        inner = () if module is None else module.modules()
        return (is_named or _is_router(module)) and not any(map(_has_experts, inner))


def _enclosing(parts: list[str]) -> Iterator[list[str]]:
    """A module's name, then that of each module around it, the model's too."""
    return (parts[:depth] for depth in range(len(parts), -1, -1))


def _diffusers_bases(module: nn.Module | None) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("diffusers.")]


def _outside_blocks(model: nn.Module) -> set[nn.Module]:
    """All that a diffusers model holds beside its blocks: the items of lists that have attention.

    Its embedders go by dozens of names, and the model's own lists of sensitive layers omit many.
    """
    if "ModelMixin" not in _diffusers_bases(model):
        return set()
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and "embed" not in name:  # An embedder may have some.
            blocks = (list(item.modules()) for item in module.children())
            inside.update(*(block for block in blocks if any(map(_is_attention, block))))
    return set(model.modules()) - inside if inside else set()


def _is_attention(module: nn.Module) -> bool:
    return _ATTENTION_CLASS.search(type(module).__name__) is not None


def _fp32_list(module: nn.Module) -> list[str]:
    lists = (getattr(module, attribute, None) or () for attribute in _FP32_LISTS)
    return [pattern for each in lists for pattern in ([each] if isinstance(each, str) else each)]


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
