#include "cpu/cast_block.h"

namespace torchfp8::cpu {
namespace {

constexpr std::array<float, kBlock> kZeros{};

bool has_one_scale(const Orientation& side) {
  return side.data != nullptr && side.amax != nullptr && side.scaling.tile.is_tensor();
}

bool measures_square(const Orientation& side) {
  return side.measures() && side.scaling.tile.is_square();
}

bool measures_runs(const Orientation& side) {
  return side.measures() && side.scaling.tile.rows == 1;
}

// How many lines need settling. Only MX scales are padded to whole blocks.
int lines_to_settle(const Orientation& side, int lines) {
  if (side.scaling.is_mx()) {
    return kBlock;
  }
  return side.scaling.tile.rows == 1 ? lines : 1;
}

void clear_line_amax(const Orientation& side, int64_t lines) {
  if (side.measures() && side.scaling.tile.spans_axis()) {
    std::fill_n(side.tile_amax, lines, 0.0F);
  }
}

}  // namespace

uint32_t supplied_tensor_amax(const Orientation& side) {
  if (side.amax == nullptr || !side.scaling.tile.is_tensor()) {
    return 0;
  }
  return side.is_known() ? magnitude(*side.known) : largest_magnitude(side.amax, side.candidates);
}

void clear_line_amaxes(const CastTarget& target) {
  clear_line_amax(target.rows, target.height);
  clear_line_amax(target.columns, target.width);
}

void Block::load(const Lanes& lanes, const Matrix& x, BlockPlace from) {
  const int64_t first_row = from.first_row();
  const int64_t first_column = from.first_column();
  const int64_t rows = std::min<int64_t>(kBlock, x.rows - first_row);
  const int64_t columns = std::min<int64_t>(kBlock, x.columns - first_column);
  // Widened rows are read from a copy, so the next block is asked for here.
  const bool prefetch = x.dtype != Dtype::kFloat32 && x.column_stride == 1 &&
                        first_column + kBlock + kBlock <= x.columns;
  rows_.fill(kZeros.data());
  for (int i = 0; i < rows; ++i) {
    rows_[i] = read_run(lanes, x, first_row + i, first_column, columns, own_row(i));
    for (int byte = 0; prefetch && byte < kBlock * element_bytes(x.dtype); byte += kCacheLine) {
      __builtin_prefetch(address_of(x, first_row + i, first_column + kBlock) + byte, 0, 2);
    }
  }
}

void Block::reset(int rows) {
  for (int i = 0; i < kBlock; ++i) {
    rows_[i] = i < rows ? own_row(i) : kZeros.data();
  }
}

BlockCaster::BlockCaster(const Lanes& lanes, const CastTarget& target)
    : lanes_(lanes),
      target_(target),
      rows_amax_(supplied_tensor_amax(target.rows)),
      columns_amax_(supplied_tensor_amax(target.columns)),
      reuses_rows_(has_one_scale(target.rows) && has_one_scale(target.columns) &&
                   target.rows.scaling == target.columns.scaling && rows_amax_ == columns_amax_ &&
                   target.rows_written == padded(target.height)) {}

void BlockCaster::cast(const Block& block, BlockPlace to) {
  block_ = &block;
  first_row_ = to.first_row();
  first_column_ = to.first_column();
  height_ = static_cast<int>(padded(std::min<int64_t>(kBlock, target_.height - first_row_)));
  width_ = static_cast<int>(padded(std::min<int64_t>(kBlock, target_.width - first_column_)));
  if (target_.block_amax != nullptr || measures_square(target_.rows) ||
      measures_square(target_.columns)) {
    measure_block(to.index);
  }
  if (target_.column_sums != nullptr) {
    sum_columns();
  }
  if (target_.rows.wanted()) {
    quantize_rows();
  }
  if (target_.columns.wanted()) {
    quantize_columns();
  }
}

// A part of one of the block's rows. Reading it asks for the same part of the next block.
Run BlockCaster::run_of(int row, int first, int count) const {
  return {block_->row(row) + first, Dtype::kFloat32, count, kBlock * sizeof(float)};
}

void BlockCaster::measure_block(unsigned index) {
  block_amax_ = 0;
  for (int i = 0; i < height_; ++i) {
    block_amax_ = larger(block_amax_, lanes_.amax(run_of(i, 0, width_)));
  }
  if (target_.block_amax != nullptr) {
    target_.block_amax[index] = from_bits(block_amax_);
  }
}

// In the CUDA kernel's order, eight rows at a time, for the same rounding.
void BlockCaster::sum_columns() const {
  std::array<float, kBlock> sums{};
  for (int first = 0; first < height_; first += 8) {
    for (int j = 0; j < width_; ++j) {
      float sum = 0;
      for (int i = first; i < first + 8; ++i) {
        sum += block_->row(i)[j];
      }
      sums[j] += sum;
    }
  }
  std::copy_n(sums.begin(), std::min<int64_t>(kBlock, target_.width - first_column_),
              target_.column_sums + (first_row_ / kBlock * target_.width) + first_column_);
}

float BlockCaster::settle(const Orientation& side, Extent extent, int64_t line, int64_t depth,
                          uint32_t run_amax) const {
  const Tile tile = side.scaling.tile;
  if (side.measures() && tile.spans_axis()) {
    if (line < extent.lines) {
      raise_atomically(side.tile_amax[line], run_amax);
    }
    return 0;
  }
  if (tile.is_tensor()) {
    return settle_run(side, extent, line, depth,
                      &side == &target_.rows ? rows_amax_ : columns_amax_);
  }
  return settle_run(side, extent, line, depth, tile.is_square() ? block_amax_ : run_amax);
}

void BlockCaster::quantize_rows() {
  const Orientation& side = target_.rows;
  const Extent extent{.lines = target_.height, .depth = target_.width};
  const int run = run_length(side.scaling.tile);
  const int lines = lines_to_settle(side, height_);
  float multiplier = 0;
  for (int i = 0; i < std::max(lines, height_); ++i) {
    for (int first = 0; first < kBlock; first += run) {
      const int count = std::clamp(width_ - first, 0, run);
      const Run values = run_of(i, std::min(first, width_), count);
      if (i < lines) {
        multiplier = settle(side, extent, first_row_ + i, first_column_ + first,
                            measures_runs(side) ? lanes_.amax(values) : 0);
      }
      if (side.data != nullptr && first_row_ + i < target_.rows_written && count > 0) {
        const int64_t offset = ((first_row_ + i) * padded(extent.depth)) + first_column_ + first;
        lanes_.encode(values, &multiplier, false, side.scaling.format, side.data + offset);
      }
    }
  }
}

void BlockCaster::quantize_columns() {
  const Orientation& side = target_.columns;
  const Extent extent{.lines = target_.width, .depth = target_.height};
  const int run = run_length(side.scaling.tile);
  const int lines = lines_to_settle(side, width_);
  for (int first = 0; first < kBlock; first += run) {
    const int end = std::min(first + run, height_);
    std::array<uint32_t, kBlock> amax{};
    for (int i = first; measures_runs(side) && i < end; ++i) {
      lanes_.raise(block_->row(i), width_, amax.data());
    }
    std::array<float, kBlock> multipliers;
    for (int j = 0; j < lines; ++j) {
      multipliers[j] = settle(side, extent, first_column_ + j, first_row_ + first, amax[j]);
    }
    for (int i = first; side.data != nullptr && !reuses_rows_ && i < end; ++i) {
      lanes_.encode(run_of(i, 0, width_), multipliers.data(), lines > 1, side.scaling.format,
                    &codes_[static_cast<size_t>(i) * kBlock]);
    }
  }
  if (reuses_rows_) {
    const int64_t pitch = padded(target_.width);
    write_transposed(target_.rows.data + (first_row_ * pitch) + first_column_, pitch);
  } else if (side.data != nullptr) {
    write_transposed(codes_.data(), kBlock);
  }
}

void BlockCaster::write_transposed(const uint8_t* codes, int64_t codes_pitch) const {
  uint8_t* data = target_.columns.data;
  const int64_t pitch = target_.columns_pitch;
  for (int64_t j = 0; j < width_; j += kPadding) {
    for (int64_t i = 0; i < height_; i += kPadding) {
      lanes_.transpose(codes + (i * codes_pitch) + j, codes_pitch,
                       data + ((first_column_ + j) * pitch) + first_row_ + i, pitch);
    }
  }
}

}  // namespace torchfp8::cpu
