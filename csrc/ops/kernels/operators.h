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
// These and stack_quantize take matrices as one, in which each lies below the one before.
Tensor stack_amax_candidates(at::TensorList stack, const OptionalTensor& step, int64_t operand);
Tensor stack_line_amax(at::TensorList stack);
std::tuple<Tensor, Tensor> scale(const Tensor& amax, std::string_view scaling);

Tensor cast(const Tensor& x, const Tensor& multiplier, std::string_view scaling);
QuantizeResult quantize(const Tensor& x, OptionalText rows, OptionalText columns,
                        const OptionalTensor& rows_amax, const OptionalTensor& columns_amax,
                        bool block_amax, bool column_sums);
QuantizeResult stack_quantize(at::TensorList stack, OptionalText rows, OptionalText columns,
                              const OptionalTensor& rows_amax, const OptionalTensor& columns_amax,
                              bool block_amax);
// One orientation of the output of x's norm, from what norm_forward gave. With `step`, the
// history's amax stands in for `amax`, once there is one.
std::tuple<Tensor, Tensor> norm_quantize(const Tensor& x, const Tensor& statistics,
                                         const OptionalTensor& weight, const OptionalTensor& bias,
                                         at::ScalarType normalized_dtype, std::string_view scaling,
                                         bool transposes, const OptionalTensor& amax,
                                         const OptionalTensor& step);
// The other orientation's data and scale, for a whole-tensor or square tile. `after` is not read:
// passing a gradient keeps a compiler from moving the call into the forward pass.
std::tuple<Tensor, Tensor> transpose(const Tensor& data, const Tensor& scale,
                                     std::string_view scaling, const OptionalTensor& after);
Tensor dequantize(const Tensor& data, const Tensor& scale, std::string_view scaling,
                  at::ScalarType dtype);
// dequantize(), for an operand that has been checked.
Tensor decoded(const Fp8& x, at::ScalarType dtype);

// The codes, as bytes, and scales of a weight that is to be stored. With `old_scale`, it was stored
// with that and has been changed. With `amax`, that decides the scales.
std::tuple<Tensor, Tensor> round_weight(const Tensor& x, std::string_view scaling,
                                        const OptionalTensor& old_scale,
                                        const OptionalTensor& amax);

// A matrix of bytes, with zeros up to the multiples that quantize gives. It may be `codes` itself.
Tensor pad_codes(const Tensor& codes);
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

// addend + a b^T, in the addend's shape and dtype.
Tensor scaled_addmm(const Tensor& addend, const Tensor& a, const Tensor& a_scale,
                    std::string_view a_scaling, const Tensor& b, const Tensor& b_scale,
                    std::string_view b_scaling, bool fast_accum);

Tensor advance_history(Tensor& history, Tensor& seen, const Tensor& pending, bool most_recent,
                       double margin);
// A row for each layer's step, then one with the maxima of the first `sharing` rows.
Tensor advance_histories(at::TensorList histories, at::TensorList seen, at::TensorList pendings,
                         bool most_recent, double margin, int64_t sharing);
// `measured` has three entries for each layer: for its input, weight and output's gradient.
void record_amaxes(at::TensorList pendings, at::TensorList steps,
                   const c10::List<OptionalTensor>& measured);

// The output if it `writes`, plus `residual`; each row's statistics; and the output's amaxes.
// `report` is "none", "tensor" for what amax_candidates would give, or "lines" for line_amax's.
std::tuple<OptionalTensor, Tensor, OptionalTensor> norm_forward(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double epsilon,
    bool centered, at::ScalarType normalized_dtype, std::string_view report, bool writes,
    const OptionalTensor& residual);
std::tuple<Tensor, OptionalTensor, OptionalTensor> norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const Tensor& statistics,
    bool centered, bool for_weight, bool for_bias, const OptionalTensor& grad_residual);

// core/rope_job.h has the arithmetic. `heads` are q, k and v, each [sequences, length, heads,
// head_dim]. `norm_weights` are q's and k's, or none.
std::vector<Tensor> rope_forward(at::TensorList heads, const Tensor& cos, const Tensor& sin,
                                 at::TensorList norm_weights, double epsilon);
// The three gradients side by side in a token's row, and those of the weights as [2, head_dim] in
// fp32. With weights, `norm_inputs` are forward's q and k.
std::tuple<Tensor, OptionalTensor> rope_backward(at::TensorList grads, const Tensor& cos,
                                                 const Tensor& sin, at::TensorList norm_weights,
                                                 double epsilon, at::TensorList norm_inputs);

}  // namespace torchfp8::ops
