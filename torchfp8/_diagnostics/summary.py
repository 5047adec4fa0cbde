"""Reports which of a model's matrix weights run in FP8."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchfp8._conversion import classes as _classes
from torchfp8._conversion.sites import (
    Layer,
    default_exclusion,
    linear_layers,
    obstacle,
    stored_weights,
    weight_shape,
)
from torchfp8._diagnostics.table import display_name, format_table
from torchfp8._native import _C
from torchfp8._nn.linear import Converted
from torchfp8._recipe import GEMM_NAMES, fp8_gemms
from torchfp8.distributed import _parallel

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
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    recipe: str | None = None
    routes: dict[str, str] = field(default_factory=dict)
    reason: str | None = None
    gather: str | None = None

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
    layers = {id(layer.module): layer for layer in linear_layers(model)}
    weights = {key: stored_weights(layer.module) for key, layer in layers.items()}
    listed = {id(weight) for parts in weights.values() for weight in parts}
    for prefix, module in model.named_modules():
        if id(module) in layers:
            yield _layer_record(layers[id(module)]), next(iter(weights[id(module)]), module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) not in listed and _is_matrix(module, name, parameter):
                listed.add(id(parameter))
                yield _parameter_record(module, name, parameter), parameter


def _layer_record(layer: Layer) -> LayerRecord:
    module, name = layer.module, layer.names[0]
    kind, shape = _classes.original_class(module).__name__, weight_shape(module)
    reason = obstacle(layer)
    if reason or not isinstance(module, Converted):
        reason = reason or default_exclusion(module, name) or "not selected for conversion"
        return LayerRecord(name, kind, shape, reason=reason)
    device = str(stored_weights(module)[0].device)
    routes = dict.fromkeys(GEMM_NAMES, HIGH_PRECISION)
    for gemm_name, gemm in fp8_gemms(module.recipe):
        routes[gemm_name] = _C.route(device, gemm.a.text, gemm.b.text)
    gather = _parallel.gather_note(module)
    return LayerRecord(name, kind, shape, module.recipe.name, routes, gather=gather)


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
    if isinstance(module, nn.MultiheadAttention):
        reason = "MultiheadAttention computes its projections itself"
    elif parameter.dim() == 3:
        reason = "3-D weights, such as those of experts, are not covered"
    else:
        reason = "it is a bare parameter, not a linear layer"
    kind = _classes.original_class(module).__name__
    return LayerRecord(name, kind, tuple(parameter.shape), reason=reason)


def _row(record: LayerRecord) -> tuple[str, ...]:
    routes = record.routes.items()
    notes = [f"skipped: {record.reason}"] if record.reason else []
    notes += [f"{gemm} in {route}" for gemm, route in routes if route == HIGH_PRECISION]
    if len(set(record.routes.values()) - {HIGH_PRECISION}) > 1:
        notes += [f"{gemm}: {route}" for gemm, route in routes if route != HIGH_PRECISION]
    if record.gather:
        notes.append(record.gather)
    return (
        display_name(record.name),
        record.kind,
        "x".join(map(str, record.shape)),
        record.recipe or "-",
        record.route or "-",
        "; ".join(notes),
    )
