// The quantize kernel: each thread block loads 128x128 elements, and casts them.
// Traffic per element: the input once, and one byte for each orientation.
#include "cuda/cast_block.cuh"
#include "cuda/kernels.h"

namespace torchfp8::cuda {
namespace {

template <Dtype kDtype, bool kShifted>
__global__ void __launch_bounds__(kCastThreads, kDtype == Dtype::kFloat32 ? 2 : kCastBlocksPerSm)
    quantize_kernel(const TORCHFP8_GRID_CONSTANT QuantizeJob job, bool vectorizable,
                    unsigned blocks_across) {
  TORCHFP8_SHARED(CastShared, shared);
  // Last block first: whatever wrote or measured x just now left its end in the L2 cache.
  const BlockPlace at = BlockPlace::at(gridDim.x - 1 - blockIdx.x, blocks_across);
  cast_block(load_patch<kDtype, kShifted>(job.x, vectorizable, at), target_of(job), at, shared);
}

}  // namespace

void CudaKernels::quantize(const QuantizeJob& job) const {
  clear_line_amaxes(target_of(job), stream_);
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
