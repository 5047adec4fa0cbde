// Where each operand of a linear layer gets its amax, and whether its cast already exists.
// `step` is delayed scaling's, and undefined without it.
#pragma once

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

Casts cast_input(const Tensor& input, const Wanted& wanted, const Tensor& step, bool compiling);
Casts cast_grad_output(const Tensor& grad, const Wanted& wanted, const Tensor& step, bool compiling,
                       bool column_sums);

struct WeightCast {
  Casts casts;          // The rows, and for delayed scaling the measured amax.
  Tensor columns_amax;  // For cast_transposed_weight(), if forward could measure it for free.
};

WeightCast cast_weight(const Tensor& weight, const Wanted& wanted, const Tensor& step);
Fp8 cast_transposed_weight(const Tensor& weight, const Scaling& scaling, const Tensor& amax);

}  // namespace torchfp8::ops
