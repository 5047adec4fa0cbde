// The operators' kernels. Each serves CPU, CUDA and Meta; library.cpp has their schemas.
#pragma once

#include <string_view>
#include <tuple>

#include "ops/support/tensors.h"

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
// The other orientation's data and scale, for a whole-tensor or square tile. `after` is not read:
// passing a gradient keeps a compiler from moving the call into the forward pass.
std::tuple<Tensor, Tensor> transpose(const Tensor& data, const Tensor& scale,
                                     std::string_view scaling, const OptionalTensor& after);
Tensor dequantize(const Tensor& data, const Tensor& scale, std::string_view scaling,
                  at::ScalarType dtype);
// dequantize(), for an operand that has been checked.
Tensor decoded(const Fp8& x, at::ScalarType dtype);

// Between the scales that quantize returns and a grid of [tiles down, tiles across].
Tensor pack_scale(const Tensor& grid, std::string_view scaling);
Tensor unpack_scale(const Tensor& scale, std::string_view scaling, SymInt rows, SymInt columns);

Tensor scaled_mm(const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                 const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                 c10::SymIntArrayRef size, const OptionalTensor& bias, at::ScalarType out_dtype,
                 bool fast_accum);
// sum += a b^T. `sum` is contiguous, and has the product's unpadded shape.
void add_scaled_mm(Tensor& sum, const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                   const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                   bool fast_accum);

Tensor advance_history(Tensor& history, Tensor& seen, const Tensor& pending, bool most_recent,
                       double margin);
void record_amax(Tensor& pending, const Tensor& step, const OptionalTensor& input,
                 const OptionalTensor& weight, const OptionalTensor& grad_output);

// `report` is "none", "tensor" for what amax_candidates would give, or "lines" for line_amax's.
std::tuple<Tensor, Tensor, OptionalTensor> norm_forward(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double epsilon,
    bool centered, at::ScalarType normalized_dtype, std::string_view report);
std::tuple<Tensor, OptionalTensor, OptionalTensor> norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const Tensor& statistics,
    bool centered, bool for_weight, bool for_bias);

}  // namespace torchfp8::ops
