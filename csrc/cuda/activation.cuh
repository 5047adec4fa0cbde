// The activation's arithmetic on eight elements of a row. The kernels that measure and the ones
// that cast share it, and so meet the same values.
#pragma once

#include "core/activation_job.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {

// One special-function instruction each. expf and a division would take the kernels past what
// memory can feed.
struct FastMath {
  static __device__ __forceinline__ float decay(float x) {
    return fast_exp2(fabsf(x) * -1.44269504F);
  }
  static __device__ __forceinline__ float reciprocal(float x) { return fast_reciprocal(x); }
};

// An absent `up` is read as ones.
constexpr uint32_t kCodesOfOne = 0x38383838;

template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> ones() {
  return Octet<kDtype>::from({1, 1, 1, 1, 1, 1, 1, 1});
}

__device__ __forceinline__ const char* address_of(const Matrix& x, int64_t row, int64_t column) {
  return static_cast<const char*>(x.data) +
         (((row * x.row_stride) + column) * element_bytes(x.dtype));
}

__device__ __forceinline__ const char* codes_of(const ActivationInput& input, int64_t row,
                                                int64_t column) {
  return static_cast<const char*>(input.x.data) + (row * padded(input.x.columns)) + column;
}

__device__ __forceinline__ uint2 load_codes(const char* address) {
  return load_global(reinterpret_cast<const uint2*>(address));
}

// Where a saved input has the scale of an element. Those of the following rows come next.
__device__ __forceinline__ const float* scale_of(const ActivationInput& input, int64_t row,
                                                 int64_t column) {
  constexpr Scaling kScaling = kSavedScaling;
  return input.scale + scale_index(kScaling, {input.x.rows, input.x.columns}, row, column / kBlock);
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

  static __device__ __forceinline__ Floats decoded(uint2 codes, float scale) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kOctet; i += 2) {
      const uint32_t word = i < 4 ? codes.x : codes.y;
      const float2 pair = decode_pair(i % 4 == 0 ? word : word >> 16U, Format::kE4M3);
      values.at[i] = pair.x * scale;
      values.at[i + 1] = pair.y * scale;
    }
    return values;
  }
};

// The compiler drops whatever a kernel does not ask for.
template <Dtype kDtype>
class Activated {
 public:
  __device__ __forceinline__ Activated(Activation activation, const Floats& gate, const Floats& up)
      : up_(up) {
    if (activation == Activation::kGelu) {
      evaluate(Gaussian{}, gate);
    } else {
      evaluate(Logistic::of(activation), gate);
    }
  }

  __device__ __forceinline__ Octet<kDtype> hidden() const {
    return product(Floats::of(Octet<kDtype>::from(value_.at)), up_);
  }
  __device__ __forceinline__ Octet<kDtype> grad_up(const Octet<kDtype>& grad) const {
    return product(Floats::of(grad), value_);
  }
  __device__ __forceinline__ Octet<kDtype> grad_gate(const Octet<kDtype>& grad) const {
    Floats lifted;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      lifted.at[i] = grad[i] * up_.at[i];
    }
    return product(lifted, slope_);
  }

 private:
  template <class Function>
  __device__ __forceinline__ void evaluate(const Function& function, const Floats& gate) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Curve curve = function.template at<FastMath>(gate.at[i]);
      value_.at[i] = curve.value;
      slope_.at[i] = curve.slope;
    }
  }

  static __device__ __forceinline__ Octet<kDtype> product(Floats a, const Floats& b) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      a.at[i] *= b.at[i];
    }
    return Octet<kDtype>::from(a.at);
  }

  Floats up_;
  Floats value_;
  Floats slope_;
};

}  // namespace torchfp8::cuda
