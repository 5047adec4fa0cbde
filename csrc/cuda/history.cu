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
// before it is overwritten. The first threads return their operand's amax to scale by.
__device__ __forceinline__ float advance_layer(const AdvanceJob& job, const Advance& layer,
                                               HistoryShared& shared) {
  const bool advances = job.may_advance && layer.pending[kOperands] != *layer.seen;
  const float seen = advances ? layer.pending[kOperands] : *layer.seen;
  uint32_t amax[kOperands] = {};
  for (int64_t end = round_up(layer.length, kHistoryThreads); end > 0; end -= kHistoryThreads) {
    const int64_t slot = end - kHistoryThreads + threadIdx.x;
    float values[kOperands] = {};
#pragma unroll
    for (int operand = 0; operand < kOperands && slot < layer.length; ++operand) {
      const int64_t source = advances && layer.pending[operand] > 0 ? slot - 1 : slot;
      values[operand] =
          source < 0 ? layer.pending[operand] : layer.history[(source * kOperands) + operand];
      if (slot == 0 || !job.most_recent) {
        amax[operand] = larger(amax[operand], magnitude(values[operand]));
      }
    }
    __syncthreads();
#pragma unroll
    for (int operand = 0; operand < kOperands && advances && slot < layer.length; ++operand) {
      layer.history[(slot * kOperands) + operand] = values[operand];
    }
  }
#pragma unroll
  for (int operand = 0; operand < kOperands; ++operand) {
    shared.of_operand[operand].put(amax[operand]);
  }
  __syncthreads();
  float chosen = 0;
  if (threadIdx.x < kOperands) {
    chosen = with_headroom(shared.of_operand[threadIdx.x].get(), job.headroom);
    layer.step[threadIdx.x] = chosen;
  } else if (threadIdx.x == kOperands) {
    layer.step[kOperands] = seen;
    *layer.seen = seen;
  }
  __syncthreads();
  return chosen;
}

__global__ void __launch_bounds__(kHistoryThreads) advance_kernel(const AdvanceJob job) {
  TORCHFP8_SHARED(HistoryShared, shared);
  float merged = 0;
#pragma unroll
  for (int i = 0; i < kMostHistories; ++i) {
    if (i < job.count) {
      const float chosen = advance_layer(job, job.layers[i], shared);
      merged = i < job.sharing ? larger(merged, chosen) : merged;
    }
  }
  if (job.merged != nullptr && threadIdx.x < kStepSize) {
    job.merged[threadIdx.x] = merged;
  }
}

__device__ __forceinline__ void record_layer(const Record& layer, HistoryShared& shared) {
#pragma unroll
  for (int operand = 0; operand < kOperands; ++operand) {
    shared.of_operand[operand].put_all(layer.operands[operand].candidates,
                                       layer.operands[operand].count);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int operand = 0; operand < kOperands; ++operand) {
      layer.pending[operand] = merge_pending(layer, operand, shared.of_operand[operand].get());
    }
    layer.pending[kOperands] = next_count(layer.pending[kOperands]);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kHistoryThreads) record_kernel(const RecordJob job) {
  TORCHFP8_SHARED(HistoryShared, shared);
#pragma unroll
  for (int i = 0; i < kMostHistories; ++i) {
    if (i < job.count) {
      record_layer(job.layers[i], shared);
    }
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
