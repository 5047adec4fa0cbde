// Cross-entropy over rows of logits, as plain data, and the arithmetic that both devices share.
//
// The label's logit stays out of each row's maximum and sum until the end. So 1 - p[label] is a sum
// of positive terms, and keeps its precision however sure the model is.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/quantize_job.h"

namespace torchfp8 {

// `logits` is not empty. Its rows start on 16-byte boundaries, and each has room for a multiple of
// 8 elements: what lies past its end may be read, never counts, and may be overwritten.
struct CrossEntropyJob {
  void* logits;  // [rows, classes]
  Dtype dtype;
  int64_t rows;
  int64_t classes;
  int64_t row_stride;
  // A row with `ignore_index` gets zeros. One with any other label that is no class gets NaN.
  const int64_t* labels;
  int64_t ignore_index;
  float softcap = 0;               // If positive, a logit z counts as softcap * tanh(z / softcap).
  const float* offsets = nullptr;  // [rows], optional: added to a row's logits before the cap.
  float* losses = nullptr;         // [rows]

  // If positive, each row is overwritten with its loss's gradient, times this.
  float gain = 0;
  // All null, or each [rows]. Given these, the label's entry goes to the first and leaves a zero in
  // the row. The others describe the rest: its sum before rounding, and its amax after.
  float* label_gradients = nullptr;
  float* sums = nullptr;
  float* amaxes = nullptr;

  TORCHFP8_INLINE Matrix matrix() const { return {logits, dtype, rows, classes, row_stride, 1}; }
  TORCHFP8_INLINE bool counts(int64_t label) const {
    return label != ignore_index && label >= 0 && label < classes;
  }
  // Every result of a row whose label does not count.
  TORCHFP8_INLINE float filler(int64_t label) const {
    return label == ignore_index ? 0.0F : from_bits(kNanBits);
  }
};

// A logit as the softmax sees it, and its derivative by the stored one.
struct Logit {
  float value;
  float slope;
};

TORCHFP8_INLINE Logit absent_logit() { return {.value = -from_bits(kInfinityBits), .slope = 1}; }

struct Softcap {
  float cap;
  float inverse;
  float offset;

  static TORCHFP8_INLINE Softcap of_row(const CrossEntropyJob& job, int64_t row) {
    return {job.softcap, 1.0F / job.softcap, job.offsets == nullptr ? 0.0F : job.offsets[row]};
  }
  TORCHFP8_INLINE Logit operator()(float stored) const {
    const float unit = tanhf((stored + offset) * inverse);
    return {.value = cap * unit, .slope = 1.0F - (unit * unit)};
  }
};

// Of some logits: the largest, and the sum of exp(logit - top). `top` starts finite, so that logits
// of -inf add nothing where -inf - -inf would give NaN.
struct ExponentialSum {
  float top;
  float sum;

  static TORCHFP8_INLINE ExponentialSum empty() { return {.top = -FLT_MAX, .sum = 0}; }
};

struct RowLoss {
  float loss;
  float label_gradient;
  float multiplier;  // Any other entry's gradient is exp(value - others.top) * slope * multiplier.
};

TORCHFP8_INLINE RowLoss row_loss(ExponentialSum others, Logit label, float gain) {
  const float top = larger(others.top, label.value);
  const float shrink = expf(others.top - top);
  const float total = (others.sum * shrink) + expf(label.value - top);
  const float multiplier = gain * shrink / total;
  return {.loss = logf(total) + (top - label.value),
          .label_gradient = -others.sum * multiplier * label.slope,
          .multiplier = multiplier};
}

}  // namespace torchfp8
