// One pass over a matrix, described as plain data, and the per-tile step that both devices share.
#pragma once

#include "core/layout.h"
#include "core/normalization.h"

namespace torchfp8 {

// A whole tensor's amax travels as this many candidates, whose maximum it is. The consumer reduces
// them, which spares the producer atomics, a cleared buffer and a second launch.
constexpr int kAmaxCandidates = 512;

// Strides are in elements, and may be anything.
struct Matrix {
  const void* data;
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

inline Matrix transposed(const Matrix& x) {
  return {x.data, x.dtype, x.columns, x.rows, x.column_stride, x.row_stride};
}

// Whether x's columns are what lies contiguous in memory.
inline bool is_column_major(const Matrix& x) {
  return x.row_stride == 1 && x.column_stride != 1 && x.rows > 1;
}

// The same elements, for readers that ignore their order: a dense matrix becomes one row.
inline Matrix in_memory_order(const Matrix& x) {
  const Matrix m = is_column_major(x) ? transposed(x) : x;
  const bool dense = m.column_stride == 1 && m.row_stride == m.columns;
  return dense ? Matrix{m.data, m.dtype, 1, m.rows * m.columns, 0, 1} : m;
}

// What to produce for one orientation. Null outputs are skipped.
struct Orientation {
  Scaling scaling;
  // Optional sources, one value per tile in row-major order. With neither, tiles are measured,
  // which for `data` needs tiles that fit a block. A whole tensor's `amax` is `candidates` long.
  const float* amax = nullptr;
  int64_t candidates = 1;
  const float* known = nullptr;  // A history's amax. If positive, it replaces a whole tensor's.
  const float* multiplier = nullptr;

  uint8_t* data = nullptr;     // [padded(lines), padded(depth)]
  void* scale = nullptr;       // scale_count() entries, placed by scale_index()
  float* tile_amax = nullptr;  // One per tile in row-major order; not for whole-tensor tiles.

  TORCHFP8_INLINE bool is_known() const { return known != nullptr && *known > 0; }
  TORCHFP8_INLINE bool wanted() const { return data != nullptr || tile_amax != nullptr; }
  TORCHFP8_INLINE bool measures() const {
    return wanted() && amax == nullptr && multiplier == nullptr;
  }
};

// `x` is not empty.
struct QuantizeJob {
  Matrix x;
  Orientation rows;              // x itself
  Orientation columns;           // x transposed
  float* block_amax = nullptr;   // One for each block.
  float* column_sums = nullptr;  // [blocks down, x.columns]: each block's share of the sums

  // `x` may be a band of a taller matrix, which all of the above then describe. Each band but the
  // last is a multiple of kBlock high, and they are quantized from the top down.
  int64_t rows_above = 0;
  int64_t rows_below = 0;

  // With statistics, what is quantized is the output of x's norm, rounded to x's dtype. `x` is then
  // as NormJob has it.
  const RowStatistics* statistics = nullptr;
  Affine affine;

  TORCHFP8_INLINE int64_t height() const { return rows_above + x.rows + rows_below; }
  // Whether it is about `x` as that is, and nothing else.
  bool is_plain() const { return height() == x.rows && statistics == nullptr; }
};

// The same work, arranged so that a transposed input is read along its memory.
inline QuantizeJob oriented_for_memory(const QuantizeJob& job) {
  if (!is_column_major(job.x) || job.column_sums != nullptr || !job.is_plain()) {
    return job;
  }
  return {.x = transposed(job.x),
          .rows = job.columns,
          .columns = job.rows,
          .block_amax = job.block_amax};
}

// Where the casts of a `height` by `width` matrix go, whatever its elements come from: memory, or a
// producer's arithmetic. What QuantizeJob has too means the same.
struct CastTarget {
  int64_t height;
  int64_t width;
  const Orientation& rows;
  const Orientation& columns;
  float* block_amax;
  float* column_sums;
  // A group of tokens shares its buffers with other groups, and sets these.
  int64_t rows_written = padded(height);
  int64_t columns_pitch = padded(height);
};

TORCHFP8_INLINE CastTarget target_of(const QuantizeJob& job) {
  return {job.height(), job.x.columns, job.rows, job.columns, job.block_amax, job.column_sums};
}

// A block's position in a matrix. The one that it is read from and the one that it is cast into
// each have their own.
struct BlockPlace {
  unsigned down;
  unsigned across;
  unsigned index;  // In row-major order.

  static TORCHFP8_INLINE BlockPlace at(unsigned index, unsigned blocks_across) {
    return {index / blocks_across, index % blocks_across, index};
  }
  TORCHFP8_INLINE int64_t first_row() const { return int64_t{down} * kBlock; }
  TORCHFP8_INLINE int64_t first_column() const { return int64_t{across} * kBlock; }
};

// Where a block of a band lies in the whole matrix.
TORCHFP8_INLINE BlockPlace place_in_target(const QuantizeJob& job, BlockPlace from,
                                           unsigned blocks_across) {
  const auto above = static_cast<unsigned>(static_cast<uint64_t>(job.rows_above) / kBlock);
  return {from.down + above, from.across, from.index + (above * blocks_across)};
}

// The width of the runs within a block that share a scale.
TORCHFP8_INLINE int run_length(Tile tile) { return tile.spans_axis() ? kBlock : tile.columns; }

TORCHFP8_INLINE void store_scale(const Orientation& side, Extent extent, int64_t line,
                                 int64_t depth, float value) {
  const Tile tile = side.scaling.tile;
  const int64_t along = tile_along(tile, depth);
  const int64_t index = scale_index(side.scaling, extent, line, along);
  if (side.scaling.is_mx()) {
    static_cast<uint8_t*>(side.scale)[index] = encode_e8m0(value);
    return;
  }
  if (line >= padded(extent.lines) || depth >= extent.depth) {
    return;
  }
  float* scale = static_cast<float*>(side.scale) + index;
  scale[0] = value;
  if (tile.is_square() && depth + kBlock >= extent.depth) {
    for (int64_t next = 1; (along + next) % kSquareScalePadding != 0; ++next) {
      scale[next] = 0;
    }
  }
}

// Settles the run that starts at (line, depth), and returns its multiplier. The tile's first run
// also writes the tile's outputs. Call it for every run of every block, those past the edge too:
// they write the padding. `amax` is the tile's if it is measured or a whole tensor's. Measured
// whole rows are left to the caller, since their amax comes from several blocks.
TORCHFP8_INLINE float settle_run(const Orientation& side, Extent extent, int64_t line,
                                 int64_t depth, uint32_t amax) {
  const Tile tile = side.scaling.tile;
  const int64_t band = tile.is_tensor() ? 0 : (tile.is_square() ? line / kBlock : line);
  const int64_t tiles_deep = tile_along(tile, extent.depth - 1) + 1;
  const int64_t index = (band * tiles_deep) + tile_along(tile, depth);
  const bool exists = (tile.rows != 1 || line < extent.lines) && depth < extent.depth;
  if (side.multiplier != nullptr) {
    return exists ? side.multiplier[index] : 0.0F;
  }
  if (side.amax != nullptr && !tile.is_tensor()) {
    amax = exists ? magnitude(side.amax[index]) : 0;
  }
  const Factors factors = factors_for(amax, side.scaling);
  const bool first_line = tile.rows == 1 || (tile.is_square() ? line % kBlock : line) == 0;
  if (first_line && (depth == 0 || !tile.spans_axis())) {
    if (side.scale != nullptr) {
      store_scale(side, extent, line, depth, factors.scale);
    }
    if (side.tile_amax != nullptr && exists) {
      side.tile_amax[index] = from_bits(amax);
    }
  }
  return factors.multiplier;
}

}  // namespace torchfp8
