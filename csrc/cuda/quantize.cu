// The quantize kernel: each thread block loads 128x128 elements, and casts them.
// Given a norm's statistics, it casts that norm's output, which so never reaches memory.
// Traffic per element: the input once, and one byte for each orientation.
#include "cuda/affine.cuh"
#include "cuda/cast_block.cuh"
#include "cuda/kernels.h"

namespace torchfp8::cuda {
namespace {

// What lies outside the matrix stays zero.
template <Dtype kDtype>
__device__ __forceinline__ void normalize(Patch<kDtype>& patch, const QuantizeJob& job,
                                          const BlockPlace& at) {
  const int64_t row = at.first_row() + (int64_t{patch_down()} * kOctet);
  const int64_t column = at.first_column() + (int64_t{patch_across()} * kOctet);
  if (column >= job.x.columns) {
    return;
  }
  const ColumnsAffine affine(job.affine, column);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (row + i < job.x.rows) {
      const RowStatistics statistics = job.statistics[row + i];
      float values[kOctet];
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        values[j] = patch.rows[i][j] - statistics.mean;
      }
      affine.apply(values, statistics.inverse_deviation);
      patch.rows[i] = Octet<kDtype>::from(values);
    }
  }
}

// Wide or shifted rows would spill the registers that a third block on an SM leaves each thread.
template <Dtype kDtype, bool kShifted>
__global__ void __launch_bounds__(kCastThreads,
                                  kDtype == Dtype::kFloat32 || kShifted ? 2 : kCastBlocksPerSm)
    quantize_kernel(const TORCHFP8_GRID_CONSTANT QuantizeJob job, bool vectorizable,
                    unsigned blocks_across) {
  TORCHFP8_SHARED(CastShared, shared);
  // Last block first: whatever wrote or measured x just now left its end in the L2 cache.
  const BlockPlace at = BlockPlace::at(gridDim.x - 1 - blockIdx.x, blocks_across);
  Patch<kDtype> patch = load_patch<kDtype, kShifted>(job.x, vectorizable, at);
  if (!kShifted && job.statistics != nullptr) {
    normalize(patch, job, at);
  }
  cast_block(patch, target_of(job), place_in_target(job, at, blocks_across), shared);
}

}  // namespace

void CudaKernels::quantize(const QuantizeJob& job) const {
  if (job.rows_above == 0) {
    clear_line_amaxes(target_of(job), stream_);
  }
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const bool vectorizable = is_vectorizable(job.x);
  with_dtype(job.x.dtype, [&]<Dtype kDtype>() {
    constexpr bool kCanShift = kDtype != Dtype::kFloat32;
    const bool shifted = !vectorizable && job.x.column_stride == 1;
    launch(shifted ? quantize_kernel<kDtype, kCanShift> : quantize_kernel<kDtype, false>,
           across * ceil_div(job.x.rows, kBlock), kCastThreads, stream_, job, vectorizable,
           static_cast<unsigned>(across));
  });
}

}  // namespace torchfp8::cuda
