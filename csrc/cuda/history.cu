// Delayed scaling's two state changes. Each is one block, so that barriers order all of it.
#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kHistoryThreads = 1024;

struct HistoryShared {
  BlockMax<kHistoryThreads> of_operand[kOperands];
};

// A thread owns one slot of the history at a time. The oldest go first, so that each slot is read
// before it is overwritten.
__global__ void __launch_bounds__(kHistoryThreads) advance_kernel(const AdvanceJob job) {
  TORCHFP8_SHARED(HistoryShared, shared);
  const bool advances = job.may_advance && job.pending[kOperands] != *job.seen;
  const float seen = advances ? job.pending[kOperands] : *job.seen;
  uint32_t amax[kOperands] = {};
  for (int64_t end = round_up(job.length, kHistoryThreads); end > 0; end -= kHistoryThreads) {
    const int64_t slot = end - kHistoryThreads + threadIdx.x;
    float values[kOperands] = {};
#pragma unroll
    for (int operand = 0; operand < kOperands && slot < job.length; ++operand) {
      const int64_t source = advances && job.pending[operand] > 0 ? slot - 1 : slot;
      values[operand] =
          source < 0 ? job.pending[operand] : job.history[(source * kOperands) + operand];
      if (slot == 0 || !job.most_recent) {
        amax[operand] = larger(amax[operand], magnitude(values[operand]));
      }
    }
    __syncthreads();
#pragma unroll
    for (int operand = 0; operand < kOperands && advances && slot < job.length; ++operand) {
      job.history[(slot * kOperands) + operand] = values[operand];
    }
  }
#pragma unroll
  for (int operand = 0; operand < kOperands; ++operand) {
    shared.of_operand[operand].put(amax[operand]);
  }
  __syncthreads();
  if (threadIdx.x < kOperands) {
    job.step[threadIdx.x] = with_headroom(shared.of_operand[threadIdx.x].get(), job.headroom);
  } else if (threadIdx.x == kOperands) {
    job.step[kOperands] = seen;
    *job.seen = seen;
  }
}

__global__ void __launch_bounds__(kHistoryThreads) record_kernel(const RecordJob job) {
  TORCHFP8_SHARED(HistoryShared, shared);
#pragma unroll
  for (int operand = 0; operand < kOperands; ++operand) {
    shared.of_operand[operand].put_all(job.operands[operand].candidates,
                                       job.operands[operand].count);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) {
      job.pending[operand] = merge_pending(job, operand, shared.of_operand[operand].get());
    }
    job.pending[kOperands] = next_count(job.pending[kOperands]);
  }
}

}  // namespace

void CudaKernels::advance_history(const AdvanceJob& job) const {
  launch(advance_kernel, 1, kHistoryThreads, stream_, job);
}

void CudaKernels::record_amax(const RecordJob& job) const {
  launch(record_kernel, 1, kHistoryThreads, stream_, job);
}

}  // namespace torchfp8::cuda
