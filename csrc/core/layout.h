// Where quantized data and scales lie in memory. These are cuBLASLt's layouts, on every device.
#pragma once

#include "core/scaling.h"

namespace torchfp8 {

// Both sides of FP8 data are padded to a multiple of this, as if the input had zeros there.
constexpr int kPadding = 16;
// Kernels work on square blocks of this side. Each tile lies within one or spans a whole axis.
constexpr int kBlock = 128;
// The scales of 128x128 tiles are padded along K to a multiple of this.
constexpr int kSquareScalePadding = 4;
// MX scales come in groups of 128 rows by 4 tiles.
constexpr int kSwizzleGroup = 512;

// Templates, so that symbolic sizes pass through the same formulas.
template <class Int>
TORCHFP8_INLINE constexpr Int ceil_div(const Int& value, int divisor) {
  return (value + (divisor - 1)) / divisor;
}

template <class Int>
TORCHFP8_INLINE constexpr Int round_up(const Int& value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class Int>
TORCHFP8_INLINE constexpr Int padded(const Int& size) {
  return round_up(size, kPadding);
}

template <class Int>
TORCHFP8_INLINE constexpr Int tile_count(const Int& size, int tile_side) {
  return tile_side == 0 ? Int(1) : ceil_div(size, tile_side);
}

// A quantized matrix's logical size. Each of its `lines` is `depth` long and runs along K.
struct Extent {
  int64_t lines;
  int64_t depth;
};

template <class Int>
TORCHFP8_INLINE constexpr Int scale_count(const Scaling& scaling, const Int& lines,
                                          const Int& depth) {
  if (scaling.tile.is_tensor()) {
    return Int(1);
  }
  if (scaling.is_mx()) {
    return ceil_div(lines, kBlock) * ceil_div(depth, kBlock) * kSwizzleGroup;
  }
  const Int along = tile_count(depth, scaling.tile.columns);
  return scaling.tile.is_square() ? ceil_div(lines, kBlock) * round_up(along, kSquareScalePadding)
                                  : padded(lines) * along;
}

// The position of the scale of the `along`-th tile of `line`.
TORCHFP8_INLINE int64_t scale_index(const Scaling& scaling, Extent extent, int64_t line,
                                    int64_t along) {
  if (scaling.tile.is_tensor()) {
    return 0;
  }
  const int64_t blocks_deep = ceil_div(extent.depth, kBlock);
  if (scaling.is_mx()) {
    const int64_t group = ((line / kBlock) * blocks_deep) + (along / 4);
    return (kSwizzleGroup * group) + (16 * (line % 32)) + (4 * ((line % kBlock) / 32)) +
           (along % 4);
  }
  if (scaling.tile.is_square()) {
    return ((line / kBlock) * round_up(blocks_deep, kSquareScalePadding)) + along;
  }
  return (along * padded(extent.lines)) + line;
}

// Which tile of its line holds the element at `depth`.
TORCHFP8_INLINE int64_t tile_along(Tile tile, int64_t depth) {
  if (tile.spans_axis()) {
    return 0;
  }
  return tile.columns == kBlock ? depth / kBlock : depth / 32;
}

// Padded FP8 data with its scales, as the quantize kernels write them.
struct Quantized {
  const uint8_t* data;
  const void* scale;
  Scaling scaling;
  Extent extent;

  TORCHFP8_INLINE float scale_at(int64_t line, int64_t depth) const {
    const int64_t index = scale_index(scaling, extent, line, tile_along(scaling.tile, depth));
    return scaling.is_mx() ? decode_e8m0(static_cast<const uint8_t*>(scale)[index])
                           : static_cast<const float*>(scale)[index];
  }
};

}  // namespace torchfp8
