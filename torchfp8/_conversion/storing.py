"""Keeps frozen weights as FP8 alone, and gives them back."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from torchfp8._conversion.sites import Site
from torchfp8._nn.projection import is_dtensor
from torchfp8._nn.stored import replace_frozen
from torchfp8._recipe import Gemm, Recipe
from torchfp8._scaling import Scaling, is_mx
from torchfp8._tensor import stored as stored_tensors
from torchfp8._tensor.float8_tensor import Float8Tensor
from torchfp8._tensor.form import Form
from torchfp8._tensor.wrapper import values_of
from torchfp8._torch_compat import is_fsdp_managed

#: Where a model keeps its checkpoint's tensors that transformers built nothing for.
UNBUILT = "_float8_unbuilt"
#: Where a model that `hf.load` made keeps its directory, and whether its code was trusted.
ORIGIN = "_float8_origin"


def stored_weight(site: Site) -> Float8Tensor | None:
    return stored_tensors.stored_in(site.module._parameters.get(site.parameter))


def plan(
    model: nn.Module, recipes: Mapping[Site, Recipe], heads: Container[object], warnings: list[str]
) -> dict[Site, str | None]:
    """Why each site cannot be stored under its recipe, or None. `heads` are fused with a loss."""
    others = _OtherUses(model, heads)
    reasons = {
        site: None if stored_weight(site) is not None else _obstacle(site, recipe.output, others)
        for site, recipe in recipes.items()
    }
    if reasons and all(reasons.values()):
        warnings.append(
            "store_frozen=True stored no weight. Freeze them first, with PEFT or "
            "model.requires_grad_(False). print(torchfp8.summary(model)) gives the reasons."
        )
    return reasons


def check_memory(to_store: Mapping[Site, Recipe], to_restore: Sequence[Site]) -> None:
    """Takes the memory that these will need, so that it runs out before anything has changed."""
    if to_store:  # Each frees more than it keeps, so the largest needs the most.
        largest = max(to_store, key=lambda site: math.prod(site.shape))
        _as_stored(largest, to_store[largest])
    stored = [x for site in to_restore if (x := stored_weight(site)) is not None]
    growth = [x.rowwise_data.new_empty(x.nbytes - x.numel()) for x in stored]
    del growth


def store(site: Site, obstacle: str | None) -> None:
    """Frees the original, so that one weight at a time is held twice. Or it notes the obstacle."""
    assert site.state is not None
    site.state.why_not_stored = obstacle
    if obstacle is None and (stored := _as_stored(site, site.state.recipe)) is not None:
        replace_frozen(site.module, site.parameter, stored)


def _as_stored(site: Site, recipe: Recipe) -> Float8Tensor | None:
    """None for a weight that is stored as it should be."""
    if (stored := stored_weight(site)) is not None:
        return stored_tensors.stored_again(stored) if stored.is_written else None
    assert recipe.output is not None
    weight = site.module.get_parameter(site.parameter)
    return stored_tensors.store(weight, Form(recipe.output.b, site.shape, site.transposed))


def check_restorable(site: Site) -> None:
    if stored_weight(site) is not None and is_fsdp_managed(site.module):
        raise ValueError(
            f"{site.name or 'the layer'} is stored in FP8 and sharded, and FSDP2 cannot change "
            "what it gathers. Load this model's state_dict() into one that is not stored."
        )


def restore(site: Site) -> None:
    assert site.state is not None
    site.state.why_not_stored = None
    if (stored := stored_weight(site)) is not None:
        replace_frozen(site.module, site.parameter, stored.in_high_precision())


def restore_unbuilt(model: nn.Module) -> None:
    for module in model.modules():
        if unbuilt := vars(module).get(UNBUILT):
            vars(module)[UNBUILT] = {key: values_of(x) for key, x in unbuilt.items()}


def weight_scaling(site: Site, gemm_name: str, gemm: Gemm) -> Scaling:
    """That of the GEMM's second operand. A stored weight keeps its own under any recipe."""
    stored = stored_weight(site)
    if stored is None or gemm_name == "grad_weight":
        return gemm.b
    scaling = stored.form.scaling
    folds_into_gradient = gemm_name == "grad_input" and scaling.tile == (1, 0)
    return Scaling(scaling.dtype, (0, 0), "pow2") if folds_into_gradient else scaling


def notes(model: nn.Module, sites: Sequence[Site]) -> Iterator[tuple[Site, str]]:
    for site in sites:
        if (stored := stored_weight(site)) is not None:
            since = ", but changed since, and multiplied in high precision" * stored.is_written
            yield site, f"stored as {stored.form.scaling.text}{since}"
        elif site.state is not None and site.state.why_not_stored is not None:
            yield site, f"not stored: {site.state.why_not_stored}"


class _OtherUses:
    """Finds what in a model uses a weight besides its layer."""

    def __init__(self, model: nn.Module, fused_heads: Container[object]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._fused_heads = fused_heads
        # By names alone, so that this keeps no weight alive.
        self._holders: dict[int, list[tuple[str, str]]] = defaultdict(list)
        for prefix, module in model.named_modules():
            held = module._parameters | module._buffers | vars(module)
            for name, tensor in held.items():
                if isinstance(tensor, Tensor):
                    self._holders[_memory_of(tensor)].append((prefix, name))

    def of(self, site: Site, weight: Tensor) -> str | None:
        for prefix, name in self._holders[_memory_of(weight)]:
            if self._modules[prefix] is not site.module or name != site.parameter:
                return f"it is tied to {'.'.join(filter(None, (prefix, name)))}"
        if site.module in self._fused_heads:
            return "the fused loss centres it in high precision"
        if site.parameter == "in_proj_weight":
            return "attention multiplies by slices of it"
        return None


def _memory_of(tensor: Tensor) -> int:
    """Equal for tensors that start at one address, as a parameter and its transpose do."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (is_plain and tensor.data_ptr()) or id(tensor)


def _obstacle(site: Site, gemm: Gemm | None, others: _OtherUses) -> str | None:
    weight = site.module._parameters.get(site.parameter)
    if weight is None:
        return "it is computed from other tensors"
    if weight.requires_grad:
        return "it needs a gradient"
    if is_dtensor(weight) or is_fsdp_managed(site.module):
        return "it is already sharded; store it before fully_shard"
    if type(weight) is not nn.Parameter:
        return f"it is a {type(weight).__name__}"
    if weight.is_meta and hasattr(site.module, "_hf_hook"):
        return "it is offloaded"
    if gemm is None:
        return "the recipe multiplies by it in high precision"
    rows, columns = gemm.b.tile
    if rows == 1 and columns and not is_mx(gemm.b):
        return f"tiles of 1x{columns} cannot serve the input's gradient"
    if rows > 1 and weight.dim() > 2 and site.shape[-2] % rows:
        return f"tiles of {rows} rows would span two of its matrices"
    if reason := others.of(site, weight):
        return reason
    if not weight.is_meta and not all(x.isfinite() for x in weight.aminmax()):
        return "it is not finite"
    return None
