"""The least time that work can take: bytes over a copy's rate plus FLOPs over a GEMM's."""

from dataclasses import dataclass

from benchmarks.settings import Settings
from torchfp8 import Recipe, Scaling

Orientations = tuple[Scaling | None, Scaling | None]  # How a tensor and its transpose are cast.
LinearShape = tuple[int, int, int]  # Tokens, in features and out features.


def operand_scalings(recipe: Recipe) -> dict[str, Orientations]:
    output, grad_input, grad_weight = recipe.output, recipe.grad_input, recipe.grad_weight
    return {
        "input": (output and output.a, grad_weight and grad_weight.b),
        "weight": (output and output.b, grad_input and grad_input.b),
        "gradient": (grad_input and grad_input.a, grad_weight and grad_weight.a),
    }


def cast_bytes(orientations: Orientations, itemsize: int, amax_supplied: bool) -> int:
    """For each element: one read, another if a tile spans an axis, and a byte an orientation."""
    wanted = [scaling for scaling in orientations if scaling is not None]
    measured = not amax_supplied and any(0 in scaling.tile for scaling in wanted)
    return itemsize * (bool(wanted) + measured) + len(wanted)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float
    fp8_flops_per_second: float

    def linear(
        self,
        settings: Settings,
        shape: LinearShape,
        recipe_name: str | None,
        *,
        amax_supplied: bool = False,
    ) -> float:
        """Three GEMMs, and the casts of their three operands."""
        tokens, inputs, outputs = shape
        flops = 2 * tokens * inputs * outputs
        if recipe_name is None:
            return 3 * flops / self.flops_per_second
        recipe = Recipe.preset(recipe_name)
        gemms = sum(
            flops / (self.fp8_flops_per_second if gemm else self.flops_per_second)
            for gemm in (recipe.output, recipe.grad_input, recipe.grad_weight)
        )
        elements = {"input": tokens * inputs, "weight": inputs * outputs}
        elements["gradient"] = tokens * outputs
        supplied = amax_supplied or recipe.history is not None
        moved = sum(
            elements[operand] * cast_bytes(orientations, settings.dtype.itemsize, supplied)
            for operand, orientations in operand_scalings(recipe).items()
        )
        return gemms + moved / self.bytes_per_second

    def block(self, settings: Settings, recipe_name: str | None) -> float:
        """The Linears with free amaxes, and causal attention. All else could be fused away."""
        sizes = settings.sizes
        # Two products in forward and four in backward, each over half of the score matrix.
        attention = 6 * sizes.tokens * sizes.length * sizes.block.dim
        return attention / self.flops_per_second + sum(
            self.linear(settings, (sizes.tokens, *features), recipe_name, amax_supplied=True)
            for features in settings.linear_shapes().values()
        )
