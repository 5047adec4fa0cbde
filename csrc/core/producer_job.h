// Norms as plain data. Each reports its output's amax, so that the FP8 layer that comes
// next need not read the output twice. Matrices are contiguous, and none is empty.
#pragma once

#include "core/quantize_job.h"

namespace torchfp8 {

// The CUDA kernel keeps a whole row in one block's registers, and moves it 16 bytes at a time. So
// a norm's width is limited and a multiple of 8, and its matrices are aligned to 16 bytes.
constexpr int kWidestNorm = 8192;
constexpr int kNormWidthMultiple = 8;

// A norm takes at most one of these.
struct AmaxReport {
  float* candidates = nullptr;  // [kAmaxCandidates]
  float* lines = nullptr;       // Each row's amax, then each column's.
};

// A weight or a bias, with one element for each column. It may be absent.
struct Parameter {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  TORCHFP8_INLINE float at(int64_t column, float if_absent) const {
    if (data == nullptr) {
      return if_absent;
    }
    if (dtype == Dtype::kFloat32) {
      return static_cast<const float*>(data)[column];
    }
    const uint16_t bits = static_cast<const uint16_t*>(data)[column];
    return dtype == Dtype::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
  }
};

struct RowStatistics {
  float mean;  // 0 for RMSNorm.
  float inverse_deviation;

  TORCHFP8_INLINE float normalize(float value) const { return (value - mean) * inverse_deviation; }
};

struct NormJob {
  Matrix x;
  Parameter weight;
  Parameter bias;
  float epsilon;
  bool centered;  // LayerNorm, not RMSNorm.
  // Llama's norm rounds to this before it applies the weight. For torch's it is fp32.
  Dtype normalized_dtype;
  void* y;  // Like x.
  RowStatistics* statistics;
  AmaxReport report;
};

struct NormBackwardJob {
  Matrix x;
  const void* grad_y;  // Like x.
  Parameter weight;
  bool centered;
  const RowStatistics* statistics;
  void* grad_x;  // Like x.
  // Each is null, or [Kernels::norm_shares(x), x.columns], to be summed over its rows.
  float* grad_weight_shares;
  float* grad_bias_shares;
};

TORCHFP8_INLINE Matrix like(const Matrix& shape, const void* data) {
  Matrix matrix = shape;
  matrix.data = data;
  return matrix;
}

}  // namespace torchfp8
