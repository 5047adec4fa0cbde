// cuBLASLt's FP8 matmul as its documentation describes it, on host memory.
#pragma once

#include "cuda/gemm_plan.h"
#include "support/reference.h"

namespace torchfp8::test {

// Returns false, having done nothing, for a plan that the library does not support. Throws
// std::invalid_argument for one that it might accept and get wrong, such as a misaligned pointer.
bool run_on_model(const cuda::Hardware& hardware, const cuda::GemmPlan& plan);

// Row-major a b^T + bias, and how far from it each element of a correct result may be.
struct ExactProduct {
  Floats values;
  Floats bounds;
};

// The first `m` rows of a and `n` of b. `bias` may be empty. `tolerance` is a share of the sum of
// the products' magnitudes, on top of which the result is rounded to `dtype`.
ExactProduct exact_product(const Values& a, const Values& b, int64_t m, int64_t n,
                           const Floats& bias, double tolerance, Dtype dtype);

}  // namespace torchfp8::test
