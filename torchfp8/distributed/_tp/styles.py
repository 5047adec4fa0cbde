"""The stock tensor-parallel styles, with FP8 in place of their all-gathers."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from torchfp8._nn.linear import Converted
from torchfp8._state.site_state import states_of
from torchfp8._torch_compat import never_starts_a_graph, wrap_newest_pre_hook
from torchfp8.distributed._parallel_state import SCATTER_ATTRIBUTE, parallel_state
from torchfp8.distributed._tp.activations import gather_input, has_divided_tokens


class Float8ColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` that gathers a sequence-parallel input as FP8."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return _with_hook_kept_inline(super()._apply(module, device_mesh))

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Any, desired_input_layouts: Any, mod: Any, inputs: Any, device_mesh: Any
    ) -> Any:
        if input_layouts != desired_input_layouts:
            gathered = _gathered(inputs[0], device_mesh, input_layouts[0], mod, [mod])
            if gathered is not None:
                return gathered
        return ColwiseParallel._prepare_input_fn(
            input_layouts, desired_input_layouts, mod, inputs, device_mesh
        )


class Float8RowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` that gathers the gradient of a sequence-parallel output as FP8."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        # The layer scatters its own output, so that its backward sees the gradient still divided.
        layout = self.output_layouts[0]
        if isinstance(module, nn.Linear) and isinstance(layout, Shard):
            setattr(module, SCATTER_ATTRIBUTE, layout.dim)
            for state in states_of(module):
                parallel_state(state).scatter_dim = layout.dim
        return super()._apply(module, device_mesh)


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """`PrepareModuleInput` that gathers an input as FP8, once for all the layers that read it.

    Anything else in the module that reads the input gets its dequantized values.

    Args:
        fwd_config_submodule_fqn: The layer whose recipe quantizes the input. It is needed unless
            all of the module's linear layers have the same recipe.
        **arguments: Those of `PrepareModuleInput`.
    """

    def __init__(self, *, fwd_config_submodule_fqn: str | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.fwd_config_submodule_fqn = fwd_config_submodule_fqn
        self._layers: list[Any] = []
        self._named_layer: Any = None

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        layers = {
            name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)
        }
        # The hooks hold the style, and one style may be applied to many modules.
        bound, name = copy.copy(self), self.fwd_config_submodule_fqn
        bound._layers = list(layers.values())
        if name is None:
            _check_one_recipe(layers)
        elif name in layers:
            bound._named_layer = layers[name]
        else:
            raise ValueError(f"fwd_config_submodule_fqn is {name!r}. Use one of {list(layers)}.")
        return _with_hook_kept_inline(PrepareModuleInput._apply(bound, module, device_mesh))

    def _prepare_input_arg(
        self, input: Any, mesh: DeviceMesh, input_layout: Any, desired_layout: Any
    ) -> Any:
        layer = self._named_layer
        if layer is None and self._layers and all(hasattr(x, "_float8") for x in self._layers):
            layer = self._layers[0]
        if layer is not None and isinstance(desired_layout, Replicate):
            gathered = _gathered(input, mesh, input_layout, layer, self._layers)
            if gathered is not None:
                return gathered.to_local() if self.use_local_output else gathered
        return super()._prepare_input_arg(input, mesh, input_layout, desired_layout)


def _with_hook_kept_inline(module: nn.Module) -> nn.Module:
    """Has the newest pre-hook compile as part of its caller's graph, or else run eagerly.

    A graph that ended at the gather would expect the gradient to come as FP8 too.
    """

    def wrapped(hook: Callable[..., object]) -> Callable[..., object]:
        eager_hook = torch.compiler.disable(hook)

        @never_starts_a_graph
        def inline_or_eager(*arguments: object) -> object:
            return hook(*arguments) if torch.compiler.is_compiling() else eager_hook(*arguments)

        return inline_or_eager

    wrap_newest_pre_hook(module, wrapped)
    return module


def _check_one_recipe(layers: dict[str, nn.Linear]) -> None:
    converted = {name: x.recipe for name, x in layers.items() if isinstance(x, Converted)}
    fix = "Pass fwd_config_submodule_fqn to name the layer whose recipe quantizes the input."
    if any(recipe != next(iter(converted.values())) for recipe in converted.values()):
        recipes = {name: recipe.name for name, recipe in converted.items()}
        raise ValueError(f"the layers have different recipes: {recipes}. {fix}")
    if converted and (others := [name for name in layers if name not in converted]):
        warnings.warn(
            f"{others} are not converted, so the input is gathered in high precision. {fix}",
            stacklevel=2,
        )


def _gathered(
    x: Any, mesh: DeviceMesh, layout: Placement | None, layer: Any, readers: list[Any]
) -> DTensor | None:
    """`x` replicated for `layer`, as FP8 if its recipe allows. None defers to the stock style."""
    if not isinstance(layout, Shard) or not hasattr(layer, "_float8"):
        return None
    state = layer._float8
    recipe = state.recipe_in_effect()
    trains = torch.is_grad_enabled() and any(reader.weight.requires_grad for reader in readers)
    if recipe is None or recipe.output is None or (trains and recipe.grad_weight is None):
        return None
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, (layout,), run_check=False)
    if not (x.is_floating_point() and has_divided_tokens(x)):
        return None
    if all(x.shape[-1] != reader.in_features for reader in readers):
        return None
    amaxes = None
    if recipe.history is not None:
        amaxes = state.state_for(recipe.history, x.device).begin_step(recipe.history)
    return gather_input(x, recipe.text, trains, amaxes)
