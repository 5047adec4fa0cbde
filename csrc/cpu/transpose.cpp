// The transposition of FP8 data, in blocks that stay in the first-level cache.
#include <array>

#include "cpu/kernels.h"
#include "cpu/lanes.h"
#include "cpu/traversal.h"

namespace torchfp8::cpu {
namespace {

using Patch = std::array<std::array<uint8_t, kPadding>, kPadding>;

// Interleaves each row of the upper half with its twin in the lower, which compiles to the
// processor's unpack instructions. Four such rounds transpose the patch.
Patch interleaved(const Patch& patch) {
  constexpr size_t kHalf = kPadding / 2;
  Patch result;
  for (size_t i = 0; i < kHalf; ++i) {
    std::array<uint8_t, size_t{2} * kPadding> pair;
    for (size_t j = 0; j < kPadding; ++j) {
      pair[2 * j] = patch[i][j];
      pair[(2 * j) + 1] = patch[i + kHalf][j];
    }
    std::copy_n(pair.begin(), kPadding, result[2 * i].begin());
    std::copy_n(pair.begin() + kPadding, kPadding, result[(2 * i) + 1].begin());
  }
  return result;
}

void rescale(Patch& patch, const MxPatch& scales, Format format) {
  const Lanes& lanes = best_lanes();
  for (int i = 0; i < kPadding; ++i) {
    if (const float multiplier = scales.multiplier(i); multiplier != 1) {
      std::array<float, kPadding> values;
      lanes.decode(patch[i].data(), kPadding, 1, format, values.data());
      lanes.encode({.data = values.data(), .dtype = Dtype::kFloat32, .count = kPadding},
                   &multiplier, false, format, patch[i].data());
    }
  }
}

void transpose_patch(const TransposeJob& job, int64_t row, int64_t column) {
  const auto [lines, depth] = job.x.extent;
  Patch patch;
  for (int i = 0; i < kPadding; ++i) {
    std::copy_n(job.x.data + ((row + i) * depth) + column, kPadding, patch[i].begin());
  }
  if (job.x.scaling.is_mx()) {
    rescale(patch, MxPatch(job, row, column), job.x.scaling.format);
  }
  patch = interleaved(interleaved(interleaved(interleaved(patch))));
  for (int j = 0; j < kPadding; ++j) {
    std::ranges::copy(patch[j], job.data + ((column + j) * lines) + row);
  }
}

void transpose_block(const TransposeJob& job, int64_t first_row, int64_t first_column) {
  const int64_t end_row = std::min(first_row + kBlock, job.x.extent.lines);
  const int64_t end_column = std::min(first_column + kBlock, job.x.extent.depth);
  for (int64_t column = first_column; column < end_column; column += kPadding) {
    for (int64_t row = first_row; row < end_row; row += kPadding) {
      transpose_patch(job, row, column);
    }
  }
  if (!job.x.scaling.is_mx()) {
    transpose_scale(job, first_row, first_column);
    return;
  }
  for (int row = 0; row < kBlock; row += kMxSquare) {
    for (int column = 0; column < kBlock; column += kPadding) {
      MxPatch(job, first_row + row, first_column + column).store_scales(job);
    }
  }
}

}  // namespace

void CpuKernels::transpose(const TransposeJob& job) const {
  const int64_t down = ceil_div(job.x.extent.lines, kBlock);
  const int64_t blocks = down * ceil_div(job.x.extent.depth, kBlock);
  const int shares = thread_count(threads_, blocks, job.x.extent.lines * job.x.extent.depth);
  in_shares(shares, blocks, [&](int /*share*/, int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      transpose_block(job, block % down * kBlock, block / down * kBlock);
    }
  });
}

}  // namespace torchfp8::cpu
