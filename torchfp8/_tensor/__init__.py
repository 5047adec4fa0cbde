"""`Float8Tensor`, and the operands that layers take."""

from torchfp8._tensor import matmul, views  # noqa: F401 (they register their operators)
