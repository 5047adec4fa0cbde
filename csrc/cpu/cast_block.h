// The cast of one block of 128x128, which stays in cache while it is measured and converted for
// both orientations. It is the end of the quantize kernel, and of each producer that writes FP8.
#pragma once

#include <array>

#include "cpu/traversal.h"

namespace torchfp8::cpu {

constexpr int kCacheLine = 64;

// A block's elements as fp32. Its arrays are left uninitialised: clearing them would cost a small
// tensor more than quantizing it.
class Block {
 public:
  // Zeros outside the matrix. Rows of fp32 stay where they are.
  void load(const Lanes& lanes, const Matrix& x, BlockPlace from);

  // Makes this a block of `rows` rows that the caller writes through own_row(), zeros up to the
  // padded width included.
  void reset(int rows);
  float* own_row(int index) { return own_[index].data(); }

  const float* row(int index) const { return rows_[index]; }

 private:
  std::array<const float*, kBlock> rows_;
  alignas(kCacheLine) std::array<std::array<float, kBlock>, kBlock> own_;
};

// One thread's working memory and its steps, for any number of blocks of one target.
class BlockCaster {
 public:
  BlockCaster(const Lanes& lanes, const CastTarget& target);

  void cast(const Block& block, BlockPlace to);

 private:
  Run run_of(int row, int first, int count) const;
  void measure_block(unsigned index);
  void sum_columns() const;
  float settle(const Orientation& side, Extent extent, int64_t line, int64_t depth,
               uint32_t run_amax) const;
  void quantize_rows();
  void quantize_columns();
  void write_transposed(const uint8_t* codes, int64_t codes_pitch) const;

  const Lanes& lanes_;
  CastTarget target_;
  uint32_t rows_amax_;
  uint32_t columns_amax_;
  bool reuses_rows_;  // Whether the columns are the same bytes, transposed.

  const Block* block_ = nullptr;
  int64_t first_row_ = 0;
  int64_t first_column_ = 0;
  int height_ = 0;  // With padding.
  int width_ = 0;
  uint32_t block_amax_ = 0;
  alignas(kCacheLine) std::array<uint8_t, size_t{kBlock} * kBlock> codes_;
};

// 0 unless the side is scaled by a whole tensor's amax that was given.
uint32_t supplied_tensor_amax(const Orientation& side);

// Whole lines are measured by atomics, which start from zero. Call this before the first block.
void clear_line_amaxes(const CastTarget& target);

}  // namespace torchfp8::cpu
