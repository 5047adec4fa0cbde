// The linear layer with its autograd Function: torchfp8::_linear.
#pragma once

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

// [..., K] @ [N, K].mT + bias. See Note [Operands] for the parts and their scalings.
//
// `delayed_amaxes` and `pending` are delayed scaling's. The output's gradient does not exist yet,
// so it is only described: its producer will fill `grad_report`, if that is given; with
// `grad_is_cast` it will be a tensor subclass that answers `quantize` with casts that it holds.
Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& delayed_amaxes,
                    const OptionalTensor& pending, bool compiling,
                    const OperandParts& input_parts = {}, OptionalText input_scaling = {},
                    const OperandParts& weight_parts = {}, OptionalText weight_scaling = {},
                    const OptionalTensor& grad_report = {}, bool grad_is_cast = false);

// Their dtypes, devices and layouts; then their shapes too.
void check_layer_tensors(const Tensor& input, const Tensor& weight);
void check_layer_arguments(const Tensor& input, const Tensor& weight, const OptionalTensor& bias);

// The dtype that nn.Linear would give. Under autocast, operands are quantized as they come:
// rounding them to 16 bits first would cost a pass and gain nothing.
at::ScalarType layer_output_dtype(const Tensor& input, const Tensor& weight,
                                  const OptionalTensor& bias);

}  // namespace torchfp8::ops
