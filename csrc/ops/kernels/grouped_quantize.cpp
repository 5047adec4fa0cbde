// The operators that divide tokens into groups, and cast each group by itself.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/recipe.h"
#include "ops/kernels/grouped_cast.h"
#include "ops/kernels/rounding.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

GroupedCast cast_of(const Tensor& x, const OptionalTensor& table, SymInt groups,
                    int64_t least_depth) {
  checked_dtype(x.scalar_type(), "x");
  TORCH_CHECK_VALUE(x.dim() == (is_given(table) ? 2 : 3), "x has shape ", x.sym_sizes(),
                    ". Pass a matrix with a table, or a stack of matrices without one.");
  if (!is_given(table)) {
    TORCH_SYM_CHECK(x.sym_size(0).sym_eq(groups), "x has shape ", x.sym_sizes(), ". It needs ",
                    groups, " matrices.");
  }
  return {x, table, std::move(groups), x.sym_size(-2), x.sym_size(-1), least_depth};
}

auto reading(const Tensor& x) {
  return [&](const Kernels& kernels, GroupedQuantizeJob job, bool /*writes*/) {
    job.x.data = x.const_data_ptr();
    job.x.dtype = checked_dtype(x.scalar_type(), "x");
    job.x.row_stride = x.stride(-2);
    job.x.column_stride = x.stride(-1);
    job.stack_stride = job.is_stack() ? x.stride(0) : 0;
    kernels.grouped_quantize(with_stack_along_memory(job));
  };
}

}  // namespace

Tensor checked_on_host(const Tensor& table, int64_t groups) {
  TORCH_CHECK(table.is_cpu() || !is_capturing(table.device()),
              "these experts take a GEMM each, after the host has read their offsets, which a CUDA "
              "graph cannot capture. Run them outside the graph, or with a recipe whose route in "
              "torchfp8.summary(model) is 'grouped GEMM'.");
  Tensor on_host = table.cpu();
  const int32_t fault = table_view(on_host, groups).fault();
  TORCH_CHECK_VALUE(fault == kNoGroup, "offsets[", fault,
                    "] is negative, is less than the one before it, or passes the input's last "
                    "row. Pass each group's end: counts.cumsum(0, dtype=torch.int32).");
  return on_host;
}

Tensor group_table(const Tensor& offsets, SymInt rows) {
  TORCH_CHECK_TYPE(offsets.scalar_type() == at::kInt, "offsets is ",
                   c10::getDtypeNames(offsets.scalar_type()).first,
                   ". Pass each group's end as int32: counts.cumsum(0, dtype=torch.int32).");
  TORCH_CHECK_VALUE(offsets.dim() == 1, "offsets has shape ", offsets.sym_sizes(),
                    ". It needs one dimension.");
  const SymInt groups = offsets.sym_size(0);
  TORCH_SYM_CHECK(groups.sym_ge(1), "offsets is empty. There must be one group at least.");
  TORCH_SYM_CHECK(rows.sym_ge(0), "rows is ", rows, ". It cannot be negative.");
  check_gemm_sides({rows, groups, grouped_depth(rows, groups)});
  Tensor table = allocate({group_table_size(rows, groups)}, at::kInt, offsets);
  on_device(offsets.device(), [&](const Kernels& kernels) {
    const Tensor ends = offsets.contiguous();
    kernels.group_table({.offsets = readable<int32_t>(ends),
                         .rows = static_cast<int32_t>(rows.expect_int()),
                         .table = {writable<int32_t>(table), static_cast<int32_t>(ends.numel())}});
  });
  return table.is_cpu() ? checked_on_host(table, offsets.numel()) : table;
}

Tensor sum_rows(const Tensor& x, const Tensor& rows_of_token) {
  const Dtype dtype = checked_dtype(x.scalar_type(), "x");
  TORCH_CHECK_VALUE(
      x.dim() == 2 && rows_of_token.dim() == 2 && rows_of_token.scalar_type() == at::kLong,
      "x and rows_of_token must be matrices, and the second int64.");
  check_same_device(rows_of_token, "rows_of_token", x, "x");
  check_count(rows_of_token, "rows_of_token", x.sym_size(0));
  Tensor sums = allocate({rows_of_token.sym_size(0), x.sym_size(1)}, x.scalar_type(), x);
  on_device(x.device(), [&](const Kernels& kernels) {
    if (x.numel() == 0) {
      sums.zero_();
      return;
    }
    const Tensor rows = packed(x);
    const Tensor index = rows_of_token.contiguous();
    kernels.sum_rows({readable<void>(rows), writable<void>(sums), dtype, readable<int64_t>(index),
                      index.size(0), index.size(1), x.size(1)});
  });
  return sums;
}

Tensor grouped_line_amax(const Tensor& x, const OptionalTensor& table, SymInt groups) {
  return cast_of(x, table, std::move(groups), 0).line_amaxes(reading(x));
}

GroupedCasts grouped_quantize(const Tensor& x, const OptionalTensor& table, SymInt groups,
                              OptionalText rows, OptionalText columns, const OptionalTensor& lines,
                              int64_t least_depth) {
  GroupedCasts casts = cast_of(x, table, std::move(groups), least_depth)
                           .casts(rows, columns, or_undefined(lines), reading(x));
  if (rows && x.dim() == 3 && parse_scaling(*rows).stochastic) {
    on_device(x.device(), [&](const Kernels& kernels) {
      const at::AutoDispatchBelowADInplaceOrView no_views;
      const Tensor data = or_undefined(std::get<0>(casts));
      const Tensor scale = or_undefined(std::get<1>(casts));
      for (int64_t i = 0; x.numel() > 0 && i < x.size(0); ++i) {
        round_again(kernels, StackView(x[i]), {data[i], scale[i], parse_scaling(*rows)});
      }
    });
  }
  return casts;
}

std::tuple<Tensor, Tensor> requantize(const Tensor& data, const Tensor& scale,
                                      std::string_view scaling, c10::SymIntArrayRef size,
                                      std::string_view target, bool transposes,
                                      const OptionalTensor& /*after*/) {
  const Fp8 source{.data = data, .scale = scale, .scaling = parse_scaling(scaling)};
  source.check("data");
  TORCH_CHECK_VALUE(size.size() == 3, "size is ", size, ". Pass [groups, rows, columns].");
  const GroupedCast cast(data, {}, size[0], size[1], size[2]);
  TORCH_SYM_CHECK(
      data.sym_size(0).sym_eq(padded(size[0] * size[1])) & data.sym_size(1).sym_eq(padded(size[2])),
      "data is ", data.sym_sizes(), ", which is not the cast of a stack of ", size, ".");
  const auto pass = [&](const Kernels& kernels, const GroupedQuantizeJob& job, bool /*writes*/) {
    const Fp8 packed = source.pack();
    kernels.requantize({.source = packed.view(), .result = job});
  };
  const auto [rows, rows_scale, columns, columns_scale] =
      transposes ? cast.casts({}, target, {}, pass) : cast.casts(target, {}, {}, pass);
  return {or_undefined(transposes ? columns : rows),
          or_undefined(transposes ? columns_scale : rows_scale)};
}

}  // namespace torchfp8::ops
