"""Decides which sites convert."""

import difflib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from torchfp8._conversion import adapters, classes, experts, names
from torchfp8._conversion.families import home_of
from torchfp8._conversion.roles import Role, Roles
from torchfp8._conversion.sites import Site, sites_of
from torchfp8._nn.linear import Converted
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._tensor.form import ceil_div, matrix_shape
from torchfp8._torch_compat import is_fsdp_managed

# Packages whose tensor subclasses hold ordinary weights: DTensor, FakeTensor and our own.
TRANSPARENT_SUBCLASSES = ("torch.distributed.", "torch._subclasses.", "torchfp8.")
SMALLEST_DIMENSION = 16

# The least N·K / (N + K) for `large_enough`. Calculated, not yet measured on a GPU: for each token,
# an H100 saves 6·N·K FLOPs at 800 instead of 1,400 TFLOP/s, and casts move 6·(N + K) bytes at
# 3 TB/s. These are equal at 622. The rest is headroom for the weight's casts and for launches.
SMALLEST_PAYING_SIZE = 1024

LEFT_BY_DEFAULT = {
    Role.HEAD: "it is a vocabulary head, where FP8 does the most harm",
    Role.ROUTER: "it is a router, where FP8 would change the choice of experts",
    Role.ADAPTER: "it is a PEFT adapter matrix",
    Role.EMBEDDER: "it embeds a diffusion model's input or gives its output, and is sensitive",
    Role.MODULATION: "it modulates a diffusion model's blocks, so its error reaches every token",
}

# By the ends of their classes' names, parents that use a layer's weight and never call the layer.
# `summary` shows any other as never having run.
_BYPASSED = {
    ("MultiheadAttention", "WavLMAttention"): ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("MambaMixer",): ("dt_proj",),
    ("TDNNLayer",): ("kernel",),
    ("MHAttentionMap",): ("k_proj", "k_linear"),
    ("Encoder",): ("rel_pos_bias", "rel_pos_x_bias", "rel_pos_y_bias"),
    ("MobileBertLMPredictionHead",): ("dense", "decoder"),
    ("DistMoeRoutedExperts",): ("w13", "w2"),
}
# How the names start of torchtitan's linear layers that multiply in a way of their own.
_TITANS_OWN_GEMMS = ("HiMidLo", "MXFP8", "NVFP4", "Async")

# Why a caller's choice left a site out. Pickled models hold these texts.
BY_SKIP, BY_FILTER, BY_EXPERTS = "skip= names it", "filter_fn rejected it", "experts=False"

Filter = Callable[[nn.Module, str], bool]


class _SiteName(str):
    """The name that a filter gets. It tells `large_enough` what only the whole model shows."""

    is_left_by_default = False

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def passes(site: Site, filter_fn: Filter) -> bool:
    module, module_names = site.module, site.module_names
    if (adapter := adapters.adapter_for(type(module))) and adapter.children:
        # A filter is shown only linear layers, so such a module follows its own.
        module_names = [f"{name}.{adapter.children[0]}".lstrip(".") for name in module_names]
        module = module.get_submodule(adapter.children[0])
        if not isinstance(module, nn.Linear):
            return False
    given = [_SiteName(name) for name in module_names]
    for name in given:
        name.is_left_by_default = default_exclusion(site) is not None
    return all(filter_fn(module, name) for name in given)


def as_patterns(skip: str | Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f'skip holds {pattern!r}. Pass names or globs, such as ["k_proj"].')
    return patterns


def skipped_by(patterns: Sequence[str], model: nn.Module, sites: Sequence[Site]) -> set[Site]:
    """The sites that the patterns name. Each pattern must name some matrix weight."""
    if not patterns:
        return set()
    modules = dict(model.named_modules(remove_duplicate=False))

    def spellings(full_names: Iterable[str]) -> set[str]:
        return {x for name in full_names for x in (name, names.without_wrappers(name, modules))}

    known = {site: spellings(f"{x}.{site.parameter}" for x in site.module_names) for site in sites}
    parameters = model.named_parameters(remove_duplicate=False)
    others = spellings(name for name, x in parameters if nn.parameter.is_lazy(x) or x.dim() > 1)
    skipped = set()
    for pattern in patterns:
        found = {site for site in sites if any(names.matches(pattern, x) for x in known[site])}
        if not pattern or not (found or any(names.matches(pattern, x) for x in others)):
            parts = {part for name in others for part in name.split(".")}
            close = difflib.get_close_matches(pattern, parts, n=1)
            raise ValueError(
                f"skip has {pattern!r}, which matches no layer of this {type(model).__name__}, so "
                "nothing was converted. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + "Give whole parts of a name that print(torchfp8.summary(model)) shows, or a glob."
            )
        skipped |= found
    return skipped


def obstacle(site: Site) -> str | None:
    """Why the site cannot run in FP8, whatever the filter says."""
    parents = [(classes.original_class(parent), child) for parent, child in site.parents]
    has_fp8_owner = any(not _forward_obstacle(owner) for owner in site.owners())
    if parents and not has_fp8_owner and all(_bypasses(*each) for each in parents):
        return f"{parents[0][0].__name__} reads its weight without calling it"
    return _weight_obstacle(site) or _forward_obstacle(site.module, site.parameter)


def _bypasses(parent: type, child: str) -> bool:
    is_theirs = parent.__module__.startswith(("torch.nn.", "transformers.models.", "torchtitan."))
    rows = (children for ends, children in _BYPASSED.items() if parent.__name__.endswith(ends))
    return is_theirs and child in next(rows, ())


def default_exclusion(site: Site, takes_experts: bool = False) -> str | None:
    """Why the site is left alone when there is no filter."""
    if min(site.shape[-2:]) < SMALLEST_DIMENSION:
        return f"a dimension is under {SMALLEST_DIMENSION}"
    if site.is_kept_in_fp32:
        return "the model lists it among the modules to keep in fp32"
    if site.role is Role.EXPERT and any(map(names.is_adapter, site.module_names)):
        return LEFT_BY_DEFAULT[Role.ADAPTER]
    if site.role is Role.EXPERT and not takes_experts:
        is_sure = experts.says_so(classes.original_class(site.module), site.module_names)
        return None if is_sure else "nothing names it as experts, so it needs experts=True"
    return LEFT_BY_DEFAULT.get(site.role)


def large_enough(module: nn.Module, name: str) -> bool:
    """A `filter_fn` that takes the default choice, less the layers too small to gain on a GPU.

    It keeps a weight of N by K if N·K / (N + K) is at least 1024, as for 2048 by 2048. That bound
    is calculated from an H100's rates, and has not been measured. A layer that is already
    tensor-parallel is judged by one rank's shard.

    Example:
        torchfp8.convert_to_float8(model, filter_fn=torchfp8.large_enough)
        print(torchfp8.summary(model))
        model(batch).loss.backward()
    """
    if isinstance(name, _SiteName) and name.is_left_by_default:
        return False
    for site in sites_of(module):
        if site.role is Role.BODY and not isinstance(name, _SiteName):
            site.role = Roles({}).of(module, [name], [], site.shape)
        if not default_exclusion(site):
            rows, columns = matrix_shape(_multiplied_shape(site))
            return rows * columns >= SMALLEST_PAYING_SIZE * (rows + columns)
    return False


def _multiplied_shape(site: Site) -> list[int]:
    """What one rank multiplies by: tensor parallelism's shard, with FSDP2's gathered again."""
    shape, weight = list(site.shape), next(iter(site.stored_weights()), None)
    placements = enumerate(getattr(weight, "placements", ()))
    cuts = [(dim, place.dim) for dim, place in placements if hasattr(place, "dim")]
    for dim, axis in cuts[is_fsdp_managed(site.module) :]:
        axis = 1 - axis if site.transposed else axis
        shape[axis] = ceil_div(shape[axis], weight.device_mesh.size(dim))  # type: ignore[union-attr]
    return shape


def _weight_obstacle(site: Site) -> str | None:
    weights = site.stored_weights()
    cls = classes.original_class(site.module)
    may_be_stacked = site.role is Role.EXPERT or adapters.may_stack_weight(cls)
    if not weights or len(site.shape) < 2 or (len(site.shape) > 2 and not may_be_stacked):
        return "its weight is not a matrix"
    for weight in weights:
        kind = type(weight)
        if nn.parameter.is_lazy(weight):
            return "its weight is not initialised; run a forward pass first"
        if weight.dtype not in DTYPES:
            return f"its weight is {weight.dtype}"
        if weight.layout != torch.strided:
            return f"its weight is {weight.layout}"
        is_plain = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        if not is_plain and not kind.__module__.startswith(TRANSPARENT_SUBCLASSES):
            return f"its weight is a {kind.__name__}"
    return None


def _forward_obstacle(module: nn.Module, parameter: str = "weight") -> str | None:
    if classes.has_foreign_forward(module) and not _wrapper_reaches_fp8(module):
        return "its forward is replaced on the instance"
    cls = classes.original_class(module)
    for base in cls.__mro__:
        if base.__module__.startswith("torchtitan.") and base.__name__.startswith(
            _TITANS_OWN_GEMMS
        ):
            return f"torchtitan's {base.__name__} has a GEMM of its own"
    if adapters.adapter_for(cls) is None:
        return experts.obstacle(module, cls, parameter)
    return None


def _wrapper_reaches_fp8(module: nn.Module) -> bool:
    """One that was added after conversion holds the FP8 forward."""
    if (home_of(module.forward) or "").startswith("torchtitan."):  # It hides what it wraps.
        return isinstance(module, Converted | nn.Linear)  # Its Linear keeps its own forward.
    return isinstance(module, Converted) and classes.wraps_class_forward(module)
