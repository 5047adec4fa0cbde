"""Decides which of a checkpoint's tensors an export quantizes, and how."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import sites
from torchfp8._scaling import Scaling
from torchfp8.hf import _formats
from torchfp8.hf._publish import ShardWriter

# Siblings that vLLM and SGLang multiply as one matrix. All of them are quantized, or none.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {name: group[0] for group in _FUSED for name in group}

Shapes = Mapping[str, tuple[int, ...]]


class Plan:
    """A checkpoint's keys need not be the model's names: it has experts one by one, for example.

    Args:
        shapes: Of the checkpoint's tensors.
        scalings: By the model's names, what training multiplied, or None for a skipped layer.
    """

    def __init__(
        self,
        skeleton: PreTrainedModel,
        shapes: Shapes,
        scheme: str,
        scalings: Mapping[str, Scaling | None],
    ) -> None:
        self._scheme = _formats.scheme_called(scheme)
        self._scalings = scalings
        self._names = _model_names(skeleton, shapes)
        parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        self._weights = {key for key, name in self._names.items() if name in parameters}

        skipped = {name for name, scaling in scalings.items() if scaling is None}
        layers, tables = _quantizable(skeleton) - skipped, _embeddings(skeleton)
        matrices = {
            key
            for key, shape in shapes.items()
            if len(shape) in (2, 3) and self._names[key] not in tables and not key.endswith("bias")
        }
        body = {key for key in matrices if self._names[key] in layers}
        possible = {key for key in body if len(shapes[key]) == 2 and key.endswith(".weight")}
        self._quantized = {key for key in possible if self._scheme.fits(shapes[key])}

        # A tied head has no key of its own.
        heads = {site.name for site in sites(skeleton) if site.role is Role.HEAD}
        while True:
            left = matrices - self._quantized
            listed = tuple(sorted(heads | self._modules_of(left)))
            held_back = set(map(_fused_group, left))
            # But for "row", transformers takes a listed name to cover all that start with it.
            covering = () if scheme == "row" else listed
            lost = {
                key
                for key in self._quantized
                if _fused_group(key) in held_back or self._names[key].startswith(covering)
            }
            if not lost:
                break
            self._quantized -= lost
        self.config = _formats.quantization_config(scheme, list(listed))
        sizes = (
            sum(math.prod(shapes[x]) for x in keys) for keys in (self._quantized, body, possible)
        )
        _warn_if_few(scheme, *sizes)

    def _modules_of(self, keys: set[str]) -> set[str]:
        """By the checkpoint's names, which servers look for, and by the model's.

        A module that has a bare matrix beside quantized layers is left out, or it would cover them.
        """
        quantized = {name for key in self._quantized for name in (key, self._names[key])}
        owners = {
            name.rsplit(".", cut)[0] for name in quantized for cut in range(name.count(".") + 1)
        }
        return (
            {_module_of(name) for key in keys for name in (key, self._names[key])} - owners - {""}
        )

    def write(self, writer: ShardWriter, key: str, tensor: Tensor) -> None:
        tensor = tensor.detach()
        if key in self._weights and tensor.is_floating_point():
            _check_values(key, tensor)
        if key not in self._quantized:
            writer.add(key, tensor)
            return
        scheme, scaling = self._scheme, self._scalings.get(self._names[key])
        if scaling is None or not scheme.has_tiles_of(scaling):
            scaling = scheme.scaling
        codes, scale = _formats.encoded(tensor, scheme, scaling)
        writer.add(key, codes)
        writer.add(key + scheme.suffix, scale)


def unbuilt_keys(skeleton: PreTrainedModel, shapes: Shapes) -> set[str]:
    """Those that the model has no tensor for, such as a draft layer's."""
    own = skeleton.state_dict()
    return {key for key, name in _model_names(skeleton, shapes).items() if name not in own}


def _model_names(skeleton: PreTrainedModel, shapes: Shapes) -> dict[str, str]:
    """For each key, the parameter that transformers loads it into."""
    own, transforms = skeleton.state_dict(), get_model_conversion_mapping(skeleton)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    names = {}
    for key in shapes:
        name, _ = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, own)
        names[key] = name if name in own else key
    return names


def _quantizable(skeleton: PreTrainedModel) -> set[str]:
    """The linear layers that conversion takes by default, and stacks of experts."""
    named = list(skeleton.named_parameters(remove_duplicate=False))
    holders = Counter(id(x) for _, x in named)
    names = {name for name, x in named if x.dim() == 3 and "experts" in name.split(".")}
    for site in sites(skeleton):
        is_linear = type(site.module) is nn.Linear  # transformers takes no subclass.
        if is_linear and not obstacle(site) and not default_exclusion(site):
            names.add(f"{site.name}.weight")
    in_fp32 = skeleton._keep_in_fp32_modules or ()
    return {
        name
        for name, x in named
        if name in names and holders[id(x)] == 1
        if not any(f".{each}." in f".{name}" for each in in_fp32)
    }


def _embeddings(skeleton: PreTrainedModel) -> set[str]:
    modules = skeleton.named_modules(remove_duplicate=False)
    return {f"{name}.weight" for name, x in modules if isinstance(x, nn.Embedding)}


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _fused_group(key: str) -> tuple[str, ...]:
    """Equal for tensors that a server holds in one layer, as it does all of a block's experts."""
    *path, leaf = _module_of(key).split(".")
    if "experts" in path:
        return (*path[: path.index("experts")], "experts")
    return (*path, _FUSED_WITH.get(leaf, leaf))


def _check_values(key: str, tensor: Tensor) -> None:
    if tensor.element_size() == 1:
        raise ValueError(f"{key} is already {tensor.dtype}. Open the model with torchfp8.hf.load.")
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError(
            f"{key} holds Inf or NaN, so nothing was exported. Use a checkpoint from before "
            "training diverged."
        )


def _warn_if_few(scheme: str, quantized: int, body: int, possible: int) -> None:
    if quantized and 2 * quantized >= body:
        return
    if 2 * quantized >= possible:
        cause = "The formats hold only nn.Linear layers, and experts that are saved one by one."
    elif scheme == "block":
        cause = "It needs both sides to be multiples of 128. Use the scheme 'row' or 'mx'."
    elif scheme == "mx":
        cause = "It needs input features that are multiples of 32. Use the scheme 'row'."
    else:
        cause = "Servers fuse the rest with layers that were skipped."
    warnings.warn(
        f"torchfp8: the scheme {scheme!r} leaves most weights in high precision: only "
        f"{quantized / max(body, 1):.0%} are exported as FP8. {cause}",
        stacklevel=4,
    )
