// A whole tensor's amax, and scales from amaxes.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

// All the blocks fit on an H100 at once. They sweep the tensor together, and so leave its end in
// the L2 cache, where the quantize kernel starts.
constexpr int kAmaxThreads = 256;
[[maybe_unused]] constexpr int kAmaxBlocksPerSm = 4;  // The harness has no launch bounds.
constexpr int kLoadsInFlight = 4;
constexpr int kScaleThreads = 256;

template <Dtype kDtype>
__device__ __forceinline__ uint32_t amax_of_flat(const Matrix& x, int64_t octet, int64_t stride) {
  const int64_t whole_octets = x.columns / kOctet;
  uint32_t amax = 0;
  for (; octet + ((kLoadsInFlight - 1) * stride) < whole_octets; octet += kLoadsInFlight * stride) {
    Octet<kDtype> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = Octet<kDtype>::load(x.data, (octet + (i * stride)) * kOctet);
    }
#pragma unroll
    for (const Octet<kDtype>& values : loaded) {
      amax = larger(amax, values.amax());
    }
  }
  for (; octet * kOctet < x.columns; octet += stride) {
    amax = larger(amax, load_octet<kDtype>(x, true, 0, octet * kOctet).amax());
  }
  return amax;
}

// `row` exists.
template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> load_strided(const Matrix& x, bool vectorizable,
                                                      int64_t row, int64_t column) {
  if constexpr (kDtype != Dtype::kFloat32) {
    if (!vectorizable && x.column_stride == 1 && has_room_to_shift(x, column)) {
      return Octet<kDtype>::load_shifted(x.data, (row * x.row_stride) + column,
                                         shift_of_row(x, row));
    }
  }
  return load_octet<kDtype>(x, vectorizable, row, column);
}

template <Dtype kDtype>
__device__ __forceinline__ uint32_t amax_of_strided(const Matrix& x, bool vectorizable,
                                                    int64_t octet, int64_t stride) {
  const int64_t per_row = larger<int64_t>(ceil_div(x.columns, kOctet), 1);
  // Row and column advance by addition: a 64-bit division per load would cost more than the load.
  const int64_t row_step = stride / per_row;
  const int64_t column_step = stride % per_row;
  int64_t column = octet % per_row;
  uint32_t amax = 0;
  for (int64_t row = octet / per_row; row < x.rows; row += row_step) {
    amax = larger(amax, load_strided<kDtype>(x, vectorizable, row, column * kOctet).amax());
    column += column_step;
    if (column >= per_row) {
      column -= per_row;
      ++row;
    }
  }
  return amax;
}

// Threads stride over the tensor's octets, and each block writes one candidate.
// Traffic: the input, read once; nothing when the amax is known.
template <Dtype kDtype>
__global__ void __launch_bounds__(kAmaxThreads, kAmaxBlocksPerSm)
    amax_kernel(const Matrix x, bool vectorizable, const float* known, float* candidates,
                int count) {
  TORCHFP8_SHARED(BlockMax<kAmaxThreads>, block);
  if (known != nullptr && *known > 0) {
    write_candidates(candidates, count, to_bits(*known));
    return;
  }
  const int64_t first = (static_cast<int64_t>(blockIdx.x) * kAmaxThreads) + threadIdx.x;
  const int64_t stride = static_cast<int64_t>(gridDim.x) * kAmaxThreads;
  block.put(x.rows == 1 && vectorizable ? amax_of_flat<kDtype>(x, first, stride)
                                        : amax_of_strided<kDtype>(x, vectorizable, first, stride));
  __syncthreads();
  write_candidates(candidates, count, block.get());
}

// One thread for each amax.
__global__ void __launch_bounds__(kScaleThreads)
    scale_kernel(const float* amax, int64_t count, const Scaling scaling, float* scale,
                 float* multiplier) {
  const int64_t i = (static_cast<int64_t>(blockIdx.x) * kScaleThreads) + threadIdx.x;
  if (i < count) {
    const Factors factors = factors_for(magnitude(amax[i]), scaling);
    scale[i] = factors.scale;
    multiplier[i] = factors.multiplier;
  }
}

}  // namespace

void CudaKernels::amax_candidates(const Matrix& x, const float* known, float* candidates,
                                  int count) const {
  const Matrix flat = in_memory_order(x);
  const int64_t octets = flat.rows * ceil_div(flat.columns, kOctet);
  const int64_t blocks = std::clamp<int64_t>(ceil_div(octets, kAmaxThreads), 1, count);
  with_dtype(x.dtype, [&]<Dtype kDtype>() {
    launch(amax_kernel<kDtype>, blocks, kAmaxThreads, stream_, flat, is_vectorizable(flat), known,
           candidates, count);
  });
}

void CudaKernels::scale(const float* amax, int64_t count, const Scaling& scaling, float* scale,
                        float* multiplier) const {
  if (count > 0) {
    launch(scale_kernel, ceil_div(count, kScaleThreads), kScaleThreads, stream_, amax, count,
           scaling, scale, multiplier);
  }
}

}  // namespace torchfp8::cuda
