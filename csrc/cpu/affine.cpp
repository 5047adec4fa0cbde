#include "cpu/affine.h"

#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

TORCHFP8_VECTORIZED void normalize(const float* x, RowStatistics statistics, int64_t count,
                                   float* y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    y[i] = statistics.normalize(x[i]);
  }
}

TORCHFP8_VECTORIZED void scale_and_shift(float* y, const float* weight, const float* bias,
                                         int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    y[i] = (y[i] * weight[i]) + bias[i];
  }
}

}  // namespace

std::vector<float> widened(const Lanes& lanes, const Parameter& parameter, int64_t first,
                           int64_t count, float if_absent) {
  std::vector<float> values(count, if_absent);
  if (parameter.data != nullptr) {
    lanes.widen(static_cast<const char*>(parameter.data) + (first * element_bytes(parameter.dtype)),
                parameter.dtype, count, values.data());
  }
  return values;
}

ColumnsAffine::ColumnsAffine(const Lanes& lanes, const Affine& affine, int64_t first, int64_t count)
    : lanes_(lanes),
      normalized_dtype_(affine.normalized_dtype),
      weight_(widened(lanes, affine.weight, first, count, 1)),
      bias_(widened(lanes, affine.bias, first, count, -0.0F)),
      halves_(count) {}

void ColumnsAffine::apply(const float* x, RowStatistics statistics, float* y) {
  normalize(x, statistics, std::ssize(weight_), y);
  round_to(normalized_dtype_, y);
  scale_and_shift(y, weight_.data(), bias_.data(), std::ssize(weight_));
}

void ColumnsAffine::round_to(Dtype dtype, float* values) {
  if (dtype != Dtype::kFloat32) {
    lanes_.narrow(values, std::ssize(halves_), dtype, halves_.data());
    lanes_.widen(halves_.data(), dtype, std::ssize(halves_), values);
  }
}

}  // namespace torchfp8::cpu
