// The frame of the experts' kernels that compute what they cast: a band of whole rows at a time.
#pragma once

#include <vector>

#include "cpu/cast_block.h"
#include "cpu/kernels.h"

namespace torchfp8::cpu {

// Writes one line of `x` as fp32, with its padding.
inline void decode_row(const Lanes& lanes, const Quantized& x, int64_t line, float* values) {
  const int64_t pitch = padded(x.extent.depth);
  const int64_t run = x.scaling.tile.spans_axis() ? pitch : x.scaling.tile.columns;
  for (int64_t first = 0; first < pitch; first += run) {
    lanes.decode(x.data + (line * pitch) + first, std::min(run, pitch - first),
                 x.scale_at(line, first), x.scaling.format, values + first);
  }
}

// Up to 128 rows of one group, as fp32.
class Band {
 public:
  Band(const Lanes& lanes, const GroupedQuantizeJob& job)
      : lanes_(lanes),
        job_(job),
        pitch_(padded(job.x.columns)),
        values_(kBlock * pitch_),
        halves_(pitch_) {}

  // False for a band that the offsets leave over.
  bool move_to(unsigned index) {
    group = group_at(job_, index);
    first_row = (static_cast<int64_t>(index) - group.first_band) * kBlock;
    rows = static_cast<int>(std::min<int64_t>(kBlock, group.rows - first_row));
    return group.index != kNoGroup;
  }

  float* row(int i) { return &values_[i * pitch_]; }

  // Also writes the rounded row to `target`, unless that is null.
  void round_row(int i, Dtype dtype, void* target) {
    if (target == nullptr && dtype == Dtype::kFloat32) {
      return;
    }
    target = target == nullptr ? halves_.data() : target;
    lanes_.narrow(row(i), job_.x.columns, dtype, target);
    lanes_.widen(target, dtype, job_.x.columns, row(i));
  }

  // `column_sums` are the group's, or null.
  void cast(float* column_sums) const {
    const Orientation of_rows = rows_of(job_, group);
    const Orientation of_columns = columns_of(job_, group);
    BlockCaster caster(lanes_, target_of(job_, group, of_rows, of_columns, column_sums));
    const Matrix x{values_.data(), Dtype::kFloat32, rows, job_.x.columns, pitch_, 1};
    const auto down = static_cast<unsigned>(first_row / kBlock);
    const auto blocks = static_cast<unsigned>(ceil_div(x.columns, kBlock));
    Block block;
    for (unsigned across = 0; across < blocks; ++across) {
      block.load(lanes_, x, {0, across, across});
      caster.cast(block, {down, across, (down * blocks) + across});
    }
  }

  Group group{};
  int64_t first_row = 0;  // Within the group.
  int rows = 0;

 private:
  const Lanes& lanes_;
  const GroupedQuantizeJob& job_;
  int64_t pitch_;
  std::vector<float> values_;
  std::vector<uint16_t> halves_;
};

// Calls `work(band)` for each of the job's bands, in parallel.
template <class Work>
void in_bands(int threads, const Lanes& lanes, const GroupedQuantizeJob& job, const Work& work) {
  const int shares = thread_count(threads, job.bands(), job.bands() * kBlock * job.x.columns);
  in_shares(shares, job.bands(), [&](int /*share*/, int64_t begin, int64_t end) {
    Band band(lanes, job);
    for (int64_t index = begin; index < end && band.move_to(index); ++index) {
      work(band);
    }
  });
}

}  // namespace torchfp8::cpu
