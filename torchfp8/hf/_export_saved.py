"""The export command's work: from one directory to another, a shard at a time."""

import fnmatch
import importlib.util
import itertools
import math
import shutil
import warnings
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from torchfp8._conversion.storing import UNBUILT
from torchfp8.hf import _files
from torchfp8.hf._export import Export, check_unquantized
from torchfp8.hf._files import ADAPTER_CONFIG, CONFIG, INDEX, PathLike
from torchfp8.hf._keys import Keys
from torchfp8.hf._plan import Plan
from torchfp8.hf._publish import LOCK, STAGING, ShardWriter, publish
from torchfp8.hf._skeleton import saved_skeleton
from torchfp8.hf._tensors import load_whole_adapter

# The same weights in other formats, which a loader might prefer, and the state of a training run.
_LEFT_OUT = """
    pytorch_model* tf_model* flax_model* consolidated* original *.gguf model*.onnx* onnx openvino
    optimizer.* scheduler.pt scaler.pt rng_state* training_args.bin checkpoint-* global_step*
"""
# What the export's own files replace, and the bookkeeping of Git, the Hub and other exports.
_REPLACED = (CONFIG, INDEX, ADAPTER_CONFIG, "adapter_model.*", "model*-of-*.safetensors")
_HIDDEN = (".git", ".cache", LOCK, STAGING)


def export_saved(
    source: PathLike,
    destination: PathLike,
    scheme: str,
    overwrite: bool,
    trust_remote_code: bool,
    stacked_experts: bool | None,
) -> None:
    """As `export` of `from_pretrained(source)`, with the source's other files and folders."""
    unwanted = [each + rest for each in _LEFT_OUT.split() for rest in ("", "/*")]
    directory = _files.directory_of(source, allow_patterns=None, ignore_patterns=unwanted)
    target = Path(destination).expanduser().resolve()
    if directory.resolve() == target:
        raise ValueError(f"{destination} is the source itself. Give a new directory.")
    skeleton, config, _ = saved_skeleton(directory, trust_remote_code)
    check_unquantized(config, str(directory / CONFIG))
    shards = _files.Shards(directory)
    if shards.fp8:
        raise ValueError(f"{min(shards.fp8)} is already FP8. Open the model with torchfp8.hf.load.")
    if (directory / ADAPTER_CONFIG).is_file():
        model = _with_adapter(skeleton, shards, directory, trust_remote_code)
        write_model = Export(model, scheme, stacked_experts).write
    else:
        plan = Plan(skeleton, shards.shapes, scheme, {}, stacked_experts, {})
        write_model = partial(_write_shards, plan, shards, directory)

    def write(writer: ShardWriter) -> None:
        weights = {*shards.files.values(), _files.weights_file(directory)}
        _copy_other_files(directory, writer.directory, {target, *map(Path.absolute, weights)})
        write_model(writer)

    publish(destination, overwrite, write)


def _write_shards(plan: Plan, shards: _files.Shards, source: Path, writer: ShardWriter) -> None:
    total = sum(map(math.prod, shards.shapes.values()))
    with tqdm(total=total, desc="Exporting", unit=" weights", unit_scale=True) as progress:
        for _, keys in itertools.groupby(shards.files, shards.files.get):
            for key in keys:
                plan.write(writer, key, tensor := shards.read(key))
                progress.update(tensor.numel())
            writer.flush()
    settings = _files.read_json(source / CONFIG) | {"quantization_config": plan.config}
    _files.write_json(writer.directory / CONFIG, settings)


def _with_adapter(
    skeleton: PreTrainedModel, shards: _files.Shards, directory: Path, trust_remote_code: bool
) -> PreTrainedModel:
    """Only PEFT knows how each kind of adapter merges, so this loads the whole model."""
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{directory} holds an adapter. To merge it, pip install peft.")
    model = type(skeleton).from_pretrained(directory, trust_remote_code=trust_remote_code)
    load_whole_adapter(model, directory)
    unbuilt = sorted(Keys(skeleton, shards.shapes).unbuilt)
    vars(model)[UNBUILT] = {key: shards.read(key) for key in unbuilt}
    return model


def _copy_other_files(source: Path, staging: Path, excluded: set[Path]) -> None:
    def is_among(name: str, patterns: list[str] | tuple[str, ...]) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    names = [x.name for x in source.iterdir() if not is_among(x.name, _REPLACED + _HIDDEN)]
    if left_out := sorted(name for name in names if is_among(name, _LEFT_OUT.split())):
        warnings.warn(
            f"Not copied, as other formats of the weights or training state: {', '.join(left_out)}",
            stacklevel=1,
        )

    def copy(path: Path) -> None:
        if not path.exists() or path.absolute() in excluded or path.resolve() in excluded:
            return
        if not path.is_dir():
            (staging / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, staging / path.relative_to(source))
            return
        for child in path.iterdir():
            copy(child)

    for name in set(names).difference(left_out):
        copy(source / name)
