// Reading a matrix as fp32, and sharing work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "core/quantize_job.h"
#include "cpu/lanes.h"

#ifndef _OPENMP
#error "Build with OpenMP: without it, the CPU kernels would run on one thread in silence."
#endif

namespace torchfp8::cpu {

// Below this many elements, waking a thread costs more than it saves.
constexpr int64_t kElementsPerThread = 32768;

inline int thread_count(int threads, int64_t tasks, int64_t elements) {
  return static_cast<int>(
      std::clamp<int64_t>(std::min(tasks, elements / kElementsPerThread), 1, threads));
}

// Calls `work(share, begin, end)` on `shares` ranges that cover [0, tasks), in parallel.
template <class Work>
void in_shares(int shares, int64_t tasks, const Work& work) {
  if (shares == 1) {
    work(0, int64_t{0}, tasks);
    return;
  }
  // The team keeps its size: libgomp would end the spare threads, and torch would start them anew.
#pragma omp parallel for schedule(static, 1)
  for (int share = 0; share < shares; ++share) {
    work(share, tasks * share / shares, tasks * (share + 1) / shares);
  }
}

template <class Work>
void in_row_shares(int threads, const Matrix& x, const Work& work) {
  in_shares(thread_count(threads, x.rows, x.rows * x.columns), x.rows, work);
}

inline const char* address_of(const Matrix& x, int64_t row, int64_t column) {
  const int64_t offset = (row * x.row_stride) + (column * x.column_stride);
  return static_cast<const char*>(x.data) + (offset * element_bytes(x.dtype));
}

// `count` elements from (row, column), then zeros up to padded(count). They are in `buffer`,
// unless the matrix itself already holds just that.
inline const float* read_run(const Lanes& lanes, const Matrix& x, int64_t row, int64_t column,
                             int64_t count, float* buffer) {
  const char* source = address_of(x, row, column);
  if (x.column_stride != 1) {
    for (int64_t i = 0; i < count; ++i) {
      lanes.widen(address_of(x, row, column + i), x.dtype, 1, buffer + i);
    }
  } else if (x.dtype == Dtype::kFloat32 && count % kPadding == 0) {
    return reinterpret_cast<const float*>(source);
  } else {
    lanes.widen(source, x.dtype, count, buffer);
  }
  std::fill(buffer + count, buffer + padded(count), 0.0F);
  return buffer;
}

// The same elements as part of a stream: in place whatever their dtype, if they need no padding.
inline Run stream_run(const Lanes& lanes, const Matrix& x, int64_t row, int64_t column,
                      int64_t count, float* buffer) {
  constexpr int64_t kPageBytes = 4096;
  if (x.column_stride == 1 && count % kPadding == 0) {
    return {address_of(x, row, column), x.dtype, count, kPageBytes};
  }
  return {read_run(lanes, x, row, column, count, buffer), Dtype::kFloat32, padded(count)};
}

inline void raise_atomically(float& slot, uint32_t amax) {
  const std::atomic_ref shared(slot);
  float seen = shared.load(std::memory_order_relaxed);
  while (to_bits(seen) < amax &&
         !shared.compare_exchange_weak(seen, from_bits(amax), std::memory_order_relaxed)) {
  }
}

inline uint32_t largest_magnitude(const float* values, int64_t count) {
  uint32_t amax = 0;
  for (const float value : std::span(values, count)) {
    amax = larger(amax, magnitude(value));
  }
  return amax;
}

}  // namespace torchfp8::cpu
