// The linear layer with its autograd Function: torchfp8::_linear.
#pragma once

#include <string_view>

#include "ops/support/tensors.h"

namespace torchfp8::ops {

Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& step,
                    const OptionalTensor& pending, bool compiling);

}  // namespace torchfp8::ops
