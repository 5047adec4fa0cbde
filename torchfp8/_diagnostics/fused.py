"""Reports which modules are fused, and why the others are not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from torchfp8._conversion import classes, families, sharing
from torchfp8._conversion.fusion.swap import Fused, layers_on_one_input, why_not_fused
from torchfp8._diagnostics.table import display_name
from torchfp8._nn.block import recipe_of
from torchfp8._nn.experts import GatedExperts
from torchfp8._nn.stand_in import base_of_adapter

# Fusion goes by arithmetic. These are the names of classes that a user would expect it to take.
_EXPECTED = re.compile(r"(layer|rms)norm|mlp$|swiglu|feedforward$", re.IGNORECASE)


@dataclass(frozen=True)
class FusionRecord:
    """One decoder layer, attention, MLP or norm.

    Attributes:
        kind: The name of the module's original class.
        reason: Why it runs its own code, or None if it is fused.
    """

    name: str
    kind: str
    reason: str | None


def fusion_records(model: nn.Module, traces: bool) -> Iterator[FusionRecord]:
    for name, module in model.named_modules():
        cls = classes.original_class(module)
        is_expected = families.pattern_of(cls) or (traces and _EXPECTED.search(cls.__name__))
        if is_expected or isinstance(module, (Fused, GatedExperts)):
            yield FusionRecord(name, cls.__name__, why_not_fused(module))


def sharing_parents(model: nn.Module) -> dict[nn.Module, str]:
    """For each layer that would now share its input's cast, the class in whose forward it would."""
    parents: dict[nn.Module, str] = {}
    for module in model.modules():
        layers = [base_of_adapter(layer) for layer in sharing.layers_that_share(module)]
        layers = [x for x in layers if (recipe := recipe_of(x)) and recipe.history is None]
        if isinstance(module, Fused) and why_not_fused(module) is None:
            layers = list(filter(recipe_of, layers_on_one_input(module)))
        if len(layers) > 1:
            parents |= dict.fromkeys(layers, classes.original_class(module).__name__)
    return parents


def fusion_lines(records: Sequence[FusionRecord]) -> Iterator[str]:
    """One for each class and outcome."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for record in records:
        groups.setdefault((record.kind, record.reason), []).append(record.name)
    for (kind, reason), names in groups.items():
        which = f"{len(names)} {kind}, such as {display_name(names[0])}"
        yield f"Fused: {which}" if reason is None else f"Not fused: {which}: {reason}"
