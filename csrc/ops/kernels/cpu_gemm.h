// The CPU's product of two FP8 matrices: ATen's fp32 GEMM, on one decoded panel of each at a time.
#pragma once

#include "ops/kernels/gemm_routes.h"

namespace torchfp8::ops {

// Returns a contiguous tensor.
Tensor multiply_on_cpu(const Product& product);
// Adds the product to `sum`, which is [m, n] in its dtype.
void add_on_cpu(const Product& product, const Tensor& sum);

}  // namespace torchfp8::ops
