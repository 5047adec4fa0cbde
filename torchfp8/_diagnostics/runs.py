"""Tells which converted sites have run in FP8.

Eager calls and tracing both mark a site. Compiled code marks nothing, so a block that reuses the
graph of another is judged by that one.
"""

from collections.abc import Hashable, Sequence

from torch import nn

from torchfp8._conversion import classes
from torchfp8._conversion.sites import Site
from torchfp8._torch_compat import is_compiled


def have_run(model: nn.Module, sites: Sequence[Site]) -> dict[Site, bool]:
    """Leaves out the sites of which nothing is known, as all are before the model has run."""
    states = {site: state for site in sites if (state := site.state) is not None}
    if not any(state.ran or state.traced for state in states.values()):
        return {}
    traced = {_place(site) for site, state in states.items() if state.traced}
    ran = {site: state.ran or _place(site) in traced for site, state in states.items()}
    # With no trace to go by, these may have run in a graph of another model, or of another layer.
    compiled = [module for module in model.modules() if is_compiled(module)]
    unseen = set(compiled if traced else (inner for each in compiled for inner in each.modules()))
    return {site: each for site, each in ran.items() if each or site.module not in unseen}


def _place(site: Site) -> Hashable:
    """What two sites have in common where one graph serves both."""
    parents = frozenset((classes.original_class(parent), name) for parent, name in site.parents)
    return parents, site.parameter, site.shape
