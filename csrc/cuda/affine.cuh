// A norm's weight and bias for eight columns. The norm and the cast share this, and so meet the
// same values.
#pragma once

#include "core/normalization.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {

// Eight of a parameter's values, from a 16-byte boundary. Many threads read the same ones, through
// the caches: that is no bulk traffic.
__device__ __forceinline__ void load_parameter(const Parameter& parameter, int64_t first,
                                               float if_absent, float (&values)[kOctet]) {
  const auto read = [&]<Dtype kDtype>() {
    struct alignas(16) Aligned : Octet<kDtype> {};
    const Aligned octet = *reinterpret_cast<const Aligned*>(
        static_cast<const char*>(parameter.data) + (first * element_bytes(kDtype)));
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = octet[i];
    }
  };
  if (parameter.data == nullptr) {
#pragma unroll
    for (float& value : values) {
      value = if_absent;
    }
  } else if (parameter.dtype == Dtype::kBFloat16) {
    read.template operator()<Dtype::kBFloat16>();
  } else if (parameter.dtype == Dtype::kFloat32) {
    read.template operator()<Dtype::kFloat32>();
  } else {
    read.template operator()<Dtype::kFloat16>();
  }
}

template <Dtype kDtype>
__device__ __forceinline__ void round_to(float (&values)[kOctet]) {
  const Octet<kDtype> rounded = Octet<kDtype>::from(values);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] = rounded[i];
  }
}

class ColumnsAffine {
 public:
  __device__ __forceinline__ ColumnsAffine(const Affine& affine, int64_t column)
      : normalized_dtype_(affine.normalized_dtype) {
    load_parameter(affine.weight, column, 1.0F, weight_);
    load_parameter(affine.bias, column, -0.0F, bias_);  // Which changes no sum, not even a zero.
  }

  // Turns centred values into the norm's output.
  __device__ __forceinline__ void apply(float (&values)[kOctet], float inverse_deviation) const {
#pragma unroll
    for (float& value : values) {
      value *= inverse_deviation;
    }
    if (normalized_dtype_ == Dtype::kBFloat16) {
      round_to<Dtype::kBFloat16>(values);
    } else if (normalized_dtype_ == Dtype::kFloat16) {
      round_to<Dtype::kFloat16>(values);
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = fmaf(values[i], weight_[i], bias_[i]);
    }
  }

 private:
  Dtype normalized_dtype_;
  float weight_[kOctet];
  float bias_[kOctet];
};

}  // namespace torchfp8::cuda
