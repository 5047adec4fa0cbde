"""`nn.MultiheadAttention` with its projections in FP8. The attention between them is torch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfp8._nn.linear import Converted, ConvertedLinear
from torchfp8._recipe import Recipe
from torchfp8._state.autocast import current_setting
from torchfp8._state.site_state import attribute_for, states_of

PACKED, SEPARATE = "in_proj_weight", ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttentionForward(Converted):
    """Any of its sites, and its `out_proj`, may be left in high precision."""

    out_proj: Any
    num_heads: int
    dropout: float

    @property
    def recipe(self) -> Recipe:
        return (*states_of(self), *states_of(self.out_proj))[0].recipe

    def extra_repr(self) -> str:
        return f"recipe={self.recipe.name}" if states_of(self) else ""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if (setting := current_setting()) is not None and not setting.enabled:
            options = (need_weights, attn_mask, average_attn_weights, is_causal)
            return super().forward(query, key, value, key_padding_mask, *options)
        is_self = query is key and key is value
        if query.is_nested and is_self and key_padding_mask is None and attn_mask is None:
            return _attend_nested(self, query, need_weights, average_attn_weights)
        _check_inputs(query, key, value, attn_mask, is_causal)
        is_batched = query.dim() == 3
        batch_first = self.batch_first and is_batched

        def as_heads(x: Tensor) -> Tensor:  # [batch, heads, tokens, head_dim]
            x = x.unflatten(-1, (self.num_heads, -1))
            if not is_batched:
                return x.transpose(0, 1)[None]
            return x.transpose(1, 2) if batch_first else x.permute(1, 2, 0, 3)

        q, k, v = map(as_heads, _project_inputs(self, query, key, value))
        # As in torch, the hint replaces the mask only where nothing else needs one.
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = _merged_mask(q, k, None if is_causal else attn_mask, key_padding_mask, is_batched)
        k, v, mask = _with_added_keys(self, k, v, mask)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)

        # torch's result has its tokens outermost in memory, except on its path for inference.
        if batch_first and is_self and not (self.training or torch.is_grad_enabled()):
            return _project_output(self, mixed.transpose(1, 2).flatten(2)), weights
        output = _project_output(self, mixed.permute(2, 0, 1, 3).flatten(2))
        if not is_batched:
            return output.squeeze(1), None if weights is None else weights[0]
        return output.transpose(0, 1) if batch_first else output, weights


def _project(module: Any, site: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    state = getattr(module, attribute_for(site), None)
    if state is None:
        return F.linear(x, weight, bias)
    return module._float8_project(state, x, weight, bias)


def _project_inputs(module: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """One GEMM for each distinct input, where the weights are packed."""
    width, bias, packed = module.embed_dim, module.in_proj_bias, module.in_proj_weight
    if packed is None:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return [
            _project(module, site, x, getattr(module, site), part)
            for site, x, part in zip(SEPARATE, (query, key, value), biases, strict=True)
        ]
    if query is key and key is value:
        return list(_project(module, PACKED, query, packed, bias).split(width, -1))
    inputs = (query, key) if key is value else (query, key, value)
    sizes = [width, 2 * width] if key is value else [width] * 3
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    return [
        projected
        for x, weight, part in zip(inputs, packed.split(sizes), biases, strict=True)
        for projected in _project(module, PACKED, x, weight, part).split(width, -1)
    ]


def _project_output(module: Any, x: Tensor) -> Tensor:
    """Like torch, this reads the layer's parameters and runs none of its hooks."""
    layer = module.out_proj
    linear = layer._float8_linear if isinstance(layer, ConvertedLinear) else F.linear
    return linear(x, layer.weight, layer.bias)


def _check_inputs(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool
) -> None:
    # The kinds of error are torch's, which callers may catch.
    if query.is_nested or key.is_nested or value.is_nested:
        raise AssertionError(
            "MultiheadAttention takes nested tensors only for unmasked self-attention."
        )
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(
            f"query, key and value are {[tuple(x.shape) for x in (query, key, value)]}. "
            "All need 2 or 3 dimensions, and key and value the same tokens and batch."
        )
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is a hint about attn_mask, which is None. Pass the mask too.")


def _merged_mask(
    q: Tensor, k: Tensor, attn_mask: Tensor | None, padding: Tensor | None, is_batched: bool
) -> Tensor | None:
    """What to add to the scores, in a shape that broadcasts to [batch, heads, queries, keys]."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if k.shape[0] != batch:
        raise RuntimeError(
            f"query has a batch of {batch} and key of {k.shape[0]}. Make them equal."
        )
    mask = None
    if attn_mask is not None:
        mask = _additive(
            attn_mask, "attn_mask", q, [(queries, keys), (batch * heads, queries, keys)]
        )
        mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
    if padding is not None:
        shapes = [(batch, keys) if is_batched else (keys,)]
        padding = _additive(padding, "key_padding_mask", q, shapes).reshape(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return mask


def _additive(mask: Tensor, name: str, q: Tensor, shapes: list[Any]) -> Tensor:
    if not any(tuple(mask.shape) == shape for shape in shapes):
        raise RuntimeError(f"{name} has the shape {tuple(mask.shape)}. It needs one of {shapes}.")
    if mask.is_floating_point():
        return mask
    if mask.dtype != torch.bool:
        raise AssertionError(f"{name} is {mask.dtype}. Use bool or a floating-point dtype.")
    return torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf)


def _with_added_keys(
    module: Any, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Appends `bias_k` and `bias_v`, then the zeros of `add_zero_attn`. No mask hides them."""
    batch, heads, _, head_dim = k.shape
    added = [] if module.bias_k is None else [(module.bias_k, module.bias_v)]
    if module.add_zero_attn:
        added.append((k.new_zeros(heads * head_dim),) * 2)
    for pair in added:
        extra_k, extra_v = (
            x.reshape(1, heads, 1, head_dim).expand(batch, -1, -1, -1) for x in pair
        )
        k, v = torch.cat([k, extra_k], 2), torch.cat([v, extra_v], 2)
        mask = None if mask is None else F.pad(mask, (0, 1))
    return k, v, mask


def _attend_nested(
    module: MultiheadAttentionForward, x: Tensor, need_weights: bool, averages: bool
) -> tuple[Tensor, Tensor | None]:
    """nn.TransformerEncoder makes these from a padding mask in eval."""
    lengths = [len(sequence) for sequence in x.unbind()]
    padded = x.to_padded_tensor(0.0)
    is_padding = torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]
    is_padding = is_padding.to(x.device)
    output, weights = MultiheadAttentionForward.forward(
        module, padded, padded, padded, is_padding, need_weights, None, averages
    )
    if weights is not None:
        rows = is_padding[:, :, None] if averages else is_padding[:, None, :, None]
        weights = weights.masked_fill(rows, 0)
    sequences = [each[:length] for each, length in zip(output, lengths, strict=True)]
    return torch.nested.as_nested_tensor(sequences), weights
