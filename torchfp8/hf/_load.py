"""Opens FP8 checkpoints, keeping their bytes as stored weights."""

import copy
import re
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from torchfp8._conversion import storing
from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import sites
from torchfp8._conversion.storing import UNBUILT
from torchfp8._convert import convert_to_float8, watch_trainers
from torchfp8._nn.stored import replace_frozen
from torchfp8._scaling import Scaling
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._tensor.wrapper import Wrapper, values_of
from torchfp8.hf import _files, _formats, _layouts
from torchfp8.hf._export import STACKED
from torchfp8.hf._files import PathLike
from torchfp8.hf._keys import Keys
from torchfp8.hf._skeleton import saved_skeleton, skeleton_of
from torchfp8.hf._tensors import load_whole_adapter

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PLACEMENTS = ("auto", "balanced", "balanced_low_0", "sequential", "disk")
# What publishers add to a weight's key for that of its scales.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
# A server's fixed scales for activations, which here are measured in each call, and zero offsets.
_UNUSED = re.compile(r"[._]((input|output|activation|[qkv]|kv|prob)_scale(_ub)?|zero_point)$")


def load(name_or_directory: PathLike, *, frozen: bool = True, **from_pretrained: Any) -> Any:
    """Opens an FP8 checkpoint, whether `export` or a publisher wrote it, as a transformers model.

    Args:
        frozen: If True, the FP8 bytes stay as stored weights, their layers and experts are
            converted to the matching recipe, and no parameter needs a gradient. If False, the
            result is an ordinary model with dequantized weights.
        from_pretrained: Such as `dtype`, `device_map` or `revision`, as transformers takes them.

    Example:
        model = torchfp8.hf.load("model-fp8")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        model(**batch).loss.backward()
    """
    if not isinstance(frozen, bool):
        raise TypeError(f"frozen is {frozen!r}. Pass True or False.")
    options = dict(from_pretrained)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    directory = _files.directory_of(name_or_directory, **hub)
    scalings, shards = _layouts.scalings_in(directory), _files.Shards(directory)
    if not scalings:
        raise _no_settings(directory, shards)
    trusts = options.pop("trust_remote_code", False)
    wants_info = options.pop("output_loading_info", False)
    asked = options.pop("dtype", options.pop("torch_dtype", None))
    # transformers would reserve room on the device for the weights in high precision.
    if (device := _sole_device(options.get("device_map"))) is not None:
        del options["device_map"]
    elif (
        frozen
        and isinstance(places := options.get("device_map"), dict)
        and "disk" in places.values()
    ):
        raise ValueError("FP8 weights cannot be offloaded to a disk. Pass frozen=False.")
    if isinstance(given := options.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(given)
        skeleton = skeleton_of(type(saved_skeleton(directory, trusts)[0]), config)
    else:
        skeleton, config, options = saved_skeleton(given or directory, trusts, **options)
    for each in (config, config.get_text_config()):
        for key in (*_layouts.SETTINGS_KEYS, _files.WEIGHTS_KEY):
            vars(each).pop(key, None)
    if (directory / _files.GENERATION_CONFIG).is_file():
        options.setdefault("generation_config", GenerationConfig.from_pretrained(directory))

    dtype, keys = _dtype_for(asked, config), Keys(skeleton, shards.shapes)
    reader = _Reader(shards, keys, scalings, dtype, _layouts.left_out_in(directory))
    state = {key: x if frozen else values_of(x) for key, x in reader.tensors()}
    unbuilt = {key: x for key, x in state.items() if key in keys.unbuilt}
    cls: Any = type(skeleton)
    model, info = cls.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    del state
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{directory} has no weights for {missing[0]}, which its model needs.")
    model.name_or_path = model.config.name_or_path = str(name_or_directory)
    vars(model)[storing.ORIGIN] = str(directory.resolve()), trusts
    watch_trainers()  # TRL would open its reference with from_pretrained.
    if keys.parts or keys.regroupings:  # save_pretrained undoes only what transformers did itself.
        vars(model).pop("_weight_conversions", None)
    if unbuilt:
        vars(model)[UNBUILT] = unbuilt
    if shards.fp8 & keys.whole.keys() - reader.unscaled:
        vars(model)[STACKED] = [each.text for each in scalings]
    if frozen:
        _convert_stored(
            model, {x for key in shards.fp8 - keys.unbuilt for x in keys.tensors_of(key)}
        )
    if (directory / _files.ADAPTER_CONFIG).is_file():  # As from_pretrained does.
        model.load_adapter(str(directory))
        load_whole_adapter(model, directory)
    if device is not None:
        model.to(device)
    return (model, info) if wants_info else model


def _sole_device(device_map: object) -> torch.device | None:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if not isinstance(device_map, (str, int, torch.device)) or device_map in _PLACEMENTS:
        return None
    return torch.device(device_map)


def _no_settings(directory: Path, shards: _files.Shards) -> ValueError:
    lack = f"{directory / _files.CONFIG} has no quantization_config"
    if shards.fp8:
        return ValueError(
            f"{min(shards.fp8)} is FP8, but {lack} and there is no {_layouts.MODELOPT_FILE}, so "
            "its layout is unknown. Copy or download the whole model again."
        )
    return ValueError(
        f"{lack}, so this is no FP8 checkpoint. Open it with from_pretrained, freeze it, and call "
        "convert_to_float8(model, store_frozen=True)."
    )


def _dtype_for(asked: torch.dtype | str | None, config: PreTrainedConfig) -> torch.dtype:
    chosen = (config.dtype or torch.bfloat16) if asked in (None, "auto") else asked
    dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if dtype not in DTYPES:
        raise ValueError(f"dtype is {chosen!r}. Pass dtype= one of {DTYPES}.")
    assert isinstance(dtype, torch.dtype)
    return dtype


class _Reader:
    """Gives each FP8 weight with its scales as one tensor, and the other tensors as they are."""

    def __init__(
        self,
        shards: _files.Shards,
        keys: Keys,
        scalings: list[Scaling],
        dtype: torch.dtype,
        left_out: list[str],
    ) -> None:
        self._shards, self._keys, self._scalings, self._dtype = shards, keys, scalings, dtype
        pairs = [(key, key + suffix) for key in shards.files for suffix in _SCALE_SUFFIXES]
        pairs += [(key, key.removesuffix("weight") + "scale") for key in shards.fp8]  # DeepSeek-V4
        self._scales = {key: scale for key, scale in pairs if scale in keys.unbuilt}
        bare = (shards.fp8 & keys.whole.keys()) - self._scales.keys()
        #: See Note [Unscaled stacks]. Any other FP8 tensor must have scales.
        self.unscaled = {key for key in bare if key.rpartition(".")[0] in left_out}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        keys, shapes = self._keys, self._shards.shapes
        for name, parts in keys.parts.items():
            matrices = map(self._tensor, parts)
            if len({shapes.get(self._scales.get(key, "")) for key in parts}) > 1:
                matrices = map(values_of, matrices)  # They are not quantized alike.
            site = keys.stacks[name]
            yield name, _formats.stacked(matrices, site.shape, site.transposed)
        done = set(self._scales.values())
        for key, name in keys.names.items():
            is_unused = key in keys.unbuilt and _UNUSED.search(key)
            if is_unused or key in done or name in keys.parts:
                continue
            regrouping = keys.regroupings.get(name)
            if regrouping is None or key not in regrouping.sources:
                yield key, self._tensor(key)
                continue
            sources = {x: self._tensor(x) for x in regrouping.sources}
            done.update(sources)
            yield from (_formats.regrouped(list(sources.values()), regrouping) or sources).items()

    def _tensor(self, key: str) -> Tensor:
        codes, scale_key = self._shards.read(key), self._scales.get(key)
        if key in self.unscaled:  # As rows, which fit any shape.
            rows = codes.shape[2 if self._keys.whole[key] else 1]
            scale, scalings = torch.ones(len(codes), rows), [_layouts.ROW]
        elif scale_key is not None:
            scale, scalings = self._shards.read(scale_key), self._scalings
        elif key in self._shards.fp8:
            raise ValueError(
                f"{self._shards.files[key]} has {key}, but its scales are not there: "
                f"{key}_scale or {key}_scale_inv is missing."
            )
        else:
            return codes.clone()  # It is aligned, and can be resized, as FSDP2 may.

        def decoded(codes: Tensor, scale: Tensor) -> Tensor:
            return _formats.decoded((key, scale_key or key), codes, scale, scalings, self._dtype)

        if codes.dim() != 3 or (scale.numel() > 1 and len(scale) != len(codes)):
            return decoded(codes, scale)
        if self._keys.whole.get(key):
            codes, scale = codes.mT, scale.mT if scale.dim() == 3 else scale
        scales = scale if scale.numel() > 1 else scale.flatten().expand(len(codes))
        is_transposed = (
            key in self._keys.whole and self._keys.stacks[self._keys.names[key]].transposed
        )
        return _formats.stacked(map(decoded, codes, scales), codes.shape, is_transposed)


def _convert_stored(model: PreTrainedModel, quantized: set[str]) -> None:
    """Converts the sites that received a stored weight. Any other weight is dequantized."""
    model.requires_grad_(False)
    found = sites(model)
    kept = {
        site: stored.form.scaling.tile
        for site in found
        if (stored := storing.stored_weight(site)) is not None
        if stored.form.transposed == site.transposed and stored.shape == stored.form.shown_shape
        if not obstacle(site) and not (site.role is Role.EXPERT and default_exclusion(site, True))
    }
    names = {f"{name}.{site.parameter}" for site in kept for name in site.module_names}
    for prefix, module in model.named_modules():
        for name, parameter in list(module.named_parameters(prefix, recurse=False)):
            if isinstance(parameter, Wrapper) and name not in names:
                replace_frozen(module, name.rpartition(".")[2], parameter.clone())
    modules = {site.module for site in kept}
    skip = [site.name for site in found if site.role is Role.EXPERT and site not in kept]
    of_experts = [tile for site, tile in kept.items() if site.role is Role.EXPERT]
    of_layers = [tile for site, tile in kept.items() if site.role is not Role.EXPERT]
    # Experts may have other tiles than the layers. A second call with a filter leaves them be.
    tiles = dict.fromkeys(map(statistics.mode, filter(None, (of_experts, of_layers))))
    for tile, experts in zip(tiles, (True, None), strict=False):
        convert_to_float8(
            model,
            _layouts.RECIPES[tile],
            filter_fn=lambda module, _: module in modules,
            experts=experts,
            skip=skip,
        )
    if lost := sorted(quantized - names):
        warnings.warn(
            f"torchfp8: {len(lost)} of this checkpoint's FP8 weights were dequantized to "
            f"{model.dtype}, such as {lost[0]}. Only linear layers and experts keep their bytes, "
            "and only if their scales can follow them as they are stacked, split or joined.",
            stacklevel=3,
        )
