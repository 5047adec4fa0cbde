// A norm's weight and bias for some columns. The norm and the cast share this, and so meet the
// same values.
#pragma once

#include <vector>

#include "core/normalization.h"
#include "cpu/lanes.h"

namespace torchfp8::cpu {

std::vector<float> widened(const Lanes& lanes, const Parameter& parameter, int64_t first,
                           int64_t count, float if_absent);

class ColumnsAffine {
 public:
  ColumnsAffine(const Lanes& lanes, const Affine& affine, int64_t first, int64_t count);

  // Writes the norm's output for those columns of one row. `y` may be `x`.
  void apply(const float* x, RowStatistics statistics, float* y);
  void round_to(Dtype dtype, float* values);

 private:
  const Lanes& lanes_;
  Dtype normalized_dtype_;
  std::vector<float> weight_;
  std::vector<float> bias_;
  std::vector<uint16_t> halves_;
};

}  // namespace torchfp8::cpu
