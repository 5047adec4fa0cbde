"""Measures each recipe's error in one linear layer: python -m benchmarks.recipe_error

The error is the median of |result - exact| over the median of |exact|. A norm would hear only the
outliers, and miss what they do to the ordinary values beside them.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchfp8 import Float8Linear, Recipe
from torchfp8._diagnostics.table import format_table
from torchfp8._recipe import GEMM_NAMES, PRESETS

OUTLIERS = 4
# By name. None is an unconverted layer.
RECIPES = {"bf16": None, **PRESETS, "delayed, margin=2": Recipe.delayed(margin=2)}


def enlarged(x: Tensor, dims: tuple[int, ...], factor: float) -> Tensor:
    """`x` with a few random rows, columns or single values multiplied by `factor`."""
    where = tuple(
        torch.randint(side, (OUTLIERS,)) if dim in dims else slice(None)
        for dim, side in enumerate(x.shape)
    )
    x[where] *= factor
    return x


# Each shapes a Gaussian input or gradient, for the warm-up step (0) or the measured one (1).
TENSORS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Gaussian": lambda x, step: x,
    "heavy tails": lambda x, step: x * torch.randn_like(x).mul(2).exp(),
    "values x1e3": lambda x, step: enlarged(x, (0, 1), 1e3),
    "values x1e6": lambda x, step: enlarged(x, (0, 1), 1e6),
    "tokens x1e5": lambda x, step: enlarged(x, (0,), 1e5),
    "channels x1e5": lambda x, step: enlarged(x, (1,), 1e5),
    "grows x4": lambda x, step: x * 4**step,
}


def median_error(result: Tensor, exact: Tensor) -> float:
    return ((result.double() - exact).abs().median() / exact.abs().median()).item()


def errors(tensors: str, size: int, device: str) -> dict[str, list[float]]:
    """For each recipe, the error of the output, grad_input and grad_weight."""
    torch.manual_seed(0)
    options = {"device": device, "dtype": torch.bfloat16}
    weight = (torch.randn(size, size) * 0.02).to(**options)
    steps = [
        [TENSORS[tensors](torch.randn(size, size), step).to(**options) for _ in range(2)]
        for step in range(2)
    ]
    x, grad, w = (tensor.double() for tensor in (*steps[-1], weight))
    exact = x @ w.T, grad @ w, grad.T @ x
    result = {}
    for name, recipe in RECIPES.items():
        if recipe is None:
            layer = nn.Linear(size, size, bias=False, device="meta")
        else:
            layer = Float8Linear(size, size, bias=False, device="meta", recipe=recipe)
        layer.weight = nn.Parameter(weight)
        for input, grad_output in steps:
            output = layer(input.requires_grad_())
            gradients = torch.autograd.grad(output, (input, layer.weight), grad_output)
        result[name] = list(map(median_error, (output, *gradients), exact))
    return result


def report(size: int, device: str) -> str:
    measured = [errors(tensors, size, device) for tensors in TENSORS]
    tables = (
        format_table(
            [f"{gemm}, error in %", *TENSORS],
            ([name, *(f"{100 * case[name][index]:.1f}" for case in measured)] for name in RECIPES),
        )
        for index, gemm in enumerate(GEMM_NAMES)
    )
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=1024, help="tokens, input features and output features"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.size < 1:
        parser.error(f"--size is {arguments.size}. Use 1 or more.")
    print(report(arguments.size, arguments.device))


if __name__ == "__main__":
    main()
