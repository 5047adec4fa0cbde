"""Reads and writes a model's directory: its configuration and its safetensors shards."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30
PathLike = str | os.PathLike[str]

_UNFINISHED = ".unfinished-export"
_DOWNLOADED = ("model*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")


def directory_of(name: PathLike, subfolder: str = "", **hub: Any) -> Path:
    """The directory itself, or the download of the Hub's model of that name."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        if directory.exists():
            raise NotADirectoryError(f"{name} is a file. Give the directory that holds {CONFIG}.")
        patterns = [os.path.join(subfolder, each) for each in _DOWNLOADED]
        try:
            download = huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, **hub)
        except (HFValidationError, OSError) as error:
            raise FileNotFoundError(
                f"{name} is no directory, and no model of the Hub that could be fetched: {error}"
            ) from error
        directory = Path(download)
    if not (directory / subfolder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{directory / subfolder} has no {CONFIG}. Give a whole model, as save_pretrained or "
            "export writes it; an adapter alone is not one."
        )
    return directory / subfolder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}. It must be a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class Shards:
    """The tensors of a directory. Every file's header is checked before any tensor is read."""

    def __init__(self, directory: Path) -> None:
        listed = _listed_files(directory)
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in sorted(set(listed.values())) or [directory / SINGLE_FILE]:
            with _opened(path) as file:
                for key in file.offset_keys():
                    if listed.get(key, path) == path:
                        self.files[key] = path
                        self.shapes[key] = tuple(file.get_slice(key).get_shape())
        for key, path in listed.items():
            if key not in self.files:
                raise ValueError(f"{path} lacks {key}, which {INDEX} says it has.")

    def by_file(self) -> Iterator[Iterator[tuple[str, Tensor]]]:
        return map(self._tensors_in, dict.fromkeys(self.files.values()))

    def _tensors_in(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        with _opened(path) as file:
            for key in file.offset_keys():
                if self.files[key] == path:
                    yield key, file.get_tensor(key)


def _listed_files(directory: Path) -> dict[str, Path]:
    """Empty for a model in one file, which transformers too takes before an index."""
    if (directory / SINGLE_FILE).is_file():
        return {}
    if not (directory / INDEX).is_file():
        raise FileNotFoundError(
            f"{directory} has neither {SINGLE_FILE} nor {INDEX}. Save the model as safetensors."
        )
    names = read_json(directory / INDEX).get("weight_map")
    if not (names and isinstance(names, dict) and all(isinstance(x, str) for x in names.values())):
        raise ValueError(f"{directory / INDEX} has no weight_map from keys to files' names.")
    return {key: directory / name for key, name in names.items()}


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy or download the model again.")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Copy or download it again."
        ) from error


class ShardWriter:
    """Holds one shard's tensors at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pending: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._pending_bytes = self._total_bytes = 0

    def add(self, key: str, tensor: Tensor) -> None:
        if self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self.flush()
        # A copy, since safetensors takes no two tensors that share memory.
        self._pending[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(
            tensor
        )
        self._pending_bytes += tensor.nbytes

    def flush(self) -> None:
        if self._pending:
            save_file(self._pending, self._directory / str(len(self._written)), {"format": "pt"})
            self._written.append(list(self._pending))
            self._total_bytes += self._pending_bytes
            self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        """Names the shards, whose count is known only now, and writes their index."""
        self.flush()
        files: dict[str, str] = {}
        for index, keys in enumerate(self._written):
            name = f"model-{index + 1:05}-of-{len(self._written):05}.safetensors"
            (self._directory / str(index)).rename(self._directory / name)
            files |= dict.fromkeys(keys, name)
        content = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
        write_json(self._directory / INDEX, content)
        # safetensors lets only the owner read its files, and a server may be another user.
        for name in set(files.values()):
            shutil.copymode(self._directory / INDEX, self._directory / name)


@contextlib.contextmanager
def staging_for(destination: PathLike, overwrite: bool) -> Iterator[Path]:
    """An empty directory, whose files move to `destination` if the block ends well.

    No loader takes a directory without config.json, so the old one goes first and the new one
    comes last. Of the other old files, only weights and those that are replaced are removed.
    """
    directory = Path(destination).expanduser()
    existed = directory.exists()
    if existed and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file. Give a new directory.")
    if existed and not overwrite and any(x.name != _UNFINISHED for x in directory.iterdir()):
        raise FileExistsError(
            f"{directory} is not empty. Give a new directory, or replace the model in it with "
            "overwrite=True, or --overwrite."
        )
    staging = directory / _UNFINISHED
    shutil.rmtree(staging, ignore_errors=True)  # An export that was killed left it.
    staging.mkdir(parents=True)
    try:
        yield staging
        old = [directory / CONFIG, directory / INDEX, directory / SINGLE_FILE]
        for path in (*old, *directory.glob("model-*-of-*.safetensors")):
            path.unlink(missing_ok=True)
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for path in sorted(new, key=lambda path: path == Path(CONFIG)):
            (directory / path).parent.mkdir(exist_ok=True)
            (staging / path).replace(directory / path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed and not any(directory.iterdir()):
            directory.rmdir()
