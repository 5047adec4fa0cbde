"""A canary for each private part of FSDP2 and DDP that torchfp8.distributed reads."""

import pytest
import torch
import torch.distributed as dist
from parallel_support import mesh_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from torchfp8._torch_compat import FSDP_MARK, is_fsdp_managed
from torchfp8.distributed._fsdp.records import latest_record, records_of


@pytest.mark.ranks(2)
def test_a_record_can_be_found_as_fully_shard_marks_a_module(device):
    class Watching(nn.Linear):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == FSDP_MARK:
                found.append(latest_record(self.weight))

    found, model = [], nn.Sequential(Watching(2, 2), nn.Embedding(2, 2)).to(device)
    model[1].weight = model[0].weight
    assert not is_fsdp_managed(model[0])
    fully_shard(model, mesh=mesh_of(device))
    (record,) = found
    assert is_fsdp_managed(model[0])
    assert record in list(records_of([model]))
    assert record.units == (model,)
    assert record.holders() == [(model[0], "weight"), (model[1], "weight")]
    param = record.param
    assert (param.fsdp_placement, param.device.type) == (Shard(0), device)
    assert (param.mesh_info.shard_mesh_dim, param.post_forward_mesh_info) == (0, param.mesh_info)


@pytest.mark.ranks(2)
def test_a_record_follows_its_module(device):
    layer = fully_shard(nn.Linear(2, 2, bias=False).to(device), mesh=mesh_of(device))
    (record,) = records_of([layer])
    for change in (layer.set_requires_gradient_sync, layer.set_requires_all_reduce):
        for reduces in (False, True):
            change(reduces)
            assert record.reduces_gradients() == reduces

    def gathered():
        layer.unshard()
        weight = layer.weight
        layer.reshard()
        return weight

    first = gathered()
    assert gathered() is first
    record.forget_gathers()
    assert gathered() is not first


@pytest.mark.ranks(2)
@pytest.mark.parametrize("syncs", [False, True])
def test_a_joined_rank_learns_whether_gradients_were_reduced(device, syncs):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(device))
    model.require_forward_param_sync, model.require_backward_grad_sync = not syncs, syncs
    with model.join():
        if dist.get_rank():
            model(torch.ones(1, device=device)).backward()
    assert model.require_forward_param_sync == syncs
