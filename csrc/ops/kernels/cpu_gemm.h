// The CPU's product of two FP8 matrices. It runs on oneDNN's bf16 kernels where the processor has
// those instructions, and elsewhere on ATen's fp32 GEMM. Neither decodes a whole large operand.
#pragma once

#include "ops/kernels/gemm_routes.h"

namespace torchfp8::ops {

// It follows torch.backends.mkldnn.enabled.
bool cpu_multiplies_in_bf16();

// Returns a contiguous tensor.
Tensor multiply_on_cpu(const Product& product);
// Adds the product to `sum`, which is [m, n], contiguous and in its dtype.
void add_on_cpu(const Product& product, const Tensor& sum);

}  // namespace torchfp8::ops
