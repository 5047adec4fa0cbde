"""Text as batches of byte tokens."""

import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

VOCAB_SIZE = 256
VALIDATION_SHARE = 10  # One part in ten is held out.
TEXT_SUFFIXES = (".md", ".py", ".rst", ".txt")
INSTALLED_PACKAGES = {"site-packages", "dist-packages"}

Batch = tuple[Tensor, Tensor]  # Inputs and targets, each (sequences, length).


class CorpusError(ValueError):
    """The text cannot be trained on; the message says why."""


def read_text(path: Path | None = None) -> str:
    """The text of a UTF-8 file or of a directory, or by default Python's own language reference."""
    if path is None:
        # Some pages stand under several topics, and a repeat would leak into validation.
        return "\n".join(dict.fromkeys(topics.values()))
    return _read_directory(path) if path.is_dir() else _read_file(path)


def _read_directory(directory: Path) -> str:
    """Each distinct file once, in a fixed shuffle, so that the held-out end is a fair sample."""
    paths = sorted(_text_files(directory))
    random.Random(0).shuffle(paths)
    texts, refusals = [], []
    for path in paths:
        try:
            texts.append(_read_file(path))
        except CorpusError as error:
            refusals.append(error)
    if refusals:
        print(f"Left out {len(refusals)} of {len(paths)} files: {refusals[0]}", file=sys.stderr)
    if not texts:
        raise CorpusError(
            f"{directory} holds no UTF-8 file that ends in {', '.join(TEXT_SUFFIXES)}. "
            "Give a directory that does, or name one file."
        )
    return "\n".join(dict.fromkeys(texts))


def _text_files(directory: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(directory):
        # Without what was installed there, Python's library is the same text wherever it is.
        children[:] = set(filter(_is_visible, children)) - INSTALLED_PACKAGES
        for name in filter(_is_visible, names):
            if name.lower().endswith(TEXT_SUFFIXES):
                yield Path(folder, name)


def _is_visible(name: str) -> bool:
    return not name.startswith(".")


def _read_file(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CorpusError(
            f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:  # Binary data and UTF-16 can be valid UTF-8.
        raise CorpusError(f"{path} holds NUL bytes. Save it as UTF-8 text without them.")
    return text


class Corpus:
    """Trains on the text's first nine tenths and validates on the rest."""

    def __init__(self, text: str, length: int) -> None:
        data = bytearray(text.encode())
        needed = VALIDATION_SHARE * (length + 1)
        if len(data) < needed:
            raise CorpusError(
                f"the text has {len(data)} bytes, and sequences of {length} need at least "
                f"{needed}. Give a longer text."
            )
        tokens = torch.frombuffer(data, dtype=torch.uint8).long()
        held_out = len(tokens) // VALIDATION_SHARE
        self.length = length
        self.training, self.validation = tokens[:-held_out], tokens[-held_out:]

    def training_batches(
        self, sequences: int, seed: int, device: torch.device | str = "cpu"
    ) -> Iterator[Batch]:
        """Endless random windows. The same seed gives the same batches on every device."""
        generator = torch.Generator().manual_seed(seed)
        windows = self.training.unfold(0, self.length + 1, 1)
        while True:
            starts = torch.randint(len(windows), (sequences,), generator=generator)
            yield _shifted(windows[starts], device)

    def validation_batches(
        self, sequences: int, device: torch.device | str = "cpu"
    ) -> Iterator[Batch]:
        """The held-out text once, in order; the last batch may be smaller."""
        for windows in self.validation.unfold(0, self.length + 1, self.length).split(sequences):
            yield _shifted(windows, device)


def _shifted(windows: Tensor, device: torch.device | str) -> Batch:
    windows = windows.to(device, non_blocking=True)
    return windows[:, :-1], windows[:, 1:]
