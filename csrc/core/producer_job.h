// Norms as plain data. Each reports its output's amax, so that the cast that comes
// next need not measure it. Matrices are contiguous, and none is empty.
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

struct NormJob {
  Matrix x;
  Affine affine;
  float epsilon;
  bool centered;  // LayerNorm, not RMSNorm.
  void* y;  // Like x. If it is null, the norm only measures, and a cast applies its statistics.
  RowStatistics* statistics;
  AmaxReport report;
  const void* residual = nullptr;  // Like x, and added to y.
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
  const void* grad_residual = nullptr;  // Like x, and added to grad_x.
};

TORCHFP8_INLINE Matrix like(const Matrix& shape, const void* data) {
  Matrix matrix = shape;
  matrix.data = data;
  return matrix;
}

}  // namespace torchfp8
