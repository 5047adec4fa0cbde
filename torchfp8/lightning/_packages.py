"""Lightning comes as three packages, and each accepts only subclasses of its own plugin classes."""

from importlib import import_module
from importlib.util import find_spec


def mixed_precision_classes(*packages: str) -> tuple[type, ...]:
    """`MixedPrecision` from each of `packages` that is installed."""
    installed = (name for name in packages if find_spec(name.partition(".")[0]))
    return tuple(import_module(f"{name}.plugins").MixedPrecision for name in installed)


FABRIC_BASES = mixed_precision_classes("lightning.fabric", "lightning_fabric")
TRAINER_BASES = mixed_precision_classes("lightning.pytorch", "pytorch_lightning")

if not FABRIC_BASES:
    raise ModuleNotFoundError(
        "torchfp8.lightning needs Lightning. Run `pip install lightning`.", name="lightning"
    )
