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
// Each row's amax, then that of each column within each group.
Tensor grouped_line_amax(const Tensor& x, const OptionalTensor& table, SymInt groups);
// `lines` is grouped_line_amax()'s result. Without it, x is measured if a tile spans an axis.
// Tokens' colwise data is at least `least_depth` long, for Note [The spilling tile].
GroupedCasts grouped_quantize(const Tensor& x, const OptionalTensor& table, SymInt groups,
                              OptionalText rows, OptionalText columns, const OptionalTensor& lines,
                              int64_t least_depth = 0);

// With a `size` of [R, N], each group of the rowwise tokens `a` times its matrix of the stack `b`.
// With [G, M, N], each group of the colwise tokens `a` times that of `b`. A table that is already
// on the CPU spares a GPU's slower route its wait.
Tensor grouped_scaled_mm(const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                         const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                         const Tensor& table, c10::SymIntArrayRef size, at::ScalarType out_dtype,
                         bool fast_accum);
// In high precision: [R, K] by [G, N, K] to [R, N], or [R, M] by [R, N] to [G, M, N].
Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& table, SymInt groups);

inline GroupTable<const int32_t> table_view(const Tensor& table, int64_t groups) {
  return {.words = readable<int32_t>(table), .groups = static_cast<int32_t>(groups)};
}

// The table on the CPU, which may take a wait. It raises if the offsets were bad, or in a capture.
Tensor checked_on_host(const Tensor& table, int64_t groups);

}  // namespace torchfp8::ops
