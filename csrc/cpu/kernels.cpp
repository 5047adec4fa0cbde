// The small CPU kernels: amax, scale, dequantize, rounding and delayed scaling's state.
#include "cpu/kernels.h"

#include <array>

#include "cpu/panels.h"
#include "cpu/traversal.h"

namespace torchfp8::cpu {

void CpuKernels::amax_candidates(const Matrix& x, const float* known, float* candidates,
                                 int count) const {
  const bool is_known = known != nullptr && *known > 0;
  std::fill_n(candidates, count, is_known ? *known : 0.0F);
  if (is_known) {
    return;
  }
  constexpr int kRun = 1024;
  const Matrix flat = in_memory_order(x);
  const int64_t runs_per_row = ceil_div(flat.columns, kRun);
  const int64_t runs = flat.rows * runs_per_row;
  const int shares = thread_count(std::min(threads_, count), runs, x.rows * x.columns);
  in_shares(shares, runs, [&](int share, int64_t begin, int64_t end) {
    std::array<float, kRun> buffer;
    uint32_t amax = 0;
    for (int64_t run = begin; run < end; ++run) {
      const int64_t column = run % runs_per_row * kRun;
      const int64_t length = std::min<int64_t>(kRun, flat.columns - column);
      const Run values =
          stream_run(lanes_, flat, run / runs_per_row, column, length, buffer.data());
      amax = larger(amax, lanes_.amax(values));
    }
    candidates[share] = from_bits(amax);
  });
  // The result must not depend on the number of threads.
  std::fill_n(candidates, count, from_bits(largest_magnitude(candidates, shares)));
}

void CpuKernels::scale(const float* amax, int64_t count, const Scaling& scaling, float* scale,
                       float* multiplier) const {
  for (int64_t i = 0; i < count; ++i) {
    const Factors factors = factors_for(magnitude(amax[i]), scaling);
    scale[i] = factors.scale;
    multiplier[i] = factors.multiplier;
  }
}

void CpuKernels::dequantize(const Quantized& x, void* values, Dtype dtype) const {
  const int64_t lines = padded(x.extent.lines);
  const int64_t pitch = padded(x.extent.depth);
  if (dtype == Dtype::kFloat32) {
    decode_panel(lanes_, x, {0, lines, 0, pitch}, static_cast<float*>(values), threads_);
    return;
  }
  const int shares = thread_count(threads_, lines, lines * pitch);
  in_shares(shares, lines, [&](int /*share*/, int64_t begin, int64_t end) {
    constexpr int64_t kRun = int64_t{8} * kBlock;
    std::array<float, kRun> buffer;
    for (int64_t line = begin; line < end; ++line) {
      for (int64_t depth = 0; depth < pitch; depth += kRun) {
        const Panel run{line, 1, depth, std::min(kRun, pitch - depth)};
        decode_panel(lanes_, x, run, buffer.data(), 1);
        const int64_t offset = ((line * pitch) + depth) * element_bytes(dtype);
        lanes_.narrow(buffer.data(), run.depth, dtype, static_cast<char*>(values) + offset);
      }
    }
  });
}

void CpuKernels::round_stochastically(const RoundingJob& job) const {
  in_row_shares(threads_, job.x, [&](int /*share*/, int64_t begin, int64_t end) {
    const RoundingJob own = job;  // A store of a byte could change any other, to the compiler.
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < own.x.columns; ++column) {
        own.write(row, column);
      }
    }
  });
}

void CpuKernels::advance_history(const AdvanceJob& job) const {
  std::array<float, kStepSize> merged{};
  for (int i = 0; i < job.count; ++i) {
    const Advance& layer = job.layers[i];
    const bool advances = job.may_advance && layer.pending[kOperands] != *layer.seen;
    for (int operand = 0; operand < kOperands; ++operand) {
      float* history = layer.history + operand;
      if (advances && layer.pending[operand] > 0) {
        for (int64_t slot = layer.length - 1; slot > 0; --slot) {
          history[slot * kOperands] = history[(slot - 1) * kOperands];
        }
        history[0] = layer.pending[operand];
      }
      uint32_t amax = 0;
      for (int64_t slot = 0; slot < (job.most_recent ? 1 : layer.length); ++slot) {
        amax = larger(amax, magnitude(history[slot * kOperands]));
      }
      layer.step[operand] = with_headroom(amax, job.headroom);
      merged[operand] = larger(merged[operand], i < job.sharing ? layer.step[operand] : 0);
    }
    if (advances) {
      *layer.seen = layer.pending[kOperands];
    }
    layer.step[kOperands] = *layer.seen;
  }
  if (job.merged != nullptr) {
    std::ranges::copy(merged, job.merged);
  }
}

void CpuKernels::record_amax(const RecordJob& job) const {
  for (int i = 0; i < job.count; ++i) {
    const Record& layer = job.layers[i];
    for (int operand = 0; operand < kOperands; ++operand) {
      const auto [candidates, count] = layer.operands[operand];
      layer.pending[operand] = merge_pending(layer, operand, largest_magnitude(candidates, count));
    }
    layer.pending[kOperands] = next_count(layer.pending[kOperands]);
  }
}

}  // namespace torchfp8::cpu
