"""The model and the schedule that the examples train with, on each kind of device."""

from dataclasses import dataclass

from corpus import VOCAB_SIZE
from llama import Config


@dataclass(frozen=True)
class Setup:
    model: Config
    sequences: int
    length: int
    steps: int
    learning_rate: float


SETUPS = {
    "cpu": Setup(
        Config(VOCAB_SIZE, dim=128, hidden_dim=384, n_layers=2, n_heads=4),
        sequences=16,
        length=64,
        steps=800,
        learning_rate=2e-3,
    ),
    # FP8 pays on large GEMMs, so these are Llama-3-8B's blocks. A model that wide would soon
    # memorise the default text, so it passes over it only three times.
    "cuda": Setup(
        Config(VOCAB_SIZE, dim=4096, hidden_dim=14336, n_layers=2, n_heads=32, n_kv_heads=8),
        sequences=32,
        length=256,
        steps=150,
        learning_rate=1e-4,
    ),
}

# For comparing losses, on megabytes of text.
LOSS_SETUPS = {
    # A rehearsal.
    "cpu": Setup(
        Config(VOCAB_SIZE, dim=64, hidden_dim=176, n_layers=2, n_heads=2),
        sequences=16,
        length=128,
        steps=100,
        learning_rate=2e-3,
    ),
    # 103M parameters and 46M tokens: 31 PFLOP, which is two minutes at 250 TFLOP/s. The runs are
    # equal in steps, not in time, so that they see the same batches.
    "cuda": Setup(
        Config(VOCAB_SIZE, dim=1024, hidden_dim=2816, n_layers=8, n_heads=8),
        sequences=32,
        length=1024,
        steps=1400,
        learning_rate=6e-4,
    ),
}


def learning_rate_share(step: int, steps: int) -> float:
    """Rises over the first tenth of training, then falls in a line towards zero."""
    warmup = max(1, steps // 10)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
