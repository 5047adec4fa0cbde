"""The FP8 linear layer, and the forwards of the other layers that convert."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules import linear
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from torchfp8._nn.nested import project_nested
from torchfp8._nn.projection import is_dtensor, project
from torchfp8._nn.stored import StoresWeights
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._state.site_state import SiteState, attribute_for, states_of
from torchfp8._torch_compat import FSDP_MARK

# How a subclass may cast its weight on the way to `F.linear`, or make one matrix of a stack.
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16)
_RESHAPES = (Tensor.flatten, Tensor.view, Tensor.reshape, torch.flatten, torch.reshape)
# None if it was patched before this import.
_TORCH_FORWARD = (
    nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(linear) else None
)
#: For a wrapper that is given only parameters to find their modules.
CONVERTED_MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_linear_patched() -> bool:
    return nn.Linear.forward is not _TORCH_FORWARD


class Converted(StoresWeights):
    """What all modules with converted sites share."""

    @property
    def recipe(self) -> Recipe:
        return states_of(self)[0].recipe

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def __setattr__(self, name: str, value: Any) -> None:
        is_torchaos = isinstance(value, Tensor) and type(value).__module__.startswith("torchao.")
        if is_torchaos and attribute_for(name) in vars(self):
            raise TypeError(
                f"an FP8 training layer cannot take a {type(value).__name__} as its {name}. "
                "Call torchfp8.convert_from_float8(model) first, and then torchao's quantize_."
            )
        # This is how FSDP2 shards a weight.
        if is_dtensor(value) and (state := vars(self).get(attribute_for(name))) is not None:
            state.parallel.on_new_weight(self, value)
        super().__setattr__(name, value)
        if name == FSDP_MARK:
            for state in states_of(self):
                state.parallel.on_sharded(self)
        elif isinstance(value, SiteState):
            CONVERTED_MODULES.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        CONVERTED_MODULES.add(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if (parameter := next(self.parameters(), None)) is not None:
            for state in states_of(self):
                state.move_to(parameter.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # Whatever the keys are: an adapter or an earlier layer changes this one's inputs too.
        for state in states_of(self):
            state.notice_loaded_weights()
        super()._load_from_state_dict(*args, **kwargs)
        for name, weight in self._parameters.items():
            if (own := vars(self).get(attribute_for(name))) is not None:
                own.notice_weight(weight)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "TorchScript cannot compile an FP8 layer. Call torchfp8.convert_from_float8(model) "
            "first, or use torch.export, which keeps FP8."
        )

    def _float8_project(
        self, state: SiteState, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if isinstance(input, Proxy) or isinstance(weight, Proxy):
            raise TypeError(
                "torch.fx cannot trace an FP8 layer. Call torchfp8.convert_from_float8(model) "
                "first and convert the traced module, or use torch.export, which keeps FP8."
            )
        if input.is_nested:
            return project_nested(lambda tokens: project(state, tokens, weight, bias), input)
        return project(state, input, weight, bias)


class ConvertedLinear(Converted):
    """A module whose one site is its `weight`."""

    _float8: SiteState
    weight: Tensor
    bias: Any

    @property
    def recipe(self) -> Recipe:
        return self._float8.recipe

    def _float8_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._float8_project(self._float8, input, weight, bias)


class Float8Linear(ConvertedLinear, nn.Linear):
    """An `nn.Linear` whose GEMMs run in FP8. Its parameters stay in high precision.

    Example:
        layer = torchfp8.Float8Linear(4096, 4096, bias=False, recipe="rowwise")
        output = layer(torch.randn(8, 4096))
        output.sum().backward()
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._float8 = SiteState(as_recipe(recipe), self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        if is_linear_patched():
            return _call_patch(self, input)
        return self._float8_linear(input, self.weight, self.bias)


def _call_patch(layer: Float8Linear, input: Tensor) -> Tensor:
    with parametrize.cached(), _RedirectLinear(layer) as mode:
        output = nn.Linear.forward(layer, input)
    if not (torch.compiler.is_compiling() or mode.has_redirected):
        warnings.warn(
            "torchfp8: nn.Linear.forward is patched with code that does not give its weight to "
            "F.linear, so linear layers run in high precision.",
            stacklevel=1,
        )
    return output


class FalconForward(Float8Linear):
    """Falcon adds its bias after the product, so under autocast an fp32 bias widens the output."""

    def forward(self, input: Tensor) -> Tensor:
        output = self._float8_linear(input, self.weight)
        return output if self.bias is None else output + self.bias


class Conv1DForward(ConvertedLinear):
    """Hugging Face's Conv1D is a linear layer whose weight is [in_features, out_features]."""

    def forward(self, x: Tensor) -> Tensor:
        return self._float8_linear(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, recipe={self.recipe.name})"


class TitanForward(ConvertedLinear):
    """torchtitan's Linear keeps its collectives in `forward`, and its GEMM in this method."""

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.flatten()
        return self._float8_linear(input, weight.flatten(0, -2), bias)


class RedirectedForward(ConvertedLinear):
    """Runs a subclass's own forward, with `F.linear` on its weight in FP8, cast or flattened."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _RedirectLinear(self):
            return super().forward(*args, **kwargs)


class _RedirectLinear(TorchFunctionMode):
    def __init__(self, layer: ConvertedLinear) -> None:
        super().__init__()
        self.layer, self.has_redirected = layer, False
        self.forms: list[Tensor] = []

    def is_weight(self, x: object) -> bool:
        return x is self.layer.weight or any(x is form for form in self.forms)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and self.is_weight(args[1] if args[1:] else kwargs["weight"]):
            self.has_redirected = True
            return self.layer._float8_linear(*args, **kwargs)
        result = func(*args, **kwargs)
        is_form = func in _CASTS + _RESHAPES and args and self.is_weight(args[0])
        if is_form and isinstance(result, Tensor) and result.shape[-1:] == args[0].shape[-1:]:
            self.forms.append(result)
        return result
