// A thread block owns 128x128 elements, and each of its 16x16 threads keeps an 8x8 patch of them
// in registers. A warp's load covers two rows of 128 consecutive elements.
#pragma once

#include "cuda/line_table.cuh"

namespace torchfp8::cuda {

constexpr int kCastThreads = kPatches * kPatches;

template <Dtype kDtype>
struct Patch {
  Octet<kDtype> rows[kOctet];

  __device__ __forceinline__ Patch with_nan_for_infinity() const {
    Patch result;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      result.rows[i] = rows[i].with_nan_for_infinity();
    }
    return result;
  }
};

// The position of the calling thread's patch in its block.
__device__ __forceinline__ int patch_down() { return static_cast<int>(threadIdx.x) / kPatches; }
__device__ __forceinline__ int patch_across() { return static_cast<int>(threadIdx.x) % kPatches; }

// Zeros outside the matrix.
// `kShifted` is for rows of adjacent 16-bit elements that start off the 16-byte boundaries.
template <Dtype kDtype, bool kShifted>
__device__ __forceinline__ Patch<kDtype> load_patch(const Matrix& x, bool vectorizable,
                                                    const BlockPlace& at) {
  const int64_t row = at.first_row() + (int64_t{patch_down()} * kOctet);
  const int64_t column = at.first_column() + (int64_t{patch_across()} * kOctet);
  const bool has_vectors =
      kShifted ? has_room_to_shift(x, column) : vectorizable && column + kOctet <= x.columns;
  Patch<kDtype> patch;
  if (has_vectors && row + kOctet <= x.rows) {
    // No branch between the loads, so that all are in flight at once.
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const int64_t offset = ((row + i) * x.row_stride) + column;
      if constexpr (kShifted) {  // `row` is a multiple of 8, so the whole grid has the same shifts.
        patch.rows[i] = Octet<kDtype>::load_shifted(x.data, offset, shift_of_row(x, i));
      } else {
        patch.rows[i] = Octet<kDtype>::load(x.data, offset);
      }
    }
  } else {
    Matrix edge = x;
    if constexpr (kShifted) {
      edge.column_stride = 1;  // As a constant, it spares each element's address two registers.
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      patch.rows[i] = load_octet<kDtype>(edge, !kShifted && vectorizable, row + i, column);
    }
  }
  return patch;
}

}  // namespace torchfp8::cuda
