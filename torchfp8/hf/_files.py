"""Reads a model's directory: its configuration and its safetensors shards."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# Note [Two indexes] in _publish.py.
TRANSFORMERS_INDEX = "model.transformers.safetensors.index.json"
ADAPTER_CONFIG, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
# With this key, config.json names the file of its weights, or their index.
WEIGHTS_KEY = "transformers_weights"
PathLike = str | os.PathLike[str]

_DOWNLOADED = (
    "model*.safetensors",
    "adapter_model.*",
    "*.json",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.py",
)


def directory_of(name: PathLike, subfolder: str = "", **hub: Any) -> Path:
    """The directory itself, or the download of the Hub's model of that name."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        if directory.exists():
            raise NotADirectoryError(f"{name} is a file. Give the directory that holds {CONFIG}.")
        hub.setdefault("allow_patterns", [os.path.join(subfolder, each) for each in _DOWNLOADED])
        try:
            directory = Path(huggingface_hub.snapshot_download(str(name), **hub))
            if missing := _absent_shards(directory / subfolder / INDEX):  # They have other names.
                hub["allow_patterns"] = [str(path.relative_to(directory)) for path in missing]
                huggingface_hub.snapshot_download(str(name), **hub)
        except (HFValidationError, OSError) as error:
            raise FileNotFoundError(
                f"{name} is no directory, and no model of the Hub that could be fetched: {error}"
            ) from error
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
        weights = weights_file(directory)
        if weights.name == TRANSFORMERS_INDEX:  # Its scales may be rounded.
            weights = directory / INDEX
        listed = _listed_files(weights) if weights.suffix == ".json" else {}
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.fp8: set[str] = set()
        self._open = {path: _opened(path) for path in sorted(set(listed.values())) or [weights]}
        for path, file in self._open.items():
            for key in file.offset_keys():
                if listed.get(key, path) == path:
                    header = file.get_slice(key)
                    self.files[key], self.shapes[key] = path, tuple(header.get_shape())
                    if header.get_dtype().startswith("F8"):
                        self.fp8.add(key)
        for key, path in listed.items():
            if key not in self.files:
                raise ValueError(f"{path} lacks {key}, which {weights.name} says it has.")

    def read(self, key: str) -> Tensor:
        return self._open[self.files[key]].get_tensor(key)


def weights_file(directory: Path) -> Path:
    """The one file or the index that transformers would take."""
    if named := read_json(directory / CONFIG).get(WEIGHTS_KEY):
        return directory / str(named)
    for name in (SINGLE_FILE, INDEX):
        if (directory / name).is_file():
            return directory / name
    raise FileNotFoundError(
        f"{directory} has neither {SINGLE_FILE} nor {INDEX}. Save the model as safetensors."
    )


def _absent_shards(index: Path) -> set[Path]:
    return {x for x in _listed_files(index).values() if not x.exists()} if index.exists() else set()


def _listed_files(index: Path) -> dict[str, Path]:
    names = read_json(index).get("weight_map")
    if not (names and isinstance(names, dict) and all(isinstance(x, str) for x in names.values())):
        raise ValueError(f"{index} has no weight_map from keys to files' names.")
    return {key: index.parent / name for key, name in names.items()}


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Copy or download the model again.")
    try:
        return safe_open(path, "pt", backend="pread")  # A map would keep all that was read.
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Copy or download it again."
        ) from error
