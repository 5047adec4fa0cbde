"""Writes FP8 checkpoints for transformers and vLLM."""

import collections
import copy
import hashlib
import itertools
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from torchfp8._conversion import classes
from torchfp8._conversion.names import without_wrappers
from torchfp8._conversion.sites import sites
from torchfp8._conversion.storing import UNBUILT
from torchfp8._nn.projection import is_dtensor
from torchfp8._scaling import Scaling
from torchfp8._tensor.float8_tensor import is_stored
from torchfp8._tensor.wrapper import Wrapper
from torchfp8.hf import _tensors
from torchfp8.hf._files import GENERATION_CONFIG, PathLike
from torchfp8.hf._keys import Keys, as_saved
from torchfp8.hf._layouts import scheme_called
from torchfp8.hf._plan import Plan
from torchfp8.hf._publish import ShardWriter, publish
from torchfp8.hf._skeleton import skeleton_of

# Where a model keeps its checkpoint's scalings, if that held experts as whole stacks with scales.
STACKED = "_float8_stacked"


def export(
    model: nn.Module,
    directory: PathLike,
    *,
    scheme: str = "block",
    overwrite: bool = False,
    stacked_experts: bool | None = None,
) -> None:
    """Writes a transformers model as an FP8 checkpoint, and leaves the model unchanged.

    PEFT's active adapters are merged into what is written. Heads, routers, skipped layers and
    those whose shape the format cannot hold stay in high precision, and config.json lists them.
    If it fails or is interrupted, the directory holds the old model or the new one. All ranks may
    call it, and those of a sharded model must: one writes, and each returns once it has.

    Args:
        scheme: What shares a scale: "block" for 128x128, "row", or "mx" for 32 elements.
        overwrite: Whether to replace the model in a directory that is not empty.
        stacked_experts: For experts that transformers takes only as whole stacks, as gpt-oss's.
            True writes FP8 with scales, which `load` reads and transformers drops. False keeps high
            precision. So does the default, but that gpt-oss's are FP8 without scales where their
            values allow it, and stacks that `load` found with this scheme's scales keep those.

    Example:
        torchfp8.hf.export(model, "model-fp8", scheme="row")
        tokenizer.save_pretrained("model-fp8")
        served = transformers.AutoModelForCausalLM.from_pretrained("model-fp8")
    """
    scaling, inner = scheme_called(scheme).scaling, _pretrained_in(model)
    if stacked_experts is None and scaling.text in vars(inner).get(STACKED, ()):
        stacked_experts = True
        warnings.warn(
            "torchfp8: the experts are exported as whole stacks with scales, as they were loaded. "
            "On a CPU transformers drops such scales; for it, pass stacked_experts=False.",
            stacklevel=2,
        )
    job = Export(inner, scheme, stacked_experts)
    # A caller's autocast would round the merges.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if job.is_sharded:
            _publish_from_first_rank(job, directory, overwrite)
            return
        # No collective, since one rank may be the only caller. The others find the model written.
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        publish(directory, overwrite, job.write, job.digest() if has_peers else None)


class Export:
    """One model's checkpoint, which is written once."""

    def __init__(self, model: PreTrainedModel, scheme: str, stacked_experts: bool | None) -> None:
        cls, config = classes.original_class(model), copy.deepcopy(model.config)
        check_unquantized(config, f"this {cls.__name__}")
        state = _tensors.state_of(model)
        config.architectures, config.dtype = [cls.__name__], model.dtype
        skeleton = skeleton_of(cls, config)
        ties = skeleton.all_tied_weights_keys.items()
        if not all(key in state and state[key] is state.get(other) for key, other in ties):
            # An adapter on the head or the embedding has parted them.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            skeleton = skeleton_of(cls, config)
        self._model, self._scheme, self._config = model, scheme, config
        self._state, self._skeleton, self._stacked = state, skeleton, stacked_experts
        self._unbuilt: dict[str, Tensor] = vars(model).get(UNBUILT, {})
        self.is_sharded = any(map(is_dtensor, state.values()))
        #: Every rank of a sharded model must take all of these.
        self.tensors = _tensors.merged_tensors(model, state)

    def digest(self) -> str:
        """Equal for ranks that would write the same."""
        generation = getattr(self._model, "generation_config", None)
        settings = self._scheme, self._stacked, self._config, generation, _scalings(self._model)
        # Not the merged weights, whose last bits may depend on a rank's device.
        digest = hashlib.sha256(repr((settings, _tensors.adapter_settings(self._model))).encode())
        for key, tensor in itertools.chain(self._state.items(), self._unbuilt.items()):
            digest.update(f"{key} {tensor.dtype}".encode())
            for part in _plain_parts(tensor):
                digest.update(part.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def write(self, writer: ShardWriter) -> None:
        skeleton, config = self._skeleton, self._config
        unsaved = {*skeleton.all_tied_weights_keys, *(skeleton._keys_to_ignore_on_save or ())}
        expected = {key: x for key, x in skeleton.state_dict().items() if key not in unsaved}
        saved = as_saved(skeleton, expected)
        shapes = {key: tuple(x.shape) for key, x in (self._unbuilt | saved).items()}
        scalings = _scalings(self._model)
        plan = Plan(skeleton, shapes, self._scheme, scalings, self._stacked, self._unbuilt)
        tensors = (each for each in self.tensors if each[0] not in unsaved)
        by_keys = _by_keys(_groups(tensors, expected, plan.keys), expected, saved, plan)
        for key, tensor in itertools.chain(self._unbuilt.items(), by_keys):
            plan.write(writer, key, tensor)
        if self._model.can_generate():
            # Its save_pretrained refuses settings that published models have, and loaders take.
            path = writer.directory / GENERATION_CONFIG
            self._model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])
        config.quantization_config = plan.config
        config.save_pretrained(writer.directory)


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    if not isinstance(tensor, Wrapper):
        yield tensor.contiguous()
        return
    written = [tensor.written] if is_stored(tensor) and tensor.written is not None else []
    for part in (*tensor.parts().values(), *written):
        yield from _plain_parts(part)


def _groups(
    tensors: Iterator[tuple[str, Tensor]], expected: dict[str, Tensor], keys: Keys
) -> Iterator[dict[str, Tensor]]:
    """Each tensor may be a gathered or merged copy, so it waits only for those that share a key."""
    joined = {name: names for names in keys.split.values() for name in names}
    missing, waiting = dict(expected), {}
    for name, tensor in tensors:
        if (wanted := missing.pop(name, tensor)).shape != tensor.shape:
            raise _mismatch(name, f"is {tuple(tensor.shape)}", tuple(wanted.shape))
        waiting[name] = tensor
        if missing.keys().isdisjoint(names := joined.get(name, [name])):
            yield {x: waiting.pop(x) for x in names if x in waiting}
    for name, wanted in missing.items():
        raise _mismatch(name, "is missing", tuple(wanted.shape))


def _by_keys(
    groups: Iterator[dict[str, Tensor]],
    expected: dict[str, Tensor],
    saved: dict[str, Tensor],
    plan: Plan,
) -> Iterator[tuple[str, Tensor]]:
    """`saved` is `expected` by a checkpoint's keys."""
    # Some renamings apply only after a certain key, so they are taken from the whole model's.
    keys = {id(x): key for key, x in saved.items()}
    renamed = {name: keys[id(x)] for name, x in expected.items() if id(x) in keys}
    # transformers would dequantize a stack in order to split it, so the plan does that.
    renamed |= {name: name for name in plan.keys.parts}
    for group in groups:
        if group.keys() <= renamed.keys():
            yield from ((renamed[name], x) for name, x in group.items())
        else:
            yield from plan.converted(group).items()


def _publish_from_first_rank(job: Export, directory: PathLike, overwrite: bool) -> None:
    """Even if the writer fails, it joins every gather, and then tells the others."""
    failure = None
    if dist.get_rank() == 0:
        try:
            publish(directory, overwrite, job.write)
        except Exception as error:
            failure = error
    try:
        collections.deque(job.tensors, maxlen=0)
    except Exception as error:  # An adapter that PEFT cannot merge stops every rank here.
        failure = failure or error
    told = [failure and f"{type(failure).__name__}: {failure}"]
    dist.broadcast_object_list(told, src=0)
    if failure or told[0] is not None:
        raise failure or RuntimeError(f"the export failed on rank 0. {told[0]}")


def _pretrained_in(model: object) -> PreTrainedModel:
    """Looks through PEFT, DDP and torch.compile."""
    inner = model
    while not isinstance(inner, PreTrainedModel):
        if getattr(getattr(inner, "active_peft_config", None), "is_prompt_learning", False):
            raise TypeError("a learned prompt cannot be merged. Export model.get_base_model().")
        children, parameters = [], set()
        if isinstance(inner, nn.Module):
            children, parameters = list(inner.children()), set(inner.parameters())
        # Beside the model, a tuner such as VeRA's holds what the model's adapters share.
        holders = [x for x in children if parameters <= set(x.parameters())]
        if len(holders) != 1 or (len(children) > 1 and not hasattr(inner, "peft_config")):
            raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model.")
        (inner,) = holders
    return inner


def check_unquantized(config: PreTrainedConfig, where: str) -> None:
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


def _scalings(model: nn.Module) -> dict[str, Scaling | None]:
    """What each converted layer multiplies its weight as, and None for those that were skipped."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = sites(model)
    if all(site.state is None for site in layers):
        return {}
    scalings: dict[str, Scaling | None] = {}
    for site in layers:
        gemm = None if site.state is None else site.state.recipe.output
        name = without_wrappers(f"{site.module_names[0]}.{site.parameter}", modules)
        scalings[name] = None if gemm is None else gemm.b
    return scalings
