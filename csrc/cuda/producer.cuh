// What the norms and the activation's first pass share. In both, a thread keeps to strips of eight
// columns and walks down the rows, and the lanes of a warp are always on one row.
#pragma once

#include "core/producer_job.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {

// A thread's eight columns in matrices of one shape.
template <Dtype kDtype>
struct Strip {
  int64_t rows;
  int64_t width;
  int64_t column;

  // Zeros outside the matrix.
  __device__ __forceinline__ Octet<kDtype> load(const void* matrix, int64_t row) const {
    if (row >= rows || column >= width) {
      return {};
    }
    return Octet<kDtype>::load(matrix, (row * width) + column);
  }

  __device__ __forceinline__ void prefetch(const void* matrix, int64_t row) const {
    if (row < rows && column < width) {
      prefetch_global(static_cast<const char*>(matrix) +
                      (((row * width) + column) * element_bytes(kDtype)));
    }
  }

  __device__ __forceinline__ void store(void* matrix, int64_t row,
                                        const Octet<kDtype>& values) const {
    if (row < rows && column < width) {
      values.store(matrix, (row * width) + column);
    }
  }
};

// Each group of eight lanes transposes its 8x8 values.
__device__ __forceinline__ void transpose_in_groups(uint32_t (&values)[kOctet]) {
#pragma unroll
  for (int distance = 1; distance < kOctet; distance *= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if ((i & distance) == 0) {
        const uint32_t sent = upper ? values[i] : values[i + distance];
        const uint32_t got = __shfl_xor_sync(kAllLanes, sent, distance);
        values[i] = upper ? got : values[i];
        values[i + distance] = upper ? values[i + distance] : got;
      }
    }
  }
}

// The whole warp calls this for a row that exists, each lane with the amax of its part.
__device__ __forceinline__ void report_row(float* lines, int64_t row, uint32_t amax) {
  amax = warp_max(amax);
  if (threadIdx.x % kWarp == 0) {
    atomicMax(reinterpret_cast<uint32_t*>(lines) + row, amax);
  }
}

// Collects a strip's amaxes as its rows are written.
template <Dtype kDtype>
struct Reporter {
  Octet<kDtype> of_columns{};

  // The whole warp calls this for a row that exists. `values` has zeros past the last column.
  __device__ __forceinline__ void add(const AmaxReport& report, int64_t row,
                                      const Octet<kDtype>& values) {
    of_columns.raise_to(values);
    if (report.lines != nullptr) {
      report_row(report.lines, row, values.amax());
    }
  }

  // The whole warp reports its columns. Returns the strip's amax.
  __device__ __forceinline__ uint32_t finish(const AmaxReport& report,
                                             const Strip<kDtype>& strip) const {
    if (report.lines != nullptr) {
      uint32_t amaxes[kOctet];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        amaxes[i] = magnitude(of_columns[i]);
      }
      // Every block hits these addresses. Eight lanes on one 32-byte sector make one request.
      transpose_in_groups(amaxes);
      const int lane = static_cast<int>(threadIdx.x) % kOctet;
      int64_t column = strip.column + (lane - (lane * kOctet));
#pragma unroll
      for (const uint32_t amax : amaxes) {
        if (column < strip.width) {
          atomicMax(reinterpret_cast<uint32_t*>(report.lines) + strip.rows + column, amax);
        }
        column += kOctet;
      }
    }
    return of_columns.amax();
  }
};

// The whole block calls this with its amax.
__device__ __forceinline__ void report_block(const AmaxReport& report, uint32_t amax) {
  if (report.candidates != nullptr) {
    write_candidates(report.candidates, kAmaxCandidates, amax);
  }
}

inline void clear_lines(const AmaxReport& report, const Matrix& x, cudaStream_t stream) {
  if (report.lines != nullptr) {
    clear(report.lines, (x.rows + x.columns) * sizeof(float), stream);
  }
}

}  // namespace torchfp8::cuda
