#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kDequantizeThreads = 256;

// A thread owns 16 consecutive codes, which always share a scale.
// Traffic per element: one byte read, and the output written.
template <Dtype kDtype>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const Quantized x, void* output) {
  const int64_t offset =
      ((static_cast<int64_t>(blockIdx.x) * kDequantizeThreads) + threadIdx.x) * kPadding;
  const int64_t pitch = padded(x.extent.depth);
  if (offset >= padded(x.extent.lines) * pitch) {
    return;
  }
  const uint4 codes = load_global(reinterpret_cast<const uint4*>(x.data + offset));
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  const float scale = x.scale_at(offset / pitch, offset % pitch);
#pragma unroll
  for (int first = 0; first < kPadding; first += kOctet) {
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      const uint32_t word = words[(first + i) / 4];
      const float2 pair = decode_pair(i % 4 == 0 ? word : word >> 16U, x.scaling.format);
      values[i] = pair.x * scale;
      values[i + 1] = pair.y * scale;
    }
    Octet<kDtype>::from(values).store(output, offset + first);
  }
}

}  // namespace

void CudaKernels::dequantize(const Quantized& x, void* values, Dtype dtype) const {
  const int64_t threads = padded(x.extent.lines) * padded(x.extent.depth) / kPadding;
  with_dtype(dtype, [&]<Dtype kDtype>() {
    launch(dequantize_kernel<kDtype>, ceil_div(threads, kDequantizeThreads), kDequantizeThreads,
           stream_, x, values);
  });
}

}  // namespace torchfp8::cuda
