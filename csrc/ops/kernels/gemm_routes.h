// The ways to multiply two FP8 matrices. None depends on the device, so that the CUDA routes are
// tested on CPU tensors against a model of cuBLASLt.
#pragma once

#include <c10/util/FunctionRef.h>

#include "cuda/mode_verdicts.h"
#include "ops/support/tensors.h"

namespace torchfp8::ops {

// out[m, n] = a b^T + bias. Operands are packed and not empty; the bias has out's dtype.
struct Product {
  Fp8 a;
  Fp8 b;
  int64_t m;
  int64_t n;
  Tensor bias;
  at::ScalarType out_dtype;
  bool fast_accum;
};

// Returns false if it has no algorithm for the plan.
using GemmLibrary = c10::function_ref<bool(const cuda::GemmPlan&)>;

// What the routes need of a CUDA device.
struct GemmDevice {
  cuda::Hardware hardware;
  GemmLibrary library;
  cuda::ModeVerdicts* verdicts;
  c10::function_ref<bool()> is_capturing;
};

// a as [m, K] and b as [K, width].
std::pair<Tensor, Tensor> decoded_factors(const Product& product, at::ScalarType dtype,
                                          int64_t width);

// Both return contiguous tensors.
Tensor multiply_dequantized(const Product& product, bool has_bf16_gemm = false);
// Takes the fastest route that `device` has and gets right, and warns once of a slower one.
Tensor multiply_on(const GemmDevice& device, const Product& product);
// sum = addend + a product that has no bias. Both are [m, n], contiguous and in its dtype; `sum` is
// the addend itself, or new. That is one GEMM on the native route if they need no padding, and
// otherwise takes an addition.
void add_on(const GemmDevice& device, const Product& product, const Tensor& addend, Tensor sum);

}  // namespace torchfp8::ops
