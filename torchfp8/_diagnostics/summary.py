"""Reports which of a model's matrix weights run in FP8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from torchfp8._conversion import classes, storing
from torchfp8._conversion.coverage import bare_matrices, bare_matrix_reason
from torchfp8._conversion.roles import Role
from torchfp8._conversion.selection import default_exclusion, obstacle
from torchfp8._conversion.sites import Site, sites
from torchfp8._diagnostics.fused import FusionRecord, fusion_lines, fusion_records, sharing_parents
from torchfp8._diagnostics.notes import notes_by_site
from torchfp8._diagnostics.runs import have_run
from torchfp8._diagnostics.table import display_name, format_table, grouped, some_names
from torchfp8._native import _C
from torchfp8._recipe import GEMM_NAMES, Gemm, fp8_gemms

HIGH_PRECISION = "high precision"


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
        ran: Whether it has run in FP8. None if it is not converted, or the model has not run.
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
    ran: bool | None = None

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
    """A record for each layer. Printed, like layers share a row. Counts are of weight elements."""

    records: tuple[LayerRecord, ...]
    fp8_weights: int
    matrix_weights: int
    #: The family table's modules, and under `fuse=True` each norm and MLP.
    fusions: tuple[FusionRecord, ...] = ()

    @property
    def fp8_share(self) -> float:
        return self.fp8_weights / self.matrix_weights if self.matrix_weights else 0.0

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self.records[index]

    def __repr__(self) -> str:
        header = ("layer", "kind", "shape", "recipe", "route", "note")
        lines = [format_table(header, grouped(map(_row, self))), *fusion_lines(self.fusions)]
        if idle := [record.name for record in self if record.converted and record.ran is False]:
            lines.append(f"Converted, but never ran in FP8: {some_names(idle)}")
        has_run = any(record.ran for record in self)
        lines.append(
            f"{sum(record.converted for record in self)} of {len(self)} converted; "
            f"{self.fp8_share:.1%} of {self.matrix_weights:,} matrix weights "
            f"{'ran in' if has_run else 'in'} FP8"
        )
        return "\n".join(lines)


def summary(model: nn.Module) -> Summary:
    """Each layer's shape, recipe and route, or the reason why it is skipped.

    Once the model has run, `fp8_share` counts only the layers that ran in FP8.

    Example:
        torchfp8.convert_to_float8(model)(batch)
        print(torchfp8.summary(model))
        assert torchfp8.summary(model).fp8_share > 0.8
    """
    found = sites(model)
    entries = _entries(model, found)
    fuse = {site.state.fuse for site in found if site.state} - {False}
    # A shared weight counts once, and as FP8 only if all of its layers are.
    sizes = {id(weight): math.prod(record.shape) for record, weight in entries}
    uncovered = {
        id(weight) for record, weight in entries if not record.route or record.ran is False
    }
    return Summary(
        tuple(record for record, _ in entries),
        fp8_weights=sum(size for key, size in sizes.items() if key not in uncovered),
        matrix_weights=sum(sizes.values()),
        fusions=tuple(fusion_records(model, True in fuse)) if fuse else (),
    )


def _entries(model: nn.Module, found: list[Site]) -> list[tuple[LayerRecord, object]]:
    """Each record in the model's order, with the object that identifies its weight."""
    by_module: dict[nn.Module, list[tuple[LayerRecord, object]]] = {x: [] for x in model.modules()}
    notes, ran = notes_by_site(model, found), have_run(model, found)
    parents = sharing_parents(model)
    for site in found:
        record = _site_record(site, parents.get(site.module))
        record = replace(record, notes=tuple(notes[site]), ran=ran.get(site))
        by_module[site.module].append((record, next(iter(site.stored_weights()), site.module)))
    for module, name, parameter in bare_matrices(model, found):
        kind, reason = classes.original_class(module).__name__, bare_matrix_reason(parameter)
        record = LayerRecord(name, kind, tuple(parameter.shape), reason=reason)
        by_module[module].append((record, parameter))
    return [entry for own in by_module.values() for entry in own]


def _site_record(site: Site, sharing_parent: str | None) -> LayerRecord:
    kind, state, reason = classes.original_class(site.module).__name__, site.state, obstacle(site)
    if reason or state is None:
        reason = reason or default_exclusion(site) or site.declined or "not selected for conversion"
        return LayerRecord(site.name, kind, site.shape, reason=reason)
    device = str(site.stored_weights()[0].device)
    routes = dict.fromkeys(GEMM_NAMES, HIGH_PRECISION)
    for gemm_name, gemm in fp8_gemms(state.recipe):
        routes[gemm_name] = _route(site, device, gemm_name, gemm)
    return LayerRecord(
        site.name,
        kind,
        site.shape,
        state.recipe.name,
        routes,
        gather=state.parallel.gather_note(),
        shares_in=sharing_parent,
    )


def _route(site: Site, device: str, gemm_name: str, gemm: Gemm) -> str:
    if site.role is not Role.EXPERT:
        return _C.route(device, gemm.a.text, storing.weight_scaling(site, gemm_name, gemm).text)
    groups, outputs, inputs = site.shape[0], math.prod(site.shape[1:-1]), site.shape[-1]
    depth = {"output": inputs, "grad_input": outputs}.get(gemm_name, 0)
    return _C.grouped_route(device, gemm.a.text, gemm.b.text, groups, depth)


def _row(record: LayerRecord) -> tuple[str, ...]:
    routes = record.routes.items()
    notes = [f"skipped: {record.reason}"] if record.reason else []
    notes += [f"{gemm} in {route}" for gemm, route in routes if route == HIGH_PRECISION]
    if len(set(record.routes.values()) - {HIGH_PRECISION}) > 1:
        notes += [f"{gemm}: {route}" for gemm, route in routes if route != HIGH_PRECISION]
    if record.converted and record.ran is False:
        notes.append("never ran in FP8")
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
