// What cuda/platform.cuh provides, for a host compiler. With it the real kernels and their
// launchers compile as C++ and run on fibers. The number formats are still CUDA's own headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <source_location>

#include "harness/scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): these names are CUDA's.
#undef __forceinline__
#define __forceinline__ inline
#undef __launch_bounds__
#define __launch_bounds__(...)

#define TORCHFP8_SHARED(Type, name) \
  Type& name = *static_cast<Type*>(::torchfp8::harness::shared_memory(sizeof(Type)))
#define TORCHFP8_DYNAMIC_SHARED(Type, name) \
  Type& name = *static_cast<Type*>(::torchfp8::harness::dynamic_shared_memory())
#define TORCHFP8_GRID_CONSTANT

namespace torchfp8::cuda {

using harness::blockDim;
using harness::blockIdx;
using harness::gridDim;
using harness::shared_limit;
using harness::threadIdx;

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  harness::wait_for_block(where);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance,
                  std::source_location where = std::source_location::current()) {
  return std::bit_cast<T>(
      harness::exchange_in_warp(lanes, std::bit_cast<uint32_t>(value), distance, where));
}

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a & 0xffff0000U, b & 0xffff0000U) | std::max(a & 0xffffU, b & 0xffffU);
}

// Each digit of `selector` picks one of the eight bytes of the pair.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t pair = (uint64_t{high} << 32U) | low;
  uint32_t result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned chosen = (selector >> (4 * i)) & 7U;
    result |= static_cast<uint32_t>((pair >> (8 * chosen)) & 0xffU) << (8 * i);
  }
  return result;
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)

inline float rsqrtf(float value) { return 1.0F / std::sqrt(value); }

inline unsigned anew(unsigned value) { return value; }
inline int64_t anew(int64_t value) { return value; }

inline float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value; }
inline float fast_exp2(float x) { return flushed(std::exp2(x)); }
inline float fast_reciprocal(float x) { return flushed(1.0F / x); }

inline uint16_t high_half(uint32_t word) { return static_cast<uint16_t>(word >> 16U); }

// It rounds through fp32, where the kernels' uses are exact.
template <class Half>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (unsigned shift = 0; shift < 32; shift += 16) {
    const auto half = [&](uint32_t word) {
      return static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(word >> shift)));
    };
    result |= uint32_t{std::bit_cast<uint16_t>(Half(std::fma(half(a), half(b), half(c))))} << shift;
  }
  return result;
}
inline constexpr auto& fma_bfloat16x2 = fma_pairs<__nv_bfloat16>;
inline constexpr auto& fma_float16x2 = fma_pairs<__half>;

// Only one fiber runs at a time.
inline void atomicMax(uint32_t* address, uint32_t value) { *address = std::max(*address, value); }

inline uint32_t warp_max(uint32_t value,
                         std::source_location where = std::source_location::current()) {
  return harness::max_in_warp(value, where);
}

// A read, so that a sanitizer checks the address.
inline void prefetch_global(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

template <class T>
T load_global(const T* address) {
  harness::traffic.loaded += sizeof(T);
  return *address;
}

template <class T>
void store_global(T* address, T value) {
  harness::traffic.stored += sizeof(T);
  *address = value;
}

template <class... Parameters, class... Arguments>
void launch_with_shared(void (*kernel)(Parameters...), int64_t blocks, int threads,
                        size_t shared_bytes, cudaStream_t /*stream*/,
                        const Arguments&... arguments) {
  harness::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t stream,
            const Arguments&... arguments) {
  launch_with_shared(kernel, blocks, threads, 0, stream, arguments...);
}

inline void clear(void* address, size_t bytes, cudaStream_t /*stream*/) {
  ++harness::traffic.clears;
  std::memset(address, 0, bytes);
}

}  // namespace torchfp8::cuda
