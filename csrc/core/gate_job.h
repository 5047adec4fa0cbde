// The gate between experts' two GEMMs, forward and backward, as plain data.
#pragma once

#include <limits>

#include "core/activation_job.h"
#include "core/grouped_job.h"

namespace torchfp8 {

// hidden = curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), in fp32.
struct Gate {
  Logistic curve{1, 0};
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  // Whether gate and up alternate, as in gpt-oss. Otherwise all of gate comes first.
  bool is_interleaved = false;

  // The hidden activation, and its derivatives.
  struct Point {
    float hidden;
    float by_gate;
    float by_up;
  };

  // NaN passes the clamps, as it does torch's.
  template <class Math>
  TORCHFP8_INLINE Point at(float gate, float up) const {
    const bool cuts_gate = gate > limit;
    const bool cuts_up = fabsf(up) > limit;
    const Curve open = curve.at<Math>(cuts_gate ? limit : gate);
    const float lifted = (cuts_up ? copysignf(limit, up) : up) + up_offset;
    return {open.value * lifted, cuts_gate ? 0.0F : open.slope * lifted,
            cuts_up ? 0.0F : open.value};
  }
};

// The hidden width is a multiple of this, so that the CUDA kernel reads only whole vectors.
constexpr int kGateWidthMultiple = 8;

// Forward's result is each row's weight times its hidden activation, and backward's is the gradient
// of gate and up. Tensors are contiguous and aligned to 16 bytes. Null ones are skipped.
struct GateJob {
  Gate gate;
  bool is_backward = false;
  // The result's shape and dtype, and its casts. It has no data to read.
  GroupedQuantizeJob result;
  const void* gate_up = nullptr;  // Forward's input.
  Quantized saved{};              // Backward's: that, cast in kSavedScaling.
  const void* grad = nullptr;     // Of forward's result.
  const void* bias = nullptr;     // [groups, 2 * hidden width]
  const float* row_weights = nullptr;

  // The rows of no group are not written.
  void* values = nullptr;
  float* column_sums = nullptr;  // [bands, result's width], for the bias's gradient.
  // [blocks across, rows], cleared. Each row's sum is the gradient of its weight.
  float* row_sums = nullptr;

  TORCHFP8_INLINE int64_t hidden_width() const {
    return is_backward ? result.x.columns / 2 : result.x.columns;
  }
  TORCHFP8_INLINE float* column_sums_of(const Group& group) const {
    return column_sums == nullptr ? nullptr : column_sums + (group.first_band * result.x.columns);
  }
};

}  // namespace torchfp8
