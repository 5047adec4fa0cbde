"""The forward of a user's own experts, whose code calls torch's grouped GEMM."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchfp8._nn.grouped import Stack, project_groups
from torchfp8._nn.linear import Converted
from torchfp8._nn.projection import is_dtensor
from torchfp8._state.site_state import attribute_for
from torchfp8._torch_compat import GROUPED_MMS, base_of, shard_of, show_grouped_mm_to_modes


class RedirectedExpertsForward(Converted):
    """Runs a module's own forward, with the grouped GEMMs on its parameters computed in FP8."""

    def forward(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            show_grouped_mm_to_modes()
        with _RedirectGroupedMm(self):
            return super().forward(*args, **kwargs)


class _Origin(NamedTuple):
    """A tensor that has the values of a part of the parameter `name`."""

    tensor: Tensor
    name: str
    is_view: bool
    #: For a copy, the view of the parameter that it was made from, if directly.
    source: Tensor | None = None


_COPIES = (Tensor.to, Tensor.bfloat16, Tensor.half, Tensor.float, Tensor.type_as, Tensor.contiguous)


class _RedirectGroupedMm(TorchFunctionMode):
    """Code takes a weight's shard, casts it and transposes it before it multiplies, so this follows
    each parameter through those steps. That only decides which site a call belongs to: the product
    is always that of the tensors which the call gives.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.origins = [
            _Origin(shard_of(weight) if is_dtensor(weight) else weight, name, is_view=True)
            for name, weight in module._parameters.items()
            if weight is not None and weight.dim() >= 3
        ]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_grouped_mm = func is F.grouped_mm or func in GROUPED_MMS
        output = self._redirect(*args, **kwargs) if is_grouped_mm else None
        if output is not None:
            return output
        result = func(*args, **kwargs)
        given = args[0] if args and func in _COPIES else None
        if isinstance(given, Tensor) and isinstance(result, Tensor) and result is not given:
            self._follow_copy(given, result)
        return result

    def _follow_copy(self, given: Tensor, copy: Tensor) -> None:
        if (origin := self._origin_of(given)) is not None:
            self.origins.append(
                _Origin(copy, origin.name, False, given if origin.is_view else None)
            )

    def _origin_of(self, tensor: Tensor) -> _Origin | None:
        # A view of an inference tensor does not know its base.
        by_storage = not torch.compiler.is_compiling() and tensor.is_inference()
        for origin in self.origins:
            if base_of(origin.tensor) is base_of(tensor):
                return origin
            if by_storage and origin.tensor.untyped_storage() is tensor.untyped_storage():
                return origin
        return None

    def _redirect(
        self,
        input: object = None,
        mat2: object = None,
        offs: object = None,
        bias: object = None,
        out_dtype: object = None,
        **named: object,
    ) -> Tensor | None:
        """None for a call that is no projection by a site in FP8."""
        input, mat2 = named.get("mat_a", input), named.get("mat_b", mat2)
        if not (
            isinstance(input, Tensor) and isinstance(mat2, Tensor) and isinstance(offs, Tensor)
        ):
            return None
        is_plain = bias is None and out_dtype in (None, input.dtype)
        if not (is_plain and input.dim() == 2 and mat2.dim() == 3):
            return None
        if (origin := self._origin_of(mat2)) is None:
            return None
        state = getattr(self.module, attribute_for(origin.name), None)
        stack = Stack(state, mat2.mT, mat2 if origin.is_view else origin.source)
        return project_groups(stack, input, offs).to(input.dtype) if stack.recipe() else None
