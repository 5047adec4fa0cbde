// Quantizes in blocks of 128x128, as the CUDA kernel does, so that each is read once.
#include "cpu/cast_block.h"
#include "cpu/kernels.h"

namespace torchfp8::cpu {
namespace {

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
  clear_line_amaxes(target_of(job));
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const int64_t blocks = ceil_div(job.x.rows, kBlock) * across;
  const int shares = thread_count(threads_, blocks, job.x.rows * job.x.columns);
  in_shares(shares, blocks, [&](int /*share*/, int64_t begin, int64_t end) {
    Block block;
    BlockCaster caster(lanes_, target_of(job));
    for (int64_t index = begin; index < end; ++index) {
      const BlockPlace at = BlockPlace::at(index, across);
      block.load(lanes_, job.x, at);
      caster.cast(block, at);
    }
  });
}

}  // namespace torchfp8::cpu
