"""Has Dynamo record these functions whole. Only traced code imports this, as Dynamo loads slowly.

Under dynamic=True, Dynamo would treat a tile's sides as symbolic sizes. It also cannot pass a
Scaling to the constructor of a tensor subclass.
"""

import torch

from torchfp8._tensor.float8_tensor import quantize_as
from torchfp8._tensor.matmul import checked_product

torch.compiler.allow_in_graph([checked_product, quantize_as])
