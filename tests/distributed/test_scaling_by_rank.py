"""One checkpoint holds every rank's delayed histories."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchfp8


def trained_on(magnitude, device):
    model = torchfp8.convert_to_float8(nn.Linear(16, 16, device=device), "delayed")
    model(torch.full((2, 16), float(magnitude), device=device)).sum().backward()
    return model


def input_amax(model):
    return torchfp8.scaling_state_dict(model)["amax_history"][0, 0]


@pytest.mark.ranks(2)
def test_each_rank_gets_its_own_back_from_the_copy_of_rank_0(device):
    own, fresh = dist.get_rank() + 2, trained_on(1, device)
    saved = [torchfp8.hf.ScalingState(trained_on(own, device)).state_dict()]
    dist.broadcast_object_list(saved, src=0)
    torchfp8.hf.ScalingState(fresh).load_state_dict(saved[0])
    assert input_amax(fresh) == own

    of_four_ranks = {key: by_rank * 2 for key, by_rank in saved[0].items()}
    torchfp8.hf.ScalingState(fresh).load_state_dict(of_four_ranks)
    assert input_amax(fresh) == 2
