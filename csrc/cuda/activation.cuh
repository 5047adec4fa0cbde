// The activation's arithmetic on eight elements of a row. The kernels that measure and the ones
// that cast share it, and so meet the same values.
#pragma once

#include "core/activation_job.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {

// One special-function instruction each. expf and a division would take the kernels past what
// memory can feed.
struct FastMath {
  static constexpr float kLog2E = 1.44269504F;

  static __device__ __forceinline__ float decay(float x) { return fast_exp2(fabsf(x) * -kLog2E); }
  static __device__ __forceinline__ float reciprocal(float x) { return fast_reciprocal(x); }
};

// Gaussian's results in two instructions fewer: fast_exp2 needs no bound on the square.
struct FastGaussian {
  template <class Math>
  __device__ __forceinline__ Curve at(float x) const {
    return Gaussian::given_bell<Math>(x, fast_exp2(x * x * (-0.5F * Math::kLog2E)));
  }
};

// An absent `up` is read as ones.
template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> ones() {
  return Octet<kDtype>::from({1, 1, 1, 1, 1, 1, 1, 1});
}

struct Floats {
  float at[kOctet];

  template <Dtype kDtype>
  static __device__ __forceinline__ Floats of(const Octet<kDtype>& octet) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values.at[i] = octet[i];
    }
    return values;
  }

  static __device__ __forceinline__ Floats decoded(uint2 codes, float scale,
                                                   Format format = Format::kE4M3) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      const uint32_t word = i < 4 ? codes.x : codes.y;
      const float2 pair = decode_pair(i % 4 == 0 ? word : high_half(word), format);
      values.at[i] = pair.x * scale;
      values.at[i + 1] = pair.y * scale;
    }
    return values;
  }

  __device__ __forceinline__ Floats operator*(const Floats& other) const {
    Floats product;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      product.at[i] = at[i] * other.at[i];
    }
    return product;
  }
};

// Calls `work(function)` so that each activation has code of its own.
template <class Work>
__device__ __forceinline__ void with_function(Activation activation, const Work& work) {
  if (activation == Activation::kSilu) {
    work(Silu{});
  } else if (activation == Activation::kGeluTanh) {
    work(Logistic::of(Activation::kGeluTanh));
  } else if (activation == Activation::kGelu) {
    work(FastGaussian{});
  } else {
    work(SquaredRelu{});
  }
}

// Forward's hidden activation is this, times up.
template <class Function, Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> activated(const Function& function,
                                                   const Octet<kDtype>& gate) {
  float values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] = function.template at<FastMath>(gate[i]).value;
  }
  return Octet<kDtype>::from(values);
}

struct Curves {
  Floats value;
  Floats slope;

  template <class Function>
  static __device__ __forceinline__ Curves of(const Function& function, const Floats& gate) {
    Curves curves;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Curve curve = function.template at<FastMath>(gate.at[i]);
      curves.value.at[i] = curve.value;
      curves.slope.at[i] = curve.slope;
    }
    return curves;
  }
};

struct BackwardInputs {
  Floats gate;
  Floats up;
  Floats grad;
};

// `kMagnitudes` drops their signs, which costs nothing while they are rounded.
template <Dtype kDtype, bool kMagnitudes = false>
struct BackwardResults {
  Octet<kDtype> of[kActivationResults];

  __device__ __forceinline__ BackwardResults(const Curves& curves, const BackwardInputs& inputs) {
    const auto& [value, slope] = curves;
    of[kOfGate] = rounded(inputs.grad * inputs.up * slope);
    of[kOfUp] = rounded(inputs.grad * value);
    if constexpr (kDtype == Dtype::kFloat16) {  // It lacks the range of a code times its scale.
      of[kHidden] = rounded(Floats::of(rounded(value)) * inputs.up);
    } else {
      of[kHidden] = rounded(value).times(rounded(inputs.up));
    }
  }

 private:
  static __device__ __forceinline__ Octet<kDtype> rounded(Floats values) {
#pragma unroll
    for (float& each : values.at) {
      each = kMagnitudes ? fabsf(each) : each;
    }
    return Octet<kDtype>::from(values.at);
  }
};

}  // namespace torchfp8::cuda
