"""Loads the compiled extension. The rest of the package reaches it through this module."""

import sys
from pathlib import Path

import torch  # It loads the libraries that the extension links.

from torchfp8._native.installation import find_build, rebuild_command

# Checked first: loading the library beside another torch can abort the process.
BUILD = find_build(Path(__file__).parents[1], str(torch.__version__))
_package_path = sys.modules["torchfp8"].__path__
if str(BUILD.folder) not in _package_path:
    _package_path.append(str(BUILD.folder))

try:
    import torchfp8._C as _C
except ImportError as error:
    raise ImportError(
        f"torchfp8's library in {BUILD.folder} does not load ({error}). Rebuild it with:\n"
        f"  {rebuild_command(BUILD.folder)}"
    ) from error

ops = torch.ops.torchfp8

__all__ = ["BUILD", "_C", "ops"]
