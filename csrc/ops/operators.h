// The operators' kernels. Each serves CPU, CUDA and Meta; library.cpp has their schemas.
#pragma once

#include <string_view>
#include <tuple>

#include "ops/tensors.h"

namespace torchfp8::ops {

using OptionalText = std::optional<std::string_view>;
// Rows' data and scale, columns' data and scale, block amaxes, column sums.
using QuantizeResult = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                  OptionalTensor, OptionalTensor>;

Tensor amax(const Tensor& x, at::IntArrayRef tile);
Tensor amax_candidates(const Tensor& x, const OptionalTensor& step, int64_t operand);
Tensor line_amax(const Tensor& x);
std::tuple<Tensor, Tensor> scale(const Tensor& amax, std::string_view scaling);

Tensor cast(const Tensor& x, const Tensor& multiplier, std::string_view scaling);
QuantizeResult quantize(const Tensor& x, OptionalText rows, OptionalText columns,
                        const OptionalTensor& rows_amax, const OptionalTensor& columns_amax,
                        bool block_amax, bool column_sums);
Tensor dequantize(const Tensor& data, const Tensor& scale, std::string_view scaling,
                  at::ScalarType dtype);

Tensor scaled_mm(const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                 const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                 c10::SymIntArrayRef size, const OptionalTensor& bias, at::ScalarType out_dtype,
                 bool fast_accum);

Tensor advance_history(Tensor& history, Tensor& seen, const Tensor& pending, bool most_recent,
                       double margin);
void record_amax(Tensor& pending, const Tensor& step, const OptionalTensor& input,
                 const OptionalTensor& weight, const OptionalTensor& grad_output);

// Composite: these run the operators above inside an autograd Function.
Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
              std::string_view recipe);
Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& step,
                    const OptionalTensor& pending, bool compiling);

}  // namespace torchfp8::ops
