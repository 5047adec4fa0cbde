"""Reports which of a model's matrix weights run in FP8."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from torchfp8._conversion import classes, sharing
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import Site, sites
from torchfp8._diagnostics.notes import notes_by_site
from torchfp8._diagnostics.table import display_name, format_table
from torchfp8._native import _C
from torchfp8._recipe import GEMM_NAMES, fp8_gemms

HIGH_PRECISION = "high precision"
# Their weights have two or three dimensions but enter no linear layer's GEMM.
NOT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.ConvTranspose1d, nn.LayerNorm)


@dataclass(frozen=True)
class LayerRecord:
    """One linear layer, or one matrix weight outside of any.

    Attributes:
        kind: The name of the module's original class.
        shape: [out_features, in_features] for a layer, else the parameter's shape.
        recipe: The recipe's name, or None if skipped.
        routes: For each of the three GEMMs, its route or "high precision".
        reason: Why it was skipped, or None if converted.
        gather: How FSDP2 gathers the weight, under `fsdp_all_gather=True`.
        shares_in: The class within whose forward it shares casts with other layers, or None.
        notes: What else there is to know about how it runs.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    recipe: str | None = None
    routes: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    gather: str | None = None
    shares_in: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def converted(self) -> bool:
        return self.reason is None

    @property
    def route(self) -> str | None:
        """The distinct routes of the FP8 GEMMs, or None if there is no such GEMM."""
        routes = (route for route in self.routes.values() if route != HIGH_PRECISION)
        return ", ".join(dict.fromkeys(routes)) or None


@dataclass(frozen=True, repr=False)
class Summary(Sequence[LayerRecord]):
    """A sequence of records that prints as a table. The counts are of weight elements."""

    records: tuple[LayerRecord, ...]
    fp8_weights: int
    matrix_weights: int

    @property
    def fp8_share(self) -> float:
        return self.fp8_weights / self.matrix_weights if self.matrix_weights else 0.0

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self.records[index]

    def __repr__(self) -> str:
        table = format_table(("layer", "kind", "shape", "recipe", "route", "note"), map(_row, self))
        return (
            f"{table}\n{sum(record.converted for record in self)} of {len(self)} converted; "
            f"{self.fp8_share:.1%} of {self.matrix_weights:,} matrix weights in FP8"
        )


def summary(model: nn.Module) -> Summary:
    """Each layer's shape, recipe and route, or the reason why it is skipped.

    Print the result, iterate over its records, or read its `fp8_share`.
    """
    entries = list(_entries(model))
    # A shared weight counts once, and as FP8 only if all of its layers are.
    sizes = {id(weight): math.prod(record.shape) for record, weight in entries}
    uncovered = {id(weight) for record, weight in entries if record.route is None}
    return Summary(
        tuple(record for record, _ in entries),
        fp8_weights=sum(size for key, size in sizes.items() if key not in uncovered),
        matrix_weights=sum(sizes.values()),
    )


def _entries(model: nn.Module) -> Iterator[tuple[LayerRecord, object]]:
    """Each record in the model's order, with the object that identifies its weight."""
    by_module: dict[int, list[Site]] = {}
    notes = notes_by_site(model, sites(model))
    for site in notes:
        by_module.setdefault(id(site.module), []).append(site)
    listed = {id(x) for own in by_module.values() for site in own for x in site.stored_weights()}
    sharing_parents = sharing.sharing_parents(model)
    for prefix, module in model.named_modules():
        for site in by_module.get(id(module), ()):
            record = _site_record(site, sharing_parents.get(id(module)))
            record = replace(record, notes=tuple(notes[site]))
            yield record, next(iter(site.stored_weights()), module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) not in listed and _is_matrix(module, name, parameter):
                listed.add(id(parameter))
                yield _parameter_record(module, name, parameter), parameter


def _site_record(site: Site, sharing_parent: str | None) -> LayerRecord:
    kind, state, reason = classes.original_class(site.module).__name__, site.state, obstacle(site)
    if reason or state is None:
        reason = reason or default_exclusion(site) or "not selected for conversion"
        return LayerRecord(site.name, kind, site.shape, reason=reason)
    device = str(site.stored_weights()[0].device)
    routes = dict.fromkeys(GEMM_NAMES, HIGH_PRECISION)
    for gemm_name, gemm in fp8_gemms(state.recipe):
        routes[gemm_name] = _C.route(device, gemm.a.text, gemm.b.text)
    return LayerRecord(
        site.name,
        kind,
        site.shape,
        state.recipe.name,
        routes,
        gather=state.parallel.gather_note(),
        shares_in=sharing_parent,
    )


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    own_name = name.rpartition(".")[2]
    return (
        not isinstance(module, NOT_MATRICES)
        and not nn.parameter.is_lazy(parameter)
        and parameter.dim() in (2, 3)
        and min(parameter.shape[-2:]) > 1
        and not any(word in own_name for word in ("emb", "bias", "token", "pos_"))
    )


def _parameter_record(module: nn.Module, name: str, parameter: Tensor) -> LayerRecord:
    if parameter.dim() == 3:
        reason = "3-D weights, such as those of experts, are not covered"
    else:
        reason = "it is a bare parameter, not a linear layer"
    kind = classes.original_class(module).__name__
    return LayerRecord(name, kind, tuple(parameter.shape), reason=reason)


def _row(record: LayerRecord) -> tuple[str, ...]:
    routes = record.routes.items()
    notes = [f"skipped: {record.reason}"] if record.reason else []
    notes += [f"{gemm} in {route}" for gemm, route in routes if route == HIGH_PRECISION]
    if len(set(record.routes.values()) - {HIGH_PRECISION}) > 1:
        notes += [f"{gemm}: {route}" for gemm, route in routes if route != HIGH_PRECISION]
    if record.gather:
        notes.append(record.gather)
    if record.shares_in:
        notes.append(f"shares casts in {record.shares_in}")
    return (
        display_name(record.name),
        record.kind,
        "x".join(map(str, record.shape)),
        record.recipe or "-",
        record.route or "-",
        "; ".join([*notes, *record.notes]),
    )
