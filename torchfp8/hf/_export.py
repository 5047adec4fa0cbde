"""Writes FP8 checkpoints that transformers, vLLM and SGLang read."""

import copy
import itertools
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from torchfp8._conversion import classes
from torchfp8._conversion.names import without_torch_wrappers, without_wrappers
from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import sites
from torchfp8._nn.projection import is_dtensor
from torchfp8._scaling import Scaling
from torchfp8.hf import _files
from torchfp8.hf._files import PathLike, ShardWriter
from torchfp8.hf._formats import scheme_called
from torchfp8.hf._plan import Plan
from torchfp8.hf._skeleton import saved_skeleton, skeleton_of

# Files with these among their suffixes hold weights or an optimizer's state, or index them.
_NOT_COPIED = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"}


def export(
    model: nn.Module, directory: PathLike, *, scheme: str = "block", overwrite: bool = False
) -> None:
    """Writes a transformers model as an FP8 checkpoint, and leaves the model unchanged.

    PEFT's active adapters are merged into what is written. Heads, routers, skipped layers and
    those whose shape the format cannot hold stay in high precision, and config.json lists them.

    Args:
        scheme: What shares a scale: "block" for 128x128, "row", or "mx" for 32 elements.
        overwrite: Whether to replace the model in a directory that is not empty.

    Example:
        torchfp8.hf.export(model, "model-fp8", scheme="row")
        tokenizer.save_pretrained("model-fp8")
        served = transformers.AutoModelForCausalLM.from_pretrained("model-fp8")
    """
    scheme_called(scheme)
    model = _pretrained_in(model)
    cls, config = classes.original_class(model), copy.deepcopy(model.config)
    _check_unquantized(config, f"this {cls.__name__}")
    state = _state_of(model)
    config.architectures, config.dtype = [cls.__name__], model.dtype
    skeleton = skeleton_of(cls, config)
    ties = skeleton.all_tied_weights_keys.items()
    if not all(key in state and state[key] is state.get(other) for key, other in ties):
        # An adapter on the head or the embedding has parted them.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        skeleton = skeleton_of(cls, config)
    unsaved = {*skeleton.all_tied_weights_keys, *(skeleton._keys_to_ignore_on_save or ())}
    expected = {key: x for key, x in skeleton.state_dict().items() if key not in unsaved}
    saved = revert_weight_conversion(skeleton, expected)
    shapes = {key: tuple(x.shape) for key, x in saved.items()}

    with _files.staging_for(directory, overwrite) as staging:
        plan, writer = Plan(skeleton, shapes, scheme, _scalings(model)), ShardWriter(staging)
        tensors = (each for each in _merged_tensors(model, state) if each[0] not in unsaved)
        # A checkpoint may hold as one tensor what the model has as siblings.
        for _, group in itertools.groupby(tensors, lambda each: each[0].rsplit(".", 2)[0]):
            siblings = dict(group)
            for key, tensor in siblings.items():
                if (wanted := expected.pop(key, tensor)).shape != tensor.shape:
                    raise _mismatch(key, f"is {tuple(tensor.shape)}", tuple(wanted.shape))
            for key, tensor in revert_weight_conversion(skeleton, siblings).items():
                plan.write(writer, key, tensor)
        for key, wanted in expected.items():
            raise _mismatch(key, "is missing", tuple(wanted.shape))
        writer.finish()
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
        config.quantization_config = plan.config
        config.save_pretrained(staging)


def export_saved(
    source: PathLike, destination: PathLike, scheme: str, overwrite: bool, trust_remote_code: bool
) -> None:
    """As `export`, one shard at a time, with the tokenizer's and other small files copied."""
    directory = _files.directory_of(source)
    if directory.resolve() == Path(destination).expanduser().resolve():
        raise ValueError(f"{destination} is the source itself. Give a new directory.")
    settings = _files.read_json(directory / _files.CONFIG)
    skeleton, config, _ = saved_skeleton(directory, trust_remote_code)
    _check_unquantized(config, str(directory / _files.CONFIG))
    shards = _files.Shards(directory)
    total = sum(map(math.prod, shards.shapes.values()))
    with _files.staging_for(destination, overwrite) as staging:
        plan, writer = Plan(skeleton, shards.shapes, scheme, {}), ShardWriter(staging)
        with tqdm(total=total, desc="Exporting", unit=" weights", unit_scale=True) as progress:
            for shard in shards.by_file():
                for key, tensor in shard:
                    plan.write(writer, key, tensor)
                    progress.update(tensor.numel())
                writer.flush()
        writer.finish()
        for path in (*directory.iterdir(), *directory.glob("additional_chat_templates/*")):
            if path.is_file() and _NOT_COPIED.isdisjoint(path.suffixes):
                target = staging / path.relative_to(directory)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        _files.write_json(staging / _files.CONFIG, settings | {"quantization_config": plan.config})


def _pretrained_in(model: object) -> PreTrainedModel:
    """Looks through PEFT, DDP and torch.compile."""
    inner = model
    while not isinstance(inner, PreTrainedModel):
        if getattr(getattr(inner, "active_peft_config", None), "is_prompt_learning", False):
            raise TypeError("a learned prompt cannot be merged. Export model.get_base_model().")
        children = dict(inner.named_children()) if isinstance(inner, nn.Module) else {}
        if len(children) != 1 or any(inner.parameters(recurse=False)):  # type: ignore[attr-defined]
            raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model.")
        (inner,) = children.values()
    return inner


def _check_unquantized(config: PreTrainedConfig, where: str) -> None:
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{where} has a quantization_config. To change an FP8 checkpoint's scheme, open it "
            "with torchfp8.hf.load and export that."
        )


def _mismatch(key: str, state: str, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{key} {state}, where the model's config calls for {shape}, so no loader could read the "
        "export. Update model.config, and remove any pruning or parametrization."
    )


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters themselves, so that no stored weight is dequantized."""
    modules, state = dict(model.named_modules()), model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if is_dtensor(tensor) or tensor.is_meta:
            raise ValueError(
                f"{key} is {'sharded' if is_dtensor(tensor) else 'offloaded or empty'}. Save the "
                "whole model, then run: python -m torchfp8.hf export SOURCE DESTINATION"
            )
    return {without_torch_wrappers(key, modules): x for key, x in state.items()}


def _scalings(model: nn.Module) -> dict[str, Scaling | None]:
    """What each converted layer multiplies its weight as, and None for those that were skipped."""
    modules = dict(model.named_modules(remove_duplicate=False))
    # Experts that train in high precision are still most of what a server has to hold.
    layers = [x for x in sites(model) if x.role is not Role.EXPERT or x.state is not None]
    if all(site.state is None for site in layers):
        return {}
    scalings: dict[str, Scaling | None] = {}
    for site in layers:
        gemm = None if site.state is None else site.state.recipe.output
        name = without_wrappers(f"{site.module_names[0]}.{site.parameter}", modules)
        scalings[name] = None if gemm is None else gemm.b
    return scalings


def _merged_tensors(model: nn.Module, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`state` as it would be after PEFT's merge_and_unload, copying one layer at a time."""
    modules = dict(model.named_modules())
    adapted = {
        without_torch_wrappers(name, modules): x for name, x in modules.items() if _adapts(x)
    }

    def outermost(key: str) -> str | None:
        prefixes = itertools.accumulate(key.split("."), lambda a, b: f"{a}.{b}")
        return next((prefix for prefix in prefixes if prefix in adapted), None)

    for name, keys in itertools.groupby(state, outermost):
        if name is None:
            yield from ((key, state[key]) for key in keys)
        else:
            yield from _merged(adapted[name]).state_dict(prefix=f"{name}.", keep_vars=True).items()


def _adapts(module: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))


def _merged(adapted: nn.Module) -> nn.Module:
    layer: Any = copy.deepcopy(adapted)
    while _adapts(layer):
        is_on = not layer.disable_adapters
        if hasattr(type(layer), "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(is_on, False, None)
            continue
        if is_on and not layer.merged:
            layer.merge()
        elif layer.merged and not is_on:
            layer.unmerge()
        layer = layer.base_layer
    return layer
