// Quantizes in blocks of 128x128, as the CUDA kernel does, so that each is read once.
#include "cpu/affine.h"
#include "cpu/cast_block.h"
#include "cpu/kernels.h"

namespace torchfp8::cpu {
namespace {

// With one known scale for each row and nothing to transpose, blocks would only break the stream.
bool can_stream(const QuantizeJob& job) {
  return job.rows.data != nullptr && !job.rows.measures() && job.rows.scaling.tile.spans_axis() &&
         !job.columns.wanted() && job.block_amax == nullptr && job.column_sums == nullptr &&
         job.is_plain();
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

void normalize(Block& block, const QuantizeJob& job, const Lanes& lanes, BlockPlace at) {
  const int rows = static_cast<int>(std::min<int64_t>(kBlock, job.x.rows - at.first_row()));
  const int64_t columns = std::min<int64_t>(kBlock, job.x.columns - at.first_column());
  ColumnsAffine affine(lanes, job.affine, at.first_column(), columns);
  for (int i = 0; i < rows; ++i) {
    // A row that is not the block's own has no padding to clear.
    affine.apply(block.row(i), job.statistics[at.first_row() + i], block.own_row(i));
    affine.round_to(job.x.dtype, block.own_row(i));
  }
  block.reset(rows);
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
  if (job.rows_above == 0) {
    clear_line_amaxes(target_of(job));
  }
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const int64_t blocks = ceil_div(job.x.rows, kBlock) * across;
  const int shares = thread_count(threads_, blocks, job.x.rows * job.x.columns);
  in_shares(shares, blocks, [&](int /*share*/, int64_t begin, int64_t end) {
    Block block;
    BlockCaster caster(lanes_, target_of(job));
    for (int64_t index = begin; index < end; ++index) {
      const BlockPlace at = BlockPlace::at(index, across);
      block.load(lanes_, job.x, at);
      if (job.statistics != nullptr) {
        normalize(block, job, lanes_, at);
      }
      caster.cast(block, place_in_target(job, at, across));
    }
  });
}

}  // namespace torchfp8::cpu
