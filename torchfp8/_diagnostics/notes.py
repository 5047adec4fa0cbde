"""What features add to the sites' rows of `summary`. To add a note, add a function to `NOTES`."""

from collections.abc import Callable, Iterable, Sequence

from torch import nn

from torchfp8._conversion import fused_loss, storing
from torchfp8._conversion.scaling_state import unused_histories
from torchfp8._conversion.sites import Site
from torchfp8._diagnostics.runs import have_run
from torchfp8._state.site_state import FEWEST_PAYING_ROWS

# Takes the model and all of its sites, converted or not, and gives a note for any of them.
Notes = Callable[[nn.Module, Sequence[Site]], Iterable[tuple[Site, str]]]


def _unused_history(model: nn.Module, sites: Sequence[Site]) -> Iterable[tuple[Site, str]]:
    return ((site, "keeps a loaded amax history") for site in sites if unused_histories(site))


def _fused_loss(model: nn.Module, sites: Sequence[Site]) -> Iterable[tuple[Site, str]]:
    heads, has_run = fused_loss.heads(model), any(have_run(model, sites).values())
    for site in sites:
        if heads.get(site.module) or (site.module in heads and not has_run):
            yield site, "fused with the loss"
        elif site.module in heads:
            yield site, "fuse_loss is on, but other code computed the loss, or none did"


def _replaced_recipe(model: nn.Module, sites: Sequence[Site]) -> Iterable[tuple[Site, str]]:
    for site in sites:
        if site.state is not None and (name := site.state.replaced_recipe):
            yield site, f"{site.state.recipe.name}, since the grouped GEMM cannot run {name}"


def _few_rows(model: nn.Module, sites: Sequence[Site]) -> Iterable[tuple[Site, str]]:
    for site in sites:
        if site.state and site.state.has_few_rows and storing.stored_weight(site) is None:
            yield (
                site,
                f"under {FEWEST_PAYING_ROWS} rows an expert: slower, unless casts are reused",
            )


def _stochastic(model: nn.Module, sites: Sequence[Site]) -> Iterable[tuple[Site, str]]:
    for site in sites:
        if site.state and site.state.is_stochastic and storing.stored_weight(site) is None:
            yield site, "rounded stochastically, since its values lie near FP8's"


NOTES: list[Notes] = [
    _replaced_recipe,
    _few_rows,
    _fused_loss,
    _unused_history,
    storing.notes,
    _stochastic,
]


def notes_by_site(model: nn.Module, sites: Sequence[Site]) -> dict[Site, list[str]]:
    found: dict[Site, list[str]] = {site: [] for site in sites}
    for notes in NOTES:
        for site, note in notes(model, sites):
            found[site].append(note)
    return found
