"""Reports which norms and MLPs `fuse=True` fused, and why it left the others."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from torchfp8._conversion import classes
from torchfp8._conversion.fusion.forwards import Fused, why_not_fused
from torchfp8._diagnostics.table import display_name
from torchfp8._nn.experts import GatedExperts

# Fusion goes by arithmetic. These are the names of classes that a user would expect it to take.
_EXPECTED = re.compile(r"(layer|rms)norm|mlp$|swiglu|feedforward$", re.IGNORECASE)


@dataclass(frozen=True)
class FusionRecord:
    """One norm or MLP.

    Attributes:
        kind: The name of the module's original class.
        reason: Why it runs its own code, or None if it is fused.
    """

    name: str
    kind: str
    reason: str | None


def fusion_records(model: nn.Module) -> Iterator[FusionRecord]:
    for name, module in model.named_modules():
        kind = classes.original_class(module).__name__
        if isinstance(module, (Fused, GatedExperts)) or _EXPECTED.search(kind):
            yield FusionRecord(name, kind, why_not_fused(module))


def fusion_lines(records: Sequence[FusionRecord]) -> Iterator[str]:
    """One for each class and outcome."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for record in records:
        groups.setdefault((record.kind, record.reason), []).append(record.name)
    for (kind, reason), names in groups.items():
        which = f"{len(names)} {kind}, such as {display_name(names[0])}"
        yield f"Fused: {which}" if reason is None else f"Not fused: {which}: {reason}"
