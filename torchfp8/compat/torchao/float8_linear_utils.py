"""torchao's conversion, and its choices of layers."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

import torchfp8
from torchfp8._conversion.selection import Filter
from torchfp8._conversion.sites import converted_sites
from torchfp8._convert import Model
from torchfp8.compat.torchao.config import (
    Float8LinearConfig,
    Float8LinearRecipeName,
    checked,
    recipe_of,
)

_ANY = float("inf")
# torchao 0.18 leaves out a weight whose [out_features, in_features] fit within any of these.
_TOO_SMALL: dict[str, list[tuple[float, float]]] = {
    "tensorwise": [(1024, 4096)],
    "rowwise": [(2048, _ANY), (_ANY, 1024), (4096, 2048)],
}


def convert_to_float8_training(
    module: Model,
    *,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
    config: Float8LinearConfig | None = None,
) -> Model:
    """`convert_to_float8` with torchao's choice of layers: every `nn.Linear` the filter passes.

    Example:
        config = Float8LinearConfig.from_recipe_name("rowwise")
        convert_to_float8_training(model, config=config, module_filter_fn=is_not_the_head)
        model(batch).loss.backward()
    """
    config = checked(config)

    def is_chosen(layer: nn.Module, name: str) -> bool:
        # MultiheadAttention never calls this class of layer, so under torchao it is not FP8.
        if type(layer).__name__.endswith("NonDynamicallyQuantizableLinear"):
            return False
        return isinstance(layer, nn.Linear) and (
            module_filter_fn is None or module_filter_fn(layer, name)
        )

    return torchfp8.convert_to_float8(
        module,
        recipe_of(config),
        filter_fn=is_chosen,
        fsdp_all_gather=config.enable_fsdp_float8_all_gather,
        experts=None if converted_sites(module) else False,  # A later call's filter leaves them.
    )


def _auto_filter_for_recipe(
    recipe: Float8LinearRecipeName | str, filter_fqns: Sequence[str]
) -> Filter:
    """A filter with torchao's bounds on size. It also rejects names that hold any of `filter_fqns`.

    Example:
        config = Float8LinearConfig.from_recipe_name("rowwise")
        is_chosen = _auto_filter_for_recipe("rowwise", filter_fqns=["output"])
        convert_to_float8_training(model, config=config, module_filter_fn=is_chosen)
    """
    name = Float8LinearRecipeName(getattr(recipe, "value", recipe)).value
    if name not in _TOO_SMALL:
        raise NotImplementedError(
            f"torchao has no bounds for {name}. Use filter_fn=torchfp8.large_enough."
        )
    return partial(_passes, name, [filter_fqns] if isinstance(filter_fqns, str) else filter_fqns)


def _passes(recipe: str, filter_fqns: Sequence[str], mod: nn.Module, fqn: str) -> bool:
    if not isinstance(mod, nn.Linear) or any(part in fqn for part in filter_fqns):
        return False
    rows, columns = mod.out_features, mod.in_features
    is_small = any(rows <= most[0] and columns <= most[1] for most in _TOO_SMALL[recipe])
    return rows % 16 == columns % 16 == 0 and not is_small
