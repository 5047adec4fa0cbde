// The kernels of the operators for experts. See Note [Groups] for the layouts.
//
// With a `table`, x is tokens [R, K], and otherwise a stack [G, N, K].
#pragma once

#include "core/groups.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {

// Rows' data and scale, then columns' data and scale.
using GroupedCasts = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

// On the CPU, it raises for bad offsets.
Tensor group_table(const Tensor& offsets, SymInt rows);
// [tokens * choices, features] to [tokens, features]. `rows_of_token` is [tokens, choices].
Tensor sum_rows(const Tensor& x, const Tensor& rows_of_token);
// Each row's amax, then that of each column within each group.
Tensor grouped_line_amax(const Tensor& x, const OptionalTensor& table, SymInt groups);
// `lines` is grouped_line_amax()'s result. Without it, x is measured if a tile spans an axis.
// Tokens' colwise data is at least `least_depth` long, for Note [The spilling tile].
GroupedCasts grouped_quantize(const Tensor& x, const OptionalTensor& table, SymInt groups,
                              OptionalText rows, OptionalText columns, const OptionalTensor& lines,
                              int64_t least_depth = 0);
// One orientation, in the scaling `target`, of a stack of `size` that exists only as the cast of
// one tall matrix. `after` keeps a compiler from moving the work ahead of that tensor.
std::tuple<Tensor, Tensor> requantize(const Tensor& data, const Tensor& scale,
                                      std::string_view scaling, c10::SymIntArrayRef size,
                                      std::string_view target, bool transposes,
                                      const OptionalTensor& after);

// The gate between experts' GEMMs: core/gate_job.h. As text it is "silu" or "gelu_tanh", then any
// of "alpha=1.702", which scales the sigmoid's argument, "limit=7", "up_offset=1" and
// "interleaved". Both return the values, if asked for, and then the casts as grouped_quantize does.
using GateResult =
    std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;
GateResult gate_forward(const Tensor& gate_up, const OptionalTensor& bias,
                        const OptionalTensor& row_weights, const Tensor& table, SymInt groups,
                        std::string_view gate, bool values, OptionalText rows,
                        OptionalText columns);
// `saved` is the cast of gate_up in kSavedScaling. The gradients of the bias and of the rows'
// weights come last, in fp32, for those that are given.
using GateGradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                 OptionalTensor, OptionalTensor, OptionalTensor>;
GateGradients gate_backward(const Tensor& grad, const Tensor& saved, const Tensor& saved_scale,
                            const OptionalTensor& bias, const OptionalTensor& row_weights,
                            const Tensor& table, SymInt groups, std::string_view gate, bool values,
                            OptionalText rows, OptionalText columns, int64_t least_depth);

// With a `size` of [R, N], each group of the rowwise tokens `a` times its matrix of the stack `b`.
// With [G, M, N], each group of the colwise tokens `a` times that of `b`. A table that is already
// on the CPU spares a GPU's slower route its wait. `transposes_b` takes the transpose of each
// matrix as its turn comes, so that no copy of the stack is held.
Tensor grouped_scaled_mm(const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                         const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                         const Tensor& table, c10::SymIntArrayRef size, at::ScalarType out_dtype,
                         bool fast_accum, bool transposes_b = false);
// In high precision: [R, K] by [G, N, K] to [R, N], or [R, M] by [R, N] to [G, M, N].
Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& table, SymInt groups);

inline GroupTable<const int32_t> table_view(const Tensor& table, int64_t groups) {
  return {.words = readable<int32_t>(table), .groups = static_cast<int32_t>(groups)};
}

// The table on the CPU, which may take a wait. It raises if the offsets were bad, or in a capture.
Tensor checked_on_host(const Tensor& table, int64_t groups);

}  // namespace torchfp8::ops
