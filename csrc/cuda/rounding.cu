#include "cuda/kernels.h"
#include "cuda/platform.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kRoundingThreads = 256;

// A thread owns one element. In a step, this runs only for a weight that came from FP8.
// Traffic per element: the input read, and one byte written.
__global__ void __launch_bounds__(kRoundingThreads) rounding_kernel(const RoundingJob job) {
  const int64_t index = (static_cast<int64_t>(blockIdx.x) * kRoundingThreads) + threadIdx.x;
  const int64_t row = index / job.x.columns;
  const int64_t column = index % job.x.columns;
  if (row < job.x.rows) {
    job.write(row, column);
  }
}

}  // namespace

void CudaKernels::round_stochastically(const RoundingJob& job) const {
  launch(rounding_kernel, ceil_div(job.x.rows * job.x.columns, kRoundingThreads), kRoundingThreads,
         stream_, job);
}

}  // namespace torchfp8::cuda
