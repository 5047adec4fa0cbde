"""What the Trainer's plugin and Fabric's share."""

import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules import module as registry

from torchfp8._conversion.scaling_state import load_scaling_state_dict, scaling_state_dict
from torchfp8._conversion.sites import converted_sites, sites
from torchfp8._convert import convert_to_float8
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._tensor.float8_tensor import DTYPES

STRATEGIES = "a single device, DDPStrategy or, to shard with FSDP2, ModelParallelStrategy"
DEEPSPEED_REFUSAL = f"torchfp8's plugins do not work with DeepSpeedStrategy. Use {STRATEGIES}."
PRECISION_NAMES = {torch.float32: "32", torch.bfloat16: "bf16", torch.float16: "16"}
# The arguments of Transformer Engine's DelayedScaling that `Recipe.delayed` lacks.
DEFAULT_ONLY_KEYS = {
    "fp8_dpa": (False, "attention stays in high precision"),
    "fp8_mha": (False, "attention stays in high precision"),
    "interval": (1, "scales move at every step"),
    "scaling_factor_compute_algo": (None, "only amax_compute_algo and margin choose the scale"),
}


class LossScaler(torch.amp.GradScaler):
    """A GradScaler that also unscales the fp16 gradients of fp16 weights."""

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)


class Float8Plugin:
    """Goes before Lightning's `MixedPrecision`, which is left to drive `scaler`."""

    def __init__(
        self,
        *,
        weights_dtype: torch.dtype,
        recipe: str | Recipe | Mapping[str, Any] | None = None,
        replace_layers: bool | None = None,
        fallback_compute_dtype: torch.dtype | None = None,
    ) -> None:
        compute_dtype = weights_dtype if fallback_compute_dtype is None else fallback_compute_dtype
        dtypes = {"weights_dtype": weights_dtype, "fallback_compute_dtype": compute_dtype}
        for name, dtype in dtypes.items():
            if dtype not in DTYPES:
                raise ValueError(f"{name} is {dtype!r}. Use one of {DTYPES}.")
        if replace_layers not in (None, True, False):
            raise TypeError(f"replace_layers is {replace_layers!r}. Pass True, False or None.")
        self.weights_dtype = weights_dtype
        self.recipe = _parse_recipe(recipe)
        self.replace_layers = replace_layers
        self.fallback_compute_dtype = compute_dtype
        self._recipe_was_given = recipe is not None
        self._models: list[weakref.ref[nn.Module]] = []

        mode = "true" if compute_dtype in (weights_dtype, torch.float32) else "mixed"
        self.precision = f"{PRECISION_NAMES[compute_dtype]}-{mode}"
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.scaler = None
        if (weights_dtype, compute_dtype) == (torch.bfloat16, torch.float16):
            warnings.warn(
                "The loss is not scaled, as torch cannot unscale bf16 gradients, so small ones "
                "may vanish in fp16. Use weights_dtype=torch.float32, or compute in bf16.",
                stacklevel=2,
            )
        elif torch.float16 in dtypes.values():
            self.scaler = LossScaler(self.device)

    def __str__(self) -> str:
        # A strategy that refuses a plugin, as FSDPStrategy does, quotes this in its error.
        return (
            f"{type(self).__name__} (give Float8Precision to a Trainer and FabricFloat8Precision "
            f"to Fabric, with {STRATEGIES})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Spawning launchers pickle the plugin, and each process then sets up its own model.
        return {**vars(self), "_models": []}

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Casts `module` in place, and converts it unless it already has an FP8 layer."""
        module.to(dtype=self.weights_dtype)
        if self.replace_layers is not False:
            self._replace_layers(module)
        states = (x for _, x in converted_sites(module) if x.replaced_recipe != self.recipe.name)
        others = {state.recipe for state in states} - {self.recipe}
        if others and self._recipe_was_given:
            warnings.warn(
                f"The model has layers that were converted with {sorted(r.name for r in others)}. "
                f"They keep that in place of the plugin's recipe, {self.recipe.name!r}.",
                stacklevel=2,
            )
        if not any(model is module for model in self._live_models()):
            self._models.append(weakref.ref(module))
        return module

    @contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.weights_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)

    @contextmanager
    def module_init_context(self) -> Iterator[None]:
        """With `replace_layers=True`, what is built inside is converted as the context ends."""
        with self.tensor_init_context(), ExitStack() as stack:
            built = stack.enter_context(_outermost_modules()) if self.replace_layers else {}
            yield
        for module in built.values():
            if sites(module):
                self._replace_layers(module)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.tensor_init_context(), ExitStack() as stack:
            if self.weights_dtype != torch.float32 or self.fallback_compute_dtype != torch.float32:
                for device in self._device_types():
                    # The cache would hand casts made under no_grad to code that needs gradients.
                    stack.enter_context(
                        torch.autocast(device, self.fallback_compute_dtype, cache_enabled=False)
                    )
            yield

    def convert_input(self, data: Any) -> Any:
        return _cast_floats(data, self.weights_dtype)

    def convert_output(self, data: Any) -> Any:
        return _cast_floats(data, torch.get_default_dtype())

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, and the delayed histories of each model in the order of set-up."""
        state: dict[str, Any] = {}
        if self.scaler is not None:
            state["scaler"] = self.scaler.state_dict()
        if models := self._delayed_models():
            state["scaling"] = [scaling_state_dict(model) for model in models]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, models = state_dict.get("scaling", []), self._delayed_models()
        # A run may go on under a recipe that has no use for histories.
        if saved and (models or self.recipe.history is not None):
            if len(saved) != len(models):
                raise ValueError(
                    f"the checkpoint has delayed histories for {len(saved)} model(s), and "
                    f"{len(models)} are set up. Set up the same models before loading."
                )
            for model, state in zip(models, saved, strict=True):
                load_scaling_state_dict(model, state)
        elif saved and not self._recipe_was_given:
            warnings.warn(
                "The saved run had delayed scaling, and this one goes on under 'tensorwise'. To "
                "repeat that run, pass the plugin its recipe, such as recipe='delayed'.",
                stacklevel=2,
            )
        if self.scaler is not None and "scaler" in state_dict:
            self.scaler.load_state_dict(state_dict["scaler"])

    def _replace_layers(self, module: nn.Module) -> None:
        if converted_sites(module):
            return
        with warnings.catch_warnings():
            # This user did not ask to fuse, and a norm that is left alone computes the same.
            warnings.filterwarnings("ignore", "fuse=True")
            convert_to_float8(module, self.recipe, fuse=True)

    def _live_models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def _delayed_models(self) -> list[nn.Module]:
        def is_delayed(model: nn.Module) -> bool:
            if converted := converted_sites(model):
                return any(state.recipe.history for _, state in converted)
            # Its layers stay in high precision, and keep any histories that a checkpoint has.
            return bool(self.recipe.history and self.replace_layers is not False and sites(model))

        return list(filter(is_delayed, self._live_models()))

    def _device_types(self) -> set[str]:
        # Lightning does not tell a plugin the accelerator, which may be the CPU beside a GPU.
        firsts = (next(model.parameters(), None) for model in self._live_models())
        return {self.device, *("cpu" for first in firsts if first is not None and first.is_cpu)}


def _parse_recipe(recipe: str | Recipe | Mapping[str, Any] | None) -> Recipe:
    if recipe is None:
        return Recipe.preset("tensorwise")
    if not isinstance(recipe, Mapping):
        return as_recipe(recipe)
    known = [*inspect.signature(Recipe.delayed).parameters, *DEFAULT_ONLY_KEYS]
    if unknown := [key for key in recipe if key not in known]:
        raise ValueError(f"recipe has the unknown keys {unknown}. The known ones are {known}.")
    arguments = dict(recipe)
    for key, (default, reason) in DEFAULT_ONLY_KEYS.items():
        if (value := arguments.pop(key, default)) != default:
            raise ValueError(f"recipe has {key}={value!r}, but {reason}. Leave it out.")
    return Recipe.delayed(**arguments)


def _cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(data, Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x)


@contextmanager
def _outermost_modules() -> Iterator[dict[int, nn.Module]]:
    """Ends up holding the modules that gained a parameter or a child, less those inside others.

    Replacing `torch.nn.Linear` instead would miss `from torch.nn import Linear` and subclasses.
    """
    found: dict[int, nn.Module] = {}

    def note(module: nn.Module, name: str, value: object) -> None:
        found[id(module)] = module

    with (
        registry.register_module_parameter_registration_hook(note),
        registry.register_module_module_registration_hook(note),
    ):
        yield found
    for module in list(found.values()):
        for inner in module.modules():
            if inner is not module:
                found.pop(id(inner), None)
