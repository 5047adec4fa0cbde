"""Opens FP8 checkpoints, keeping their bytes as stored weights."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from torchfp8._conversion import storing
from torchfp8._conversion.selection import obstacle
from torchfp8._conversion.sites import sites
from torchfp8._convert import convert_to_float8
from torchfp8._nn.stored import replace_frozen
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._tensor.wrapper import Wrapper, values_of
from torchfp8.hf import _files, _formats
from torchfp8.hf._export import UNBUILT
from torchfp8.hf._files import PathLike
from torchfp8.hf._plan import unbuilt_keys
from torchfp8.hf._skeleton import saved_skeleton

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PLACEMENTS = ("auto", "balanced", "balanced_low_0", "sequential", "disk")
# A server's fixed scales for activations. Here they are measured in each call.
_UNUSED = (".input_scale", ".activation_scale", ".k_scale", ".v_scale")


def load(name_or_directory: PathLike, *, frozen: bool = True, **from_pretrained: Any) -> Any:
    """Opens an FP8 checkpoint of the schemes "block", "row" or "mx" as a transformers model.

    Args:
        frozen: If True, the FP8 bytes stay as stored weights, their layers are converted to the
            matching recipe, and no parameter needs a gradient. If False, the result is an ordinary
            model with dequantized weights.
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
    scheme = _scheme_in(directory / _files.CONFIG)
    shards = _files.Shards(directory)
    trusts = options.pop("trust_remote_code", False)
    wants_info = options.pop("output_loading_info", False)
    asked = options.pop("dtype", options.pop("torch_dtype", None))
    # transformers would reserve room on the device for the weights in high precision.
    if (device := _sole_device(options.get("device_map"))) is not None:
        del options["device_map"]
    skeleton, config, options = saved_skeleton(directory, trusts, **options)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    vars(config).pop(_files.WEIGHTS_KEY, None)
    if (directory / "generation_config.json").is_file():
        options.setdefault("generation_config", GenerationConfig.from_pretrained(directory))

    dtype = _dtype_for(asked, config)
    state = dict(_tensors(shards, scheme, dtype, frozen))
    unbuilt = {
        key: state[key].clone()
        for key in sorted(unbuilt_keys(skeleton, shards.shapes))
        if key in state
    }
    quantized = sum(
        x.numel()
        for key, x in state.items()
        if key + scheme.suffix in shards.files and key not in unbuilt
    )
    cls: Any = type(skeleton)
    model, info = cls.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    del state
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{directory} has no weights for {missing[0]}, which its model needs.")
    model.name_or_path = model.config.name_or_path = str(name_or_directory)
    if unbuilt:
        vars(model)[UNBUILT] = unbuilt
    if frozen:
        _convert_stored(model, scheme, quantized)
    if (directory / _files.ADAPTER_CONFIG).is_file():  # As from_pretrained does.
        model.load_adapter(str(directory))
    if device is not None:
        model.to(device)
    return (model, info) if wants_info else model


def _sole_device(device_map: object) -> torch.device | None:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if not isinstance(device_map, (str, int, torch.device)) or device_map in _PLACEMENTS:
        return None
    return torch.device(device_map)


def _scheme_in(path: Path) -> _formats.Scheme:
    settings = _files.read_json(path)
    text = settings.get("text_config")
    config = settings.get("quantization_config") or (
        isinstance(text, dict) and text.get("quantization_config")
    )
    if not config:
        raise ValueError(
            f"{path} has no quantization_config, so this is no FP8 checkpoint. Open it with "
            "from_pretrained, freeze it, and call convert_to_float8(model, store_frozen=True)."
        )
    return _formats.scheme_of(config, str(path))


def _dtype_for(asked: torch.dtype | str | None, config: PreTrainedConfig) -> torch.dtype:
    chosen = (config.dtype or torch.bfloat16) if asked in (None, "auto") else asked
    dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if dtype not in DTYPES:
        raise ValueError(f"dtype is {chosen!r}. Pass dtype= one of {DTYPES}.")
    assert isinstance(dtype, torch.dtype)
    return dtype


def _tensors(
    shards: _files.Shards, scheme: _formats.Scheme, dtype: torch.dtype, frozen: bool
) -> Iterator[tuple[str, Tensor]]:
    """Each FP8 weight with its scales as one tensor, and the other tensors as they are."""
    waiting: dict[str, Tensor] = {}  # A weight and its scales may lie in different files.
    for shard in shards.by_file():
        for key, tensor in shard:
            weight = key.removesuffix(scheme.suffix)
            scale = weight + scheme.suffix
            if weight in shards.files and scale in shards.files:
                waiting[key] = tensor
                if weight in waiting and scale in waiting:
                    parts = waiting.pop(weight), waiting.pop(scale)
                    whole = _formats.decoded(weight, *parts, scheme, dtype)
                    yield weight, whole if frozen else values_of(whole)
            elif tensor.is_floating_point() and tensor.element_size() == 1:
                lacking = weight if key == scale else scale
                raise ValueError(f"{shards.files[key]} has {key}, but {lacking} is missing.")
            elif not key.endswith(_UNUSED):
                yield key, tensor.clone()  # Else the whole file stays mapped.


def _convert_stored(model: PreTrainedModel, scheme: _formats.Scheme, quantized: int) -> None:
    """Converts the layers that received a stored weight. Any other weight is dequantized."""
    model.requires_grad_(False)
    layers = {
        (site.module, site.parameter)
        for site in sites(model)
        if (stored := storing.stored_weight(site)) is not None
        if stored.form.transposed == site.transposed and stored.shape == stored.form.shown_shape
        if not obstacle(site)
    }
    kept = 0
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if (module, name) in layers:
                kept += parameter.numel()
            elif isinstance(parameter, Wrapper):
                replace_frozen(module, name, parameter.clone())
    if layers:
        modules = {module for module, _ in layers}
        convert_to_float8(model, scheme.recipe, filter_fn=lambda module, _: module in modules)
    if kept < quantized:
        warnings.warn(
            f"torchfp8: {1 - kept / quantized:.0%} of this checkpoint's FP8 weights were "
            f"dequantized to {model.dtype}. Only linear layers keep FP8 bytes, and experts do not.",
            stacklevel=3,
        )
