// All that kernels take from the CUDA compiler and runtime beyond the language itself. The host
// harness supplies the same names, and so runs every kernel and launcher without a GPU.
#pragma once

#ifdef TORCHFP8_HOST_HARNESS
#include "harness/platform.h"
#else

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

// A kernel has one of these two declarations at most. The second is for more than 48 KiB, and has
// only as many of the type's first bytes as launch_with_shared gives it.
#define TORCHFP8_SHARED(Type, name) __shared__ Type name
#define TORCHFP8_DYNAMIC_SHARED(Type, name) \
  extern __shared__ uint4 dynamic_shared[]; \
  Type& name = *reinterpret_cast<Type*>(dynamic_shared)
#define TORCHFP8_GRID_CONSTANT __grid_constant__

namespace torchfp8::cuda {

// Bulk data moves through these two, so that the harness can count its bytes.
template <class T>
__device__ __forceinline__ T load_global(const T* address) {
  return __ldg(address);
}

template <class T>
__device__ __forceinline__ void store_global(T* address, T value) {
  __builtin_assume(__isGlobal(address));  // The compiler cannot tell of a pointer that it loaded.
  *address = value;
}

// Starts the trip from memory to the L2 cache, and holds no register meanwhile.
__device__ __forceinline__ void prefetch_global(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

// `value`, which the compiler must take for a new one. It keeps nothing that it derived before.
__device__ __forceinline__ unsigned anew(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ int64_t anew(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// These two are within 2 units in the last place, and take subnormals for zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// word >> 16, in a form that a conversion takes as its operand, with no shift.
__device__ __forceinline__ uint16_t high_half(uint32_t word) {
  uint16_t high = 0;
  asm("{ .reg .b16 low; mov.b32 {low, %0}, %1; }" : "=h"(high) : "r"(word));
  return high;
}

// a * b + c for both halves of the words, with one rounding. Around CUDA's types for such pairs,
// the compiler splits the words and joins them again.
__device__ __forceinline__ uint32_t fma_bfloat16x2(uint32_t a, uint32_t b, uint32_t c) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
#else
  const auto fma_at = [&](unsigned shift) -> uint32_t {
    const auto half = [&](uint32_t word) { return __uint_as_float(word >> shift << 16U); };
    return __bfloat16_as_ushort(__float2bfloat16_rn(fmaf(half(a), half(b), half(c))));
  };
  return fma_at(0) | (fma_at(16) << 16U);
#endif
}

__device__ __forceinline__ uint32_t fma_float16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// The whole warp calls this together.
__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, value);
#else
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
#endif
}

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    const char* fix = status == cudaErrorNoKernelImageForDevice
                          ? ". Rebuild torchfp8 with this GPU in TORCH_CUDA_ARCH_LIST."
                          : "";
    throw std::runtime_error(std::string("torchfp8 could not ") + action + ": " +
                             cudaGetErrorString(status) + fix);
  }
}

constexpr size_t kDefaultSharedLimit = size_t{48} << 10U;

// The most shared memory that the current device gives a block.
inline size_t shared_limit() {
  int device = 0;
  int bytes = 0;
  check(cudaGetDevice(&device), "find the current device");
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "read the device's shared memory");
  return bytes;
}

template <class... Parameters, class... Arguments>
void launch_with_shared(void (*kernel)(Parameters...), int64_t blocks, int threads,
                        size_t shared_bytes, cudaStream_t stream, const Arguments&... arguments) {
  if (blocks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("torchfp8: a tensor needs " + std::to_string(blocks) +
                                " thread blocks, more than a CUDA grid has. Split the tensor.");
  }
  if (shared_bytes > kDefaultSharedLimit) {  // To the most, since host threads share the setting.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_limit())),
          "raise a kernel's limit of shared memory");
  }
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t stream,
            const Arguments&... arguments) {
  launch_with_shared(kernel, blocks, threads, 0, stream, arguments...);
}

inline void clear(void* address, size_t bytes, cudaStream_t stream) {
  check(cudaMemsetAsync(address, 0, bytes, stream), "clear a buffer");
}

}  // namespace torchfp8::cuda

#endif
