"""What the ranks need in order to run on a GPU, as far as a CPU can show it."""

import pytest
import torch
import torch.distributed as dist
from gloo_staging import stage_through_cpu
from parallel_support import check_training, convert, shard, stack


@pytest.mark.ranks(2)
def test_a_rank_can_initialise_cuda(device):
    assert not torch.cuda._is_in_bad_fork()


@pytest.mark.ranks(2)
def test_collectives_that_gloo_lacks_on_a_gpu(device):
    # Ranks that share a GPU have these already, and NCCL needs none.
    rehearsal = stage_through_cpu("BackendSelect") if device == "cpu" else ()
    functional, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
    whole = torch.arange(16.0, device=device).view(4, 4)
    rows, columns = (whole.chunk(2, dim)[dist.get_rank()].contiguous() for dim in (0, 1))
    try:
        gathered = functional.all_gather_into_tensor(rows.to(torch.uint8), 2, group)
        assert torch.equal(functional.wait_tensor(gathered), whole)
        (summed,) = functional.all_reduce_coalesced([rows], "sum", group)
        assert torch.equal(functional.wait_tensor(summed), whole[:2] + whole[2:])
        assert torch.equal(torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, group), columns)
        model = convert(stack(device, (32, 64, 64)))
        check_training(model, lambda model: shard(model, device), device, precompute=True)
    finally:
        for library in rehearsal:
            library._destroy()
