// The transposition of FP8 data whose tiles are squares or the whole matrix. Such a tile has the
// same elements in both orientations, so codes and scales only change places.
#pragma once

#include "core/quantize_job.h"

namespace torchfp8 {

// `x` is not empty, and its extent includes the padding.
struct TransposeJob {
  Quantized x;
  uint8_t* data;  // [x.extent.depth, x.extent.lines]
  void* scale;
};

// Call it once for each block of x, with the block's first element.
TORCHFP8_INLINE void transpose_scale(const TransposeJob& job, int64_t line, int64_t depth) {
  if (job.x.scaling.tile.is_square() || (line == 0 && depth == 0)) {
    const Extent flipped{.lines = job.x.extent.depth, .depth = job.x.extent.lines};
    // NOLINTNEXTLINE(readability-suspicious-call-argument): lines and depth trade places.
    store_scale({.scaling = job.x.scaling, .scale = job.scale}, flipped, depth, line,
                job.x.scale_at(line, depth));
  }
}

}  // namespace torchfp8
