"""A language model's head and its loss in one step, which never holds all the logits."""

from torch import Tensor

from torchfp8._native import ops
from torchfp8._nn.projection import is_dtensor
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._tensor.float8_tensor import Float8Tensor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    recipe: str | Recipe | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, a chunk of tokens at a time, as fp32.

    Args:
        hidden: [..., features].
        weight: [classes, features].
        labels: [...], each token's class or `ignore_index`. They are not shifted.
        reduction: "mean" over the tokens that are not ignored, or "sum".
        softcap: If given, a logit z counts as `softcap * tanh(z / softcap)`.
        recipe: Runs the three GEMMs in FP8. None is high precision. A history is not used: each
            amax is measured.

    Example:
        hidden = model.norm(model.blocks(model.embedding(tokens[:, :-1])))
        loss = torchfp8.linear_cross_entropy(hidden, model.head.weight, tokens[:, 1:])
        loss.backward()
    """
    text = None if recipe is None else as_recipe(recipe).text
    return head_and_loss(hidden, weight, labels, bias, ignore_index, reduction, softcap, text)


def head_and_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    *settings: object,
) -> Tensor:
    """`settings` are the operator's last arguments, with the recipe as text."""
    for name, tensor in (
        ("hidden", hidden),
        ("weight", weight),
        ("labels", labels),
        ("bias", bias),
    ):
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor, and linear_cross_entropy needs whole tensors. Under FSDP2, "
                "call it inside the forward of the module that holds the weight. For a "
                "tensor-parallel head, use loss_parallel, or pass weight.full_tensor()."
            )
    return ops._linear_cross_entropy.default(
        _values(hidden), _values(weight), labels, bias, *settings
    )


def _values(x: Tensor) -> Tensor:
    """Centring needs values, so a quantized operand gives them once. Gradients pass through."""
    return x.dequantize() if isinstance(x, Float8Tensor) else x
