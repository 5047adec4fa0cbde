// The linear layer, torchfp8::_linear, which is a block of one layer.
#pragma once

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

// [..., K] @ [N, K].mT + bias. See Note [Operands] for the parts and their scalings.
//
// `delayed_amaxes` and `pending` are delayed scaling's. With `grad_is_cast`, the output's gradient
// will be a tensor subclass that answers `quantize` with casts that it holds.
Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& delayed_amaxes,
                    const OptionalTensor& pending, bool compiling,
                    const OperandParts& input_parts = {}, OptionalText input_scaling = {},
                    const OperandParts& weight_parts = {}, OptionalText weight_scaling = {},
                    bool grad_is_cast = false);

// Their dtypes, devices and layouts; then their shapes too.
void check_layer_tensors(const Tensor& input, const Tensor& weight);
void check_layer_arguments(const Tensor& input, const Tensor& weight, const OptionalTensor& bias);

// The dtype that nn.Linear would give. Under autocast, operands are quantized as they come:
// rounding them to 16 bits first would cost a pass and gain nothing.
at::ScalarType layer_output_dtype(const Tensor& input, const Tensor& weight,
                                  const OptionalTensor& bias);

}  // namespace torchfp8::ops
