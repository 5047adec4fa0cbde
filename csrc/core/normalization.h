// A norm's parameters and statistics, which its own kernels and the cast both apply.
#pragma once

#include "core/formats.h"

namespace torchfp8 {

// A weight, a bias or a table, in any dtype. It may be absent.
struct Parameter {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  TORCHFP8_INLINE float at(int64_t index, float if_absent) const {
    if (data == nullptr) {
      return if_absent;
    }
    if (dtype == Dtype::kFloat32) {
      return static_cast<const float*>(data)[index];
    }
    const uint16_t bits = static_cast<const uint16_t*>(data)[index];
    return dtype == Dtype::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
  }
};

struct RowStatistics {
  float mean;  // 0 for RMSNorm.
  float inverse_deviation;

  TORCHFP8_INLINE float normalize(float value) const { return (value - mean) * inverse_deviation; }
};

// What turns a normalized row into the norm's output.
struct Affine {
  Parameter weight;
  Parameter bias;
  // Llama's norm rounds to this before it applies the weight. For torch's it is fp32.
  Dtype normalized_dtype = Dtype::kFloat32;
};

}  // namespace torchfp8
