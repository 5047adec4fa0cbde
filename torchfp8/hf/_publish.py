"""Puts a new model in a directory, so that at every moment it holds the old one or the new.

Note [One rename]
All files are first written to a hidden folder. A loader pairs config.json with the index, and two
files cannot be replaced at once. So the shards arrive under names that the old model does not use,
and a first config.json names an index of its own, in `transformers_weights`. That rename changes
the model. The usual index and config.json follow, for servers, which do not read that key.

Note [Two indexes]
vLLM takes MX scales only as `weight_scale`, and fails on any other key. transformers takes them
only as `weight_scale_inv`, and its compressed-tensors route fails on MX experts. It also fails on a
row's fp32 scale in a bf16 model whose keys it renames. So it gets such scales in shards of its own,
and the last config.json names an index for it. The usual index then lacks its metadata, so that
transformers raises if it is ever led there.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from torchfp8.hf import _files
from torchfp8.hf._files import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    SINGLE_FILE,
    TRANSFORMERS_INDEX,
    PathLike,
)
from torchfp8.hf._layouts import MODELOPT_FILE

SHARD_BYTES = 2 * 2**30
STAGING, LOCK = ".unfinished-export", ".export-lock"
_FIRST_CONFIG, _FIRST_INDEX = ".first-config.json", ".first.safetensors.index.json"
_OWN_WEIGHTS = re.compile(
    r"model(\.\d+)?(-\d+-of-\d+\.safetensors|\.(first|transformers)\.safetensors\.index\.json)"
)


class ShardWriter:
    """Holds one shard's tensors at a time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Both go by the one index that lists the tensors, or None. See Note [Two indexes].
        self._pending: dict[str | None, dict[str, Tensor]] = {}
        self._written: list[tuple[str | None, dict[str, int]]] = []
        self._pending_memory: set[torch.UntypedStorage] = set()
        self._pending_bytes = 0

    def add(self, key: str, tensor: Tensor, only_in: str | None = None) -> None:
        if self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self.flush()
        # safetensors takes no two tensors that share memory, and a view may keep much alive.
        memory = tensor.untyped_storage()
        is_whole = tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes == memory.nbytes()
        if not is_whole or memory in self._pending_memory:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        self._pending.setdefault(only_in, {})[key] = tensor.detach()
        self._pending_memory.add(tensor.untyped_storage())
        self._pending_bytes += tensor.nbytes

    def flush(self) -> None:
        for only_in, tensors in self._pending.items():
            try:
                save_file(tensors, self._unnamed(len(self._written)), {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"cannot write to {self.directory.parent}: {error}") from error
            self._written.append((only_in, {key: x.nbytes for key, x in tensors.items()}))
        self._pending, self._pending_memory, self._pending_bytes = {}, set(), 0

    def finish(self, taken: set[str], digest: str | None) -> tuple[list[str], str]:
        """Writes the indexes. Gives the names of the shards and the first index, none `taken`."""
        self.flush()
        count = len(self._written)
        for stem in itertools.chain(["model"], map("model.{}".format, itertools.count(1))):
            names = [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
            if taken.isdisjoint([*names, stem + _FIRST_INDEX]):
                break
        has_two = any(only_in for only_in, _ in self._written)
        index = self._index(TRANSFORMERS_INDEX, names, digest)
        for name in (stem + _FIRST_INDEX, TRANSFORMERS_INDEX if has_two else INDEX):
            _files.write_json(self.directory / name, index)
        if has_two:
            files = self._index(INDEX, names, digest)["weight_map"]
            _files.write_json(self.directory / INDEX, {"weight_map": files})
        _name_index(self.directory, CONFIG, TRANSFORMERS_INDEX if has_two else None)
        _name_index(self.directory, _FIRST_CONFIG, stem + _FIRST_INDEX)
        for number, name in enumerate(names):
            # safetensors lets only the owner read its files, and a server may be another user.
            shutil.copymode(self.directory / INDEX, self._unnamed(number))
            self._unnamed(number).rename(self.directory / name)
        return names, stem + _FIRST_INDEX

    def _index(self, index: str, names: list[str], digest: str | None) -> dict[str, object]:
        files: dict[str, str] = {}
        total = 0
        for name, (only_in, sizes) in zip(names, self._written, strict=True):
            if only_in in (None, index):
                files |= dict.fromkeys(sizes, name)
                total += sum(sizes.values())
        metadata = {"total_size": total, **({"digest": digest} if digest else {})}
        return {"metadata": metadata, "weight_map": files}

    def _unnamed(self, index: int) -> Path:
        return self.directory / f".shard-{index}"


def _name_index(staging: Path, config: str, index: str | None) -> None:
    settings = _files.read_json(staging / CONFIG)
    # Opened as its text model, a multimodal checkpoint keeps only those settings.
    for each in (settings, settings.get("text_config") or {}):
        each.pop(_files.WEIGHTS_KEY, None)
        each.update({_files.WEIGHTS_KEY: index} if index else {})
    _files.write_json(staging / config, settings)


def publish(
    destination: PathLike,
    overwrite: bool,
    write: Callable[[ShardWriter], None],
    digest: str | None = None,
) -> None:
    """`write` adds the tensors, and puts config.json and any other file in the writer's directory.

    Of the old files, only weights and those that are replaced are removed. Nothing is written if
    the model there was published with the same `digest`.
    """
    directory = Path(destination).expanduser()
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file. Give a new directory.")
    with _locked(directory):
        if digest is not None and digest == _digest_in(directory):
            return
        present = {path.name for path in directory.iterdir()} - {STAGING, LOCK}
        staging = directory / STAGING
        was_killed_first = staging.exists() and CONFIG not in present
        _check_destination(directory, present, overwrite or was_killed_first)
        shutil.rmtree(staging, ignore_errors=True)  # An export that was killed left it.
        staging.mkdir()
        try:
            write(writer := ShardWriter(staging))
            shards, first_index = writer.finish(present, digest)
            _prepare_moves(staging, directory)
            with _ctrl_c_put_off():
                _move(staging, directory, shards, first_index)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _check_destination(directory: Path, present: set[str], overwrite: bool) -> None:
    if ADAPTER_CONFIG in present:
        raise FileExistsError(
            f"{directory} holds an adapter, which from_pretrained would add to the exported "
            "weights. Give a new directory."
        )
    if present and not overwrite:
        raise FileExistsError(
            f"{directory} is not empty. Give a new directory, or replace the model in it with "
            "overwrite=True, or --overwrite."
        )


def _digest_in(directory: Path) -> object:
    with contextlib.suppress(OSError, ValueError):
        _files.Shards(directory)  # It raises unless all are there.
        if (weights := _files.weights_file(directory)).name in (INDEX, TRANSFORMERS_INDEX):
            return _files.read_json(weights).get("metadata", {}).get("digest")
    return None


def _prepare_moves(staging: Path, directory: Path) -> None:
    """Does all that needs room. A file system may report a full disk only when it is synced."""
    for path in filter(Path.is_file, staging.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        (directory / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)


def _move(staging: Path, directory: Path, shards: list[str], first_index: str) -> None:
    """See Note [One rename]."""
    kept = {path.name for path in staging.iterdir()} - {first_index}
    for name in (*shards, first_index):
        (staging / name).replace(directory / name)
    if (directory / CONFIG).exists():
        (staging / _FIRST_CONFIG).replace(directory / CONFIG)
    for path in list(filter(Path.is_file, staging.rglob("*"))):
        if path not in (staging / CONFIG, staging / _FIRST_CONFIG):
            path.replace(directory / path.relative_to(staging))
    (directory / SINGLE_FILE).unlink(missing_ok=True)
    (staging / CONFIG).replace(directory / CONFIG)
    for path in list(directory.iterdir()):
        is_old_models = _OWN_WEIGHTS.fullmatch(path.name) or path.name == MODELOPT_FILE
        if is_old_models and path.name not in kept:
            path.unlink()


@contextlib.contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # It reaches no other.
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Makes the directory, and waits for any other export to it. It leaves nothing of its own."""
    lock, is_new = directory / LOCK, not directory.exists()
    with contextlib.ExitStack() as held:
        # An export that ends removes the file, and one that fails perhaps the directory too.
        while True:
            directory.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                file = held.enter_context(lock.open("a"))
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    break
            held.close()
        try:
            yield
        finally:
            lock.unlink()
            if is_new:
                with contextlib.suppress(OSError):  # Only an empty one goes.
                    directory.rmdir()
