// The kernels for experts: Note [Groups].
#include "cpu/grouped.h"

#include "cpu/kernels.h"

namespace torchfp8::cpu {

void CpuKernels::group_table(const GroupTableJob& job) const {
  sum_groups(job);
  for (int32_t band = 0; band < most_bands(job.rows, job.table.groups); ++band) {
    assign_band(job.table, band);
  }
}

void CpuKernels::grouped_quantize(const GroupedQuantizeJob& job) const {
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const int64_t blocks = job.bands() * across;
  const int64_t elements = job.x.rows * job.x.columns * (job.is_stack() ? job.table.groups : 1);
  const auto cast_blocks = [&](int /*share*/, int64_t begin, int64_t end) {
    Block block;
    for (int64_t index = begin; index < end; ++index) {
      const BlockPlace whole = BlockPlace::at(index, across);
      const Group group = group_at(job, whole.down);
      if (group.index == kNoGroup) {
        return;  // Spare bands come last.
      }
      const Orientation rows = rows_of(job, group);
      const Orientation columns = columns_of(job, group);
      const BlockPlace at = place_in(group, whole, across);
      block.load(lanes_, matrix_of(job, group), at);
      BlockCaster(lanes_, target_of(job, group, rows, columns)).cast(block, at);
    }
  };
  in_shares(thread_count(threads_, blocks, elements), blocks, cast_blocks);
}

void CpuKernels::requantize(const RequantizeJob& job) const {
  in_bands(threads_, lanes_, job.result, [&](Band& band) {
    const int64_t first_line = (band.group.index * job.result.x.rows) + band.first_row;
    for (int i = 0; i < band.rows; ++i) {
      decode_row(lanes_, job.source, first_line + i, band.row(i));
      band.round_row(i, Dtype::kBFloat16, nullptr);
    }
    band.cast(nullptr);
  });
}

void CpuKernels::sum_rows(const SumRowsJob& job) const {
  const int64_t row_bytes = job.width * element_bytes(job.dtype);
  const int shares = thread_count(threads_, job.tokens, job.tokens * job.choices * job.width);
  in_shares(shares, job.tokens, [&](int /*share*/, int64_t begin, int64_t end) {
    std::vector<float> row(job.width);
    std::vector<float> sum(job.width);
    for (int64_t token = begin; token < end; ++token) {
      std::ranges::fill(sum, 0.0F);
      for (int64_t choice = 0; choice < job.choices; ++choice) {
        const int64_t offset = job.row_of(token, choice) * row_bytes;
        lanes_.widen(static_cast<const char*>(job.rows) + offset, job.dtype, job.width, row.data());
#pragma omp simd
        for (int64_t i = 0; i < job.width; ++i) {
          sum[i] += row[i];
        }
      }
      lanes_.narrow(sum.data(), job.width, job.dtype,
                    static_cast<char*>(job.sums) + (token * row_bytes));
    }
  });
}

void CpuKernels::fill_spare_rows(const SpareRowsJob& job) const {
  std::fill(job.values + job.first_element(), job.values + (job.rows * job.width), job.filling());
}

}  // namespace torchfp8::cpu
