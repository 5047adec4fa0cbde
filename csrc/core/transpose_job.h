// The transposition of FP8 data. A tile that is a square or the whole matrix has the same elements
// in both orientations, so codes and scales only change places.
//
// Note [Transposing MX]
// A square of 32x32 holds 32 tiles of each orientation. All of the transpose's take the largest of
// the given scales, and each code is divided by the power of two that its scale gained. That is
// exact unless the code falls among the subnormals, and it needs no amax of the data.
#pragma once

#include "core/quantize_job.h"

namespace torchfp8 {

// `x` is not empty, and its extent includes the padding.
struct TransposeJob {
  Quantized x;
  uint8_t* data;  // [x.extent.depth, x.extent.lines]
  void* scale;
};

// Not for MX. Call it once for each block of x, with the block's first element.
TORCHFP8_INLINE void transpose_scale(const TransposeJob& job, int64_t line, int64_t depth) {
  if (job.x.scaling.tile.is_square() || (line == 0 && depth == 0)) {
    const Extent flipped{.lines = job.x.extent.depth, .depth = job.x.extent.lines};
    // NOLINTNEXTLINE(readability-suspicious-call-argument): lines and depth trade places.
    store_scale({.scaling = job.x.scaling, .scale = job.scale}, flipped, depth, line,
                job.x.scale_at(line, depth));
  }
}

constexpr int kMxSquare = 32;

// The scales of one patch of 16x16 codes. It may lie past the data, within a block's padding.
class MxPatch {
 public:
  TORCHFP8_INLINE MxPatch(const TransposeJob& job, int64_t line, int64_t depth)
      : line_(line), depth_(depth) {
    const uint8_t* square =
        static_cast<const uint8_t*>(job.x.scale) +
        scale_index(layout(), job.x.extent, line - (line % kMxSquare), depth / kMxSquare);
    for (int i = 0; i < kMxSquare; ++i) {
      largest_ = larger<uint32_t>(largest_, square[i * kLinePitch]);
    }
    exponents_ = square + ((line % kMxSquare) * kLinePitch);
  }

  // For the codes of the patch's i-th line.
  TORCHFP8_INLINE float multiplier(int i) const {
    return from_bits((127U - smaller(largest_ - exponents_[i * kLinePitch], 127U)) << 23U);
  }

  // Call it for each patch of each block, so that the scales' padding is written too.
  TORCHFP8_INLINE void store_scales(const TransposeJob& job) const {
    if (line_ % kMxSquare != 0) {
      return;
    }
    const Extent flipped{.lines = job.x.extent.depth, .depth = job.x.extent.lines};
    uint8_t* target = static_cast<uint8_t*>(job.scale) +
                      scale_index(layout(), flipped, depth_, line_ / kMxSquare);
    const bool has_data = line_ < job.x.extent.lines && depth_ < job.x.extent.depth;
    for (int j = 0; j < kPadding; ++j) {
      target[j * kLinePitch] = has_data ? largest_ : 0;
    }
  }

 private:
  // A constant, so that scale_index folds to its one case.
  TORCHFP8_INLINE static constexpr Scaling layout() {
    return {.tile = {.rows = 1, .columns = kMxSquare}, .rounding = Rounding::kE8M0};
  }

  // Between the scales of neighbouring lines of one square.
  static constexpr int64_t kLinePitch = 16;

  int64_t line_;
  int64_t depth_;
  const uint8_t* exponents_ = nullptr;
  uint32_t largest_ = 0;
};

}  // namespace torchfp8
