#include "cpu/bf16_gemm.h"

#include <algorithm>
#include <array>

#include "cpu/bf16_lanes.h"

namespace torchfp8::cpu {
namespace {

// A larger tile decodes each operand less often. With these, its sums and its rows of A nearly fill
// an L2 cache of 1 MB.
constexpr int kMostRows = 288;
constexpr int kMostStrips = 6;
constexpr int kMostColumns = kMostStrips * kStripWidth;
// Below this many multiplications, waking a thread costs more than it saves.
constexpr double kProductsPerThread = 1 << 20;

float mantissa_at(const Quantized& x, int64_t line, int64_t depth) {
  return x.scaling.is_mx() ? 1 : SplitScale(x.scale_at(line, depth)).mantissa;
}

// The depth of x's tiles, if any of them has a scale that is no power of two. Else 0.
int run_of_mantissas(const Quantized& x, int64_t lines) {
  const Tile tile = x.scaling.tile;
  if (tile.spans_axis() || x.scaling.is_mx()) {
    return 0;
  }
  for (int64_t depth = 0; depth < x.extent.depth; depth += tile.columns) {
    for (int64_t line = 0; line < lines; line += tile.rows) {
      if (mantissa_at(x, line, depth) != 1) {
        return tile.columns;
      }
    }
  }
  return 0;
}

// The `index`-th of `parts` nearly equal shares of `count` units.
struct Share {
  int64_t first;
  int size;

  Share(int64_t index, int64_t parts, int64_t count, int unit) {
    const int64_t units = ceil_div(count, unit);
    first = units * index / parts * unit;
    size = static_cast<int>(std::min(count, units * (index + 1) / parts * unit) - first);
  }
};

void read_mantissas(const Quantized& x, Share lines, int64_t depth, float* mantissas) {
  for (int i = 0; i < padded(lines.size); ++i) {
    mantissas[i] = mantissa_at(x, lines.first + i, depth);
  }
}

}  // namespace

// One tile of the output, and the workspace in which it is summed.
class Bf16Gemm::TileSums {
 public:
  TileSums(const Bf16Gemm& gemm, int64_t index, std::byte* workspace)
      : job_(gemm.job_),
        run_(gemm.run_),
        rows_(index / gemm.tiles_across_, gemm.tiles_down_, job_.m, kPadding),
        columns_(index % gemm.tiles_across_, gemm.tiles_across_, job_.n, kStripWidth),
        strip_size_(ptrdiff_t{gemm.tile_rows_} * kStripWidth),
        a_(reinterpret_cast<uint16_t*>(workspace)),
        b_(a_ + (ptrdiff_t{gemm.tile_rows_} * kDecodedPitch)),
        sums_(reinterpret_cast<float*>(b_ + (ptrdiff_t{kStepDepth} * kStripWidth))),
        run_sums_(sums_ + (gemm.tile_strips_ * strip_size_)) {}

  void sum() {
    const int64_t whole = padded(job_.a.extent.depth);
    const int step = run_ == 0 ? kStepDepth : run_;
    for (int64_t first = 0; first < whole; first += step) {
      const int64_t depth = std::min<int64_t>(step, whole - first);
      decode_rows(job_.a, {rows_.first, padded(rows_.size), first, depth}, a_);
      if (run_ != 0 || first == 0) {
        read_mantissas(job_.a, rows_, first, of_rows_.data());
        read_mantissas(job_.b, columns_, first, of_columns_.data());
      }
      for (int column = 0; column < columns_.size; column += kStripWidth) {
        add_strip(column, first, depth);
      }
    }
    if (run_ != 0) {  // The sums have them already.
      of_rows_.fill(1);
      of_columns_.fill(1);
    }
  }

  void write() const {
    const Lanes& lanes = best_lanes();
    const int64_t bytes = element_bytes(job_.dtype);
    const bool adds = job_.accumulates || job_.bias != nullptr;
    std::array<float, kMostColumns> buffer;
    for (int row = 0; row < rows_.size; ++row) {
      char* out = static_cast<char*>(job_.out) +
                  ((((rows_.first + row) * job_.n) + columns_.first) * bytes);
      float* values = job_.dtype == Dtype::kFloat32 ? reinterpret_cast<float*>(out) : buffer.data();
      if (job_.bias != nullptr) {
        lanes.widen(static_cast<const char*>(job_.bias) + (columns_.first * bytes), job_.dtype,
                    columns_.size, values);
      } else if (job_.accumulates && values == buffer.data()) {
        lanes.widen(out, job_.dtype, columns_.size, values);
      }
      rescale_row(sums_ + (ptrdiff_t{row} * kStripWidth), strip_size_, of_rows_[row],
                  of_columns_.data(), columns_.size, adds, values);
      if (values == buffer.data()) {
        lanes.narrow(values, columns_.size, job_.dtype, out);
      }
    }
  }

 private:
  float* strip_at(int column) const { return sums_ + (column / kStripWidth * strip_size_); }

  void add_strip(int column, int64_t first, int64_t depth) const {
    const int width = padded(std::min(kStripWidth, columns_.size - column));
    decode_strip(job_.b, {columns_.first + column, width, first, depth}, b_);
    job_.multiply({.rows = padded(rows_.size),
                   .columns = width,
                   .depth = static_cast<int>(round_up(depth, kDecodedRun)),
                   .adds = run_ == 0 && first > 0,
                   .a = a_,
                   .b = b_,
                   .sums = run_ == 0 ? strip_at(column) : run_sums_});
    for (ptrdiff_t row = 0; run_ != 0 && row < rows_.size; ++row) {
      rescale_row(run_sums_ + (row * kStripWidth), 0, of_rows_[row], &of_columns_[column], width,
                  first > 0, strip_at(column) + (row * kStripWidth));
    }
  }

  const Bf16GemmJob& job_;
  int run_;
  Share rows_;
  Share columns_;
  ptrdiff_t strip_size_;
  uint16_t* a_;
  uint16_t* b_;
  float* sums_;      // Strip after strip.
  float* run_sums_;  // One strip's, before its mantissas.
  std::array<float, kMostRows> of_rows_;
  std::array<float, kMostColumns> of_columns_;
};

Bf16Gemm::Bf16Gemm(const Bf16GemmJob& job, int most_threads)
    : job_(job),
      tiles_down_(ceil_div(job.m, kMostRows)),
      tiles_across_(ceil_div(job.n, kMostColumns)) {
  const double products =
      static_cast<double>(padded(job.m) * job.n) * static_cast<double>(job.a.extent.depth);
  threads_ = static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, most_threads));
  const int64_t bands = ceil_div(job.m, kPadding);
  const int64_t strips = ceil_div(job.n, kStripWidth);
  // Smaller tiles, while an eighth or more of the threads' time would be idle in the last round.
  while (tiles() * 8 <= round_up(tiles(), threads_) * 7 && tiles() < bands * strips) {
    const bool is_tall = job.m * tiles_across_ > job.n * tiles_down_;
    ++(tiles_across_ == strips || (is_tall && tiles_down_ < bands) ? tiles_down_ : tiles_across_);
  }
  threads_ = static_cast<int>(std::min<int64_t>(threads_, tiles()));
  tile_rows_ = static_cast<int>((bands + tiles_down_ - 1) / tiles_down_) * kPadding;
  tile_strips_ = static_cast<int>((strips + tiles_across_ - 1) / tiles_across_);
  const int of_a = run_of_mantissas(job.a, job.m);
  const int of_b = run_of_mantissas(job.b, job.n);
  run_ = of_a == 0 || of_b == 0 ? std::max(of_a, of_b) : std::min(of_a, of_b);
}

size_t Bf16Gemm::workspace_bytes() const {
  const size_t rows = tile_rows_;
  const size_t strips = tile_strips_ + (run_ == 0 ? 0 : 1);
  return (((rows * kDecodedPitch) + (size_t{kStepDepth} * kStripWidth)) * sizeof(uint16_t)) +
         (strips * rows * kStripWidth * sizeof(float));
}

void Bf16Gemm::compute_tile(int64_t index, std::byte* workspace) const {
  TileSums tile(*this, index, workspace);
  tile.sum();
  tile.write();
}

}  // namespace torchfp8::cpu
