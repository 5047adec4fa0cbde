"""Loads the compiled extension. The rest of the package reaches it through this module."""

import torch  # It loads the libraries that the extension links.

from torchfp8 import _C

ops = torch.ops.torchfp8

__all__ = ["_C", "ops"]
