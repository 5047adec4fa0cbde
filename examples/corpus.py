"""Text as batches of byte tokens."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

VOCAB_SIZE = 256
VALIDATION_SHARE = 10  # One part in ten is held out.

Batch = tuple[Tensor, Tensor]  # Inputs and targets, each (sequences, length).


class CorpusError(ValueError):
    """The text cannot be trained on; the message says why."""


def read_text(path: Path | None = None) -> str:
    """A UTF-8 file's text, or by default Python's own language reference."""
    if path is None:
        # Some pages stand under several topics, and a repeat would leak into validation.
        return "\n".join(dict.fromkeys(topics.values()))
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
