"""A selective checkpoint whose policy is torch's list of costly operators keeps our GEMMs."""

from functools import partial

import pytest
import torch
from support import OperatorLog
from torch import nn
from torch._functorch.partitioners import get_default_op_list
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torchfp8

COSTLY = [op.default for op in get_default_op_list().compute_intensive_ops]


def refuses_ours(context, op, *args, **kwargs):
    is_ours = op is torch.ops.torchfp8.scaled_mm.default
    return CheckpointPolicy.MUST_RECOMPUTE if is_ours else op in COSTLY


def gemms_and_gradient(device, recipe, policy, backend):
    def run(x):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU()).to(device)
    torchfp8.convert_to_float8(model, recipe)
    x = torch.randn(16, 32, device=device, requires_grad=True)
    torch.compiler.reset()
    loss = (torch.compile(run, backend=backend, fullgraph=True) if backend else run)(x).sum()
    with OperatorLog() as log:
        loss.backward()
    return log.names.count("torchfp8.scaled_mm"), x.grad


@pytest.mark.parametrize(
    ("recipe", "backend"),
    [("tensorwise", "aot_eager"), ("mxfp8", "aot_eager"), ("delayed", None)],
)
def test_only_the_gradients_gemms_run_in_backward(device, recipe, backend):
    kept, gradient = gemms_and_gradient(device, recipe, COSTLY, backend)
    recomputed, expected = gemms_and_gradient(device, recipe, [], backend)
    assert (kept, recomputed) == (4, 6)
    assert torch.equal(gradient, expected)


def test_a_policy_that_names_our_operator_has_the_last_word(device):
    assert gemms_and_gradient(device, "tensorwise", refuses_ours, None)[0] == 6
