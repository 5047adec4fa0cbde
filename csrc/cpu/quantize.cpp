// Quantizes in blocks of 128x128, as the CUDA kernel does: each is read once and stays in cache
// while it is measured and converted for both orientations.
#include <array>

#include "cpu/kernels.h"
#include "cpu/traversal.h"

namespace torchfp8::cpu {
namespace {

constexpr int kCacheLine = 64;
constexpr std::array<float, kBlock> kZeros{};

uint32_t supplied_tensor_amax(const Orientation& side) {
  return side.amax != nullptr && side.scaling.tile.is_tensor()
             ? largest_magnitude(side.amax, side.candidates)
             : 0;
}

// One thread's working memory and its steps.
class BlockQuantizer {
 public:
  BlockQuantizer(const QuantizeJob& job, const Lanes& lanes)
      : job_(job),
        lanes_(lanes),
        rows_amax_(supplied_tensor_amax(job.rows)),
        columns_amax_(supplied_tensor_amax(job.columns)),
        reuses_rows_(has_one_scale(job.rows) && has_one_scale(job.columns) &&
                     job.rows.scaling == job.columns.scaling && rows_amax_ == columns_amax_) {}

  void run(int64_t block) {
    const int64_t blocks_across = ceil_div(job_.x.columns, kBlock);
    load(block / blocks_across * kBlock, block % blocks_across * kBlock);
    if (job_.block_amax != nullptr || measures_square(job_.rows) || measures_square(job_.columns)) {
      measure_block(block);
    }
    if (job_.column_sums != nullptr) {
      sum_columns();
    }
    if (job_.rows.wanted()) {
      quantize_rows();
    }
    if (job_.columns.wanted()) {
      quantize_columns();
    }
  }

 private:
  static bool has_one_scale(const Orientation& side) {
    return side.data != nullptr && side.amax != nullptr && side.scaling.tile.is_tensor();
  }

  static bool measures_square(const Orientation& side) {
    return side.measures() && side.scaling.tile.is_square();
  }

  static bool measures_runs(const Orientation& side) {
    return side.measures() && side.scaling.tile.rows == 1;
  }

  // How many lines need settling. Only MX scales are padded to whole blocks.
  static int lines_to_settle(const Orientation& side, int lines) {
    if (side.scaling.is_mx()) {
      return kBlock;
    }
    return side.scaling.tile.rows == 1 ? lines : 1;
  }

  void load(int64_t first_row, int64_t first_column) {
    const Matrix& x = job_.x;
    first_row_ = first_row;
    first_column_ = first_column;
    const int64_t rows = std::min<int64_t>(kBlock, x.rows - first_row);
    const int64_t columns = std::min<int64_t>(kBlock, x.columns - first_column);
    height_ = static_cast<int>(padded(rows));
    width_ = static_cast<int>(padded(columns));
    // Widened rows are read from a copy, so the next block is asked for here.
    const bool prefetch = x.dtype != Dtype::kFloat32 && x.column_stride == 1 &&
                          first_column + kBlock + kBlock <= x.columns;
    row_.fill(kZeros.data());
    for (int i = 0; i < rows; ++i) {
      row_[i] = read_run(lanes_, x, first_row + i, first_column, columns, widened_[i].data());
      for (int byte = 0; prefetch && byte < kBlock * element_bytes(x.dtype); byte += kCacheLine) {
        __builtin_prefetch(address_of(x, first_row + i, first_column + kBlock) + byte, 0, 2);
      }
    }
  }

  // A part of one of the block's rows. Reading it asks for the same part of the next block.
  Run run_of(int row, int first, int count) const {
    return {row_[row] + first, Dtype::kFloat32, count, kBlock * sizeof(float)};
  }

  void measure_block(int64_t block) {
    block_amax_ = 0;
    for (int i = 0; i < height_; ++i) {
      block_amax_ = larger(block_amax_, lanes_.amax(run_of(i, 0, width_)));
    }
    if (job_.block_amax != nullptr) {
      job_.block_amax[block] = from_bits(block_amax_);
    }
  }

  // In the CUDA kernel's order, eight rows at a time, for the same rounding.
  void sum_columns() const {
    std::array<float, kBlock> sums{};
    for (int first = 0; first < height_; first += 8) {
      for (int j = 0; j < width_; ++j) {
        float sum = 0;
        for (int i = first; i < first + 8; ++i) {
          sum += row_[i][j];
        }
        sums[j] += sum;
      }
    }
    std::copy_n(sums.begin(), std::min<int64_t>(kBlock, job_.x.columns - first_column_),
                job_.column_sums + (first_row_ / kBlock * job_.x.columns) + first_column_);
  }

  float settle(const Orientation& side, Extent extent, int64_t line, int64_t depth,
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
                        &side == &job_.rows ? rows_amax_ : columns_amax_);
    }
    return settle_run(side, extent, line, depth, tile.is_square() ? block_amax_ : run_amax);
  }

  void quantize_rows() {
    const Orientation& side = job_.rows;
    const Extent extent{.lines = job_.x.rows, .depth = job_.x.columns};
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
        if (side.data != nullptr && i < height_ && count > 0) {
          const int64_t offset = ((first_row_ + i) * padded(extent.depth)) + first_column_ + first;
          lanes_.encode(values, &multiplier, false, side.scaling.format, side.data + offset);
        }
      }
    }
  }

  void quantize_columns() {
    const Orientation& side = job_.columns;
    const Extent extent{.lines = job_.x.columns, .depth = job_.x.rows};
    const int run = run_length(side.scaling.tile);
    const int lines = lines_to_settle(side, width_);
    for (int first = 0; first < kBlock; first += run) {
      const int end = std::min(first + run, height_);
      std::array<uint32_t, kBlock> amax{};
      for (int i = first; measures_runs(side) && i < end; ++i) {
        lanes_.raise(row_[i], width_, amax.data());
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
      const int64_t pitch = padded(job_.x.columns);
      write_transposed(job_.rows.data + (first_row_ * pitch) + first_column_, pitch);
    } else if (side.data != nullptr) {
      write_transposed(codes_.data(), kBlock);
    }
  }

  void write_transposed(const uint8_t* codes, int64_t codes_pitch) const {
    uint8_t* data = job_.columns.data;
    const int64_t pitch = padded(job_.x.rows);
    for (int64_t j = 0; j < width_; j += kPadding) {
      for (int64_t i = 0; i < height_; i += kPadding) {
        lanes_.transpose(codes + (i * codes_pitch) + j, codes_pitch,
                         data + ((first_column_ + j) * pitch) + first_row_ + i, pitch);
      }
    }
  }

  const QuantizeJob& job_;
  const Lanes& lanes_;
  uint32_t rows_amax_;
  uint32_t columns_amax_;
  bool reuses_rows_;  // Whether the columns are the same bytes, transposed.

  int64_t first_row_ = 0;
  int64_t first_column_ = 0;
  int height_ = 0;  // With padding.
  int width_ = 0;
  uint32_t block_amax_ = 0;
  // Left uninitialised: clearing them would cost a small tensor more than quantizing it.
  std::array<const float*, kBlock> row_;
  alignas(kCacheLine) std::array<std::array<float, kBlock>, kBlock> widened_;
  alignas(kCacheLine) std::array<uint8_t, size_t{kBlock} * kBlock> codes_;
};

void clear_line_amax(const Orientation& side, int64_t lines) {
  if (side.measures() && side.scaling.tile.spans_axis()) {
    std::fill_n(side.tile_amax, lines, 0.0F);
  }
}

// With one known scale for each row and nothing to transpose, blocks would only break the stream.
bool can_stream(const QuantizeJob& job) {
  return job.rows.data != nullptr && !job.rows.measures() && job.rows.scaling.tile.spans_axis() &&
         !job.columns.wanted() && job.block_amax == nullptr && job.column_sums == nullptr;
}

void stream_rows(const QuantizeJob& job, const Lanes& lanes, int64_t begin, int64_t end) {
  constexpr int kRun = 1024;
  const Orientation& side = job.rows;
  const Extent extent{.lines = job.x.rows, .depth = job.x.columns};
  const uint32_t tensor_amax = supplied_tensor_amax(side);
  alignas(kCacheLine) std::array<float, kRun> buffer;
  for (int64_t row = begin; row < end; ++row) {
    const float multiplier = settle_run(side, extent, row, 0, tensor_amax);
    const bool is_padding = row >= extent.lines;
    if (is_padding) {
      buffer.fill(0);
    }
    for (int64_t column = 0; column < extent.depth; column += kRun) {
      const int64_t count = std::min<int64_t>(kRun, extent.depth - column);
      const Run values = is_padding ? Run{buffer.data(), Dtype::kFloat32, padded(count)}
                                    : stream_run(lanes, job.x, row, column, count, buffer.data());
      lanes.encode(values, &multiplier, false, side.scaling.format,
                   side.data + (row * padded(extent.depth)) + column);
    }
  }
}

}  // namespace

void CpuKernels::quantize(const QuantizeJob& job) const {
  if (can_stream(job)) {
    const int64_t rows = padded(job.x.rows);
    in_shares(
        thread_count(threads_, rows, job.x.rows * job.x.columns), rows,
        [&](int /*share*/, int64_t begin, int64_t end) { stream_rows(job, lanes_, begin, end); });
    return;
  }
  clear_line_amax(job.rows, job.x.rows);
  clear_line_amax(job.columns, job.x.columns);
  const int64_t blocks = ceil_div(job.x.rows, kBlock) * ceil_div(job.x.columns, kBlock);
  const int shares = thread_count(threads_, blocks, job.x.rows * job.x.columns);
  in_shares(shares, blocks, [&](int /*share*/, int64_t begin, int64_t end) {
    BlockQuantizer quantizer(job, lanes_);
    for (int64_t block = begin; block < end; ++block) {
      quantizer.run(block);
    }
  });
}

}  // namespace torchfp8::cpu
