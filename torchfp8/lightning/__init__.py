"""Precision plugins for Lightning's Trainer and Fabric."""

from torchfp8.lightning._fabric import FabricFloat8Precision
from torchfp8.lightning._trainer import Float8Precision

__all__ = ["FabricFloat8Precision", "Float8Precision"]
