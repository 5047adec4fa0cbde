"""Decides which of a checkpoint's tensors an export quantizes, and how.

Note [Unscaled stacks]
transformers takes some families' experts only as whole stacks, and on a CPU drops a stack's scales.
With biases, as gpt-oss's have, it refuses them on a GPU too, and vLLM reads no such scales. So
those stacks are written as plain e4m3 values, and config.json lists them as not quantized. Each
reader then takes them as it would take fp16.
"""

import math
import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import sites
from torchfp8._scaling import Scaling
from torchfp8._tensor.float8_tensor import Float8Tensor, is_stored
from torchfp8._tensor.wrapper import values_of
from torchfp8.hf import _formats, _layouts
from torchfp8.hf._files import INDEX, TRANSFORMERS_INDEX
from torchfp8.hf._keys import EXPERT_PARTS, Keys, as_saved
from torchfp8.hf._publish import ShardWriter
from torchfp8.hf._regrouping import Shapes

# Siblings that vLLM multiplies as one matrix. All of them are quantized, or none.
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
# Under "mx", vLLM builds the layers with these in their names in high precision.
_VISION = ("vision_tower", "vision_model", "vit_large_projector")


class Plan:
    """A checkpoint's keys need not be the model's names: it has experts one by one, for example.

    Args:
        shapes: Of the checkpoint's tensors.
        scalings: By the model's names, what training multiplied, or None for a skipped layer.
        stacked_experts: As `export` takes it.
        unbuilt: The tensors that the model has no place for. Stored ones keep their bytes.
    """

    def __init__(
        self,
        skeleton: PreTrainedModel,
        shapes: Shapes,
        scheme: str,
        scalings: Mapping[str, Scaling | None],
        stacked_experts: bool | None,
        unbuilt: Mapping[str, Tensor],
    ) -> None:
        self._scheme, self._scalings = _layouts.scheme_called(scheme), scalings
        self._skeleton, self._given = skeleton, Keys(skeleton, shapes)
        shapes = _one_by_one(skeleton, self._given, shapes, scheme)
        self.keys = keys = Keys(skeleton, shapes)
        self._names = self._given.names | keys.names
        self._parameters = dict(skeleton.named_parameters(remove_duplicate=False))

        skipped = {name for name, scaling in scalings.items() if scaling is None}
        layers, tables = _quantizable(skeleton) - skipped, _embeddings(skeleton)
        matrices = {
            key
            for key, shape in shapes.items()
            if len(shape) in (2, 3) and self._names[key] not in tables and not key.endswith("bias")
        }
        layers |= {
            key
            for key, x in unbuilt.items()
            if is_stored(x) and self._scheme.has_tiles_of(x.scaling)
        }
        body = {key for key in matrices if layers.issuperset(keys.tensors_of(key))}
        if scheme == "mx":
            body = {key for key in body if not any(each in key for each in _VISION)}
        possible = {x: shapes[x] for x in body if len(shapes[x]) == 2 and x.endswith(".weight")}
        if scheme != "row":  # transformers splits no other scales with their weight.
            possible = {key: shape for key, shape in possible.items() if key not in keys.split}
        stacks = body & keys.whole.keys()
        if stacked_experts:
            possible |= {x: keys.stacks[keys.names[x]].shape for x in stacks}
        # See Note [Unscaled stacks]. transformers leaves a tensor that it renames in its dtype.
        self._unscaled = {
            key
            for key in (stacks if stacked_experts is None else ())
            if keys.names[key] == key and getattr(keys.stacks[key].module, "has_bias", False)
        }
        self._quantized = {key for key, shape in possible.items() if self._scheme.fits(shape)}

        # A tied head has no key of its own, and a loader gives one to a base model.
        heads = {site.name for site in sites(skeleton) if site.role is Role.HEAD} or {"lm_head"}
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
        if scheme == "row":  # vLLM asks about a stack by the names of a first expert.
            experts = sorted({_module_of(key) for key in left & keys.whole.keys()})
            listed += tuple(f"{each}.0.{part}" for each in experts for part in EXPERT_PARTS)
        self.config = _layouts.quantization_config(scheme, list(listed))
        kinds = self._quantized | self._unscaled, body, possible.keys() | self._unscaled
        _warn_if_few(scheme, *(sum(math.prod(shapes[x]) for x in each) for each in kinds))

    def _modules_of(self, keys: set[str]) -> set[str]:
        """By the checkpoint's names, which servers look for, and by the model's.

        A module that has a bare matrix beside quantized layers is left out, or it would cover them.
        """
        quantized = {name for key in self._quantized for name in (key, self._names[key])}
        owners = {
            name.rsplit(".", cut)[0] for name in quantized for cut in range(name.count(".") + 1)
        }
        names = (x for key in keys for x in (key, *self.keys.tensors_of(key)))
        return set(map(_module_of, names)) - owners - {""}

    @torch.no_grad()
    def write(self, writer: ShardWriter, key: str, tensor: Tensor) -> None:
        """`key` may also be the model's name for a stack that is written one by one."""
        name = self._names.get(key, key)
        if tensor.dim() == 3 and (parts := self.keys.parts.get(name)):
            is_transposed = self._given.whole.get(key, self.keys.stacks[name].transposed)
            matrices = _formats.unstacked(tensor, len(parts), is_transposed)
            for part, matrix in zip(parts, matrices, strict=True):
                self.write(writer, part, matrix)
            return
        if key in self._unscaled:
            _check_dtype(key, tensor)
            if (codes := _formats.unscaled(tensor, self.keys.whole[key])) is not None:
                writer.add(key, codes)
                return
            warnings.warn(
                "torchfp8: some stacks of experts stay in high precision. Their values are too "
                "small or too large for FP8 without scales, and transformers drops a stack's "
                "scales. stacked_experts=True writes them, for torchfp8.hf.load.",
                stacklevel=1,
            )
        if key not in self._quantized:
            tensor = values_of(tensor)
            if name in self._parameters and tensor.is_floating_point():
                _check_dtype(key, tensor)
                _check_finite(key, tensor)
            writer.add(key, tensor)
            return
        codes, scale = (self._encoded_stack if tensor.dim() == 3 else self._encoded)(key, tensor)
        writer.add(key, codes)
        if self._scheme.scaling == _layouts.MX:  # See Note [Two indexes].
            writer.add(f"{key}_scale", scale, INDEX)
            writer.add(key + self._scheme.suffix, scale, TRANSFORMERS_INDEX)
            return
        if self._scheme.scaling == _layouts.ROW:
            narrow = scale.to(tensor.dtype)
            # Where transformers renames a row's scale, the weight takes that scale's dtype.
            is_renamed = name != key and name not in self.keys.parts
            if torch.equal(narrow.float(), scale):
                scale = narrow
            elif is_renamed and tensor.element_size() == 2:
                writer.add(key + self._scheme.suffix, scale, INDEX)
                writer.add(key + self._scheme.suffix, narrow, TRANSFORMERS_INDEX)
                return
        writer.add(key + self._scheme.suffix, scale)

    @torch.no_grad()
    def converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """By keys, the tensors that a checkpoint splits, joins or reorders."""
        regrouping = self.keys.regroupings.get(next(iter(tensors)))
        if regrouping is not None and self._quantized.issuperset(regrouping.sources):
            own = ((name, tensors[name]) for name in regrouping.targets)
            stored = [self._stored(name, x) if x.dim() == 2 else x for name, x in own]
            if regrouped := _formats.regrouped(stored, regrouping.reversed()):
                return regrouped
        saved = as_saved(self._skeleton, tensors)
        is_cast = any(key in self._quantized and not is_stored(x) for key, x in saved.items())
        if is_cast and any(map(is_stored, tensors.values())):
            warnings.warn(
                "torchfp8: some stored weights are rounded to FP8 a second time, since their "
                "scales cannot follow them into the checkpoint's layout.",
                stacklevel=1,
            )
        return saved

    def _stored(self, key: str, matrix: Tensor) -> Float8Tensor:
        _check_dtype(key, matrix)
        scaling = self._scalings.get(self._names.get(key, key))
        if scaling is None or not self._scheme.has_tiles_of(scaling):
            scaling = self._scheme.scaling
        return _formats.stored_for(matrix, self._scheme, scaling)

    def _encoded(self, key: str, matrix: Tensor) -> tuple[Tensor, Tensor]:
        codes, scale = _formats.encoded(self._stored(key, matrix), self._scheme)
        # A value that is not finite makes its scale so.
        is_exponent = scale.dtype == torch.uint8
        _check_finite(key, scale.view(torch.float8_e8m0fnu).float() if is_exponent else scale)
        return codes, scale

    def _encoded_stack(self, key: str, stack: Tensor) -> tuple[Tensor, Tensor]:
        """It lies as the family's published ones do, and so do its scales, but for a row's."""
        matrices = _formats.unstacked(stack, len(stack), self.keys.whole[key])
        turns = self.keys.stacks[self._names[key]].transposed != self.keys.is_published_turned
        codes, scales = None, []
        for index, (own, scale) in enumerate(self._encoded(key, matrix) for matrix in matrices):
            own = own.T if turns else own
            codes = own.new_empty(len(stack), *own.shape) if codes is None else codes
            codes[index] = own
            scales.append(scale.T if turns and self._scheme.scaling != _layouts.ROW else scale)
        assert codes is not None
        return codes, torch.stack(scales)


def _one_by_one(skeleton: PreTrainedModel, keys: Keys, shapes: Shapes, scheme: str) -> Shapes:
    """With each whole stack as its experts, where transformers reads those with their scales."""
    split = dict(shapes)
    for key in keys.whole:
        site = keys.stacks[name := keys.names[key]]
        saved = as_saved(skeleton, {name: skeleton.get_parameter(name)})
        parts = {part: tuple(x.shape) for part, x in saved.items() if x.dim() == 2}
        # With compressed-tensors, transformers builds these as linear layers, quantized or not.
        if scheme == "row" and type(site.module).__name__ == "Llama4TextExperts":
            count, rows, columns = site.shape
            own = [part for part, (stack, _) in EXPERT_PARTS.items() if stack == site.parameter]
            names = (f"{_module_of(key)}.{n}.{part}.weight" for n in range(count) for part in own)
            parts = dict.fromkeys(names, (rows // len(own), columns))
        if parts:
            del split[key]
            split |= parts
    return split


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


def _check_dtype(key: str, tensor: Tensor) -> None:
    if tensor.element_size() == 1:
        raise ValueError(f"{key} is already {tensor.dtype}. Open the model with torchfp8.hf.load.")


def _check_finite(key: str, tensor: Tensor) -> None:
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError(
            f"{key} holds Inf or NaN, so nothing was exported. Use a checkpoint from before "
            "training diverged."
        )


def _warn_if_few(scheme: str, quantized: int, body: int, possible: int) -> None:
    if quantized and 2 * quantized >= body:
        return
    if 2 * quantized >= possible:
        cause = (
            "transformers reads scales only for nn.Linear layers and experts that have keys of "
            "their own. stacked_experts=True also writes other experts, for torchfp8.hf.load."
        )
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
