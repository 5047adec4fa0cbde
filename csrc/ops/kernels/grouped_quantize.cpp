// The operators that divide tokens into groups, and cast each group by itself.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/recipe.h"
#include "ops/kernels/grouped.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

// What is cast, and the sizes of what comes of it.
struct Source {
  Source(const Tensor& tensor, const OptionalTensor& given, SymInt count, int64_t depth = 0)
      : x(tensor), table(or_undefined(given)), groups(std::move(count)), least_depth(depth) {
    checked_dtype(x.scalar_type(), "x");
    TORCH_CHECK_VALUE(x.dim() == (is_stack() ? 3 : 2), "x has shape ", x.sym_sizes(),
                      ". Pass a matrix with a table, or a stack of matrices without one.");
    height = x.sym_size(-2);
    width = x.sym_size(-1);
    check_gemm_sides({groups, height, width, least_depth});
    TORCH_CHECK_VALUE(least_depth % kGroupPadding == 0, "least_depth is ", least_depth,
                      ". It must be a multiple of ", kGroupPadding, ".");
    if (is_stack()) {
      TORCH_SYM_CHECK(x.sym_size(0).sym_eq(groups), "x has shape ", x.sym_sizes(), ". It needs ",
                      groups, " matrices.");
      return;
    }
    TORCH_CHECK_TYPE(table.scalar_type() == at::kInt && table.is_contiguous(),
                     "the table is not one that _group_table returned.");
    check_same_device(table, "the table", x, "x");
    check_count(table, "the table", group_table_size(height, groups));
  }

  bool is_stack() const { return !table.defined(); }
  SymInt row_amaxes() const { return is_stack() ? groups * height : grouped_lines(height); }
  SymInt line_amaxes() const { return row_amaxes() + (groups * width); }

  Fp8 empty_cast(OptionalText text, bool is_colwise) const {
    if (!text) {
      return {};
    }
    const Scaling scaling = parse_scaling(*text);
    const auto make = [&](c10::SymIntArrayRef data, c10::SymIntArrayRef scale) {
      return Fp8{.data = allocate(data, torch_dtype(scaling.format), x),
                 .scale = allocate(scale, scale_dtype(scaling), x),
                 .scaling = scaling};
    };
    if (is_stack()) {
      const SymInt& lines = is_colwise ? width : height;
      const SymInt& depth = is_colwise ? height : width;
      return make({groups, padded(lines), padded(depth)},
                  {groups, scale_count(scaling, lines, depth)});
    }
    const SymInt depth = grouped_depth(height, groups);
    return is_colwise ? make({padded(width), least_depth > 0 ? depth.max(least_depth) : depth},
                             {colwise_scale_count(scaling, height, groups, width)})
                      : make({grouped_lines(height), padded(width)},
                             {rowwise_scale_count(scaling, height, groups, width)});
  }

  // Idle groups have padding to write even when there is no token.
  bool has_blocks() const { return is_stack() ? x.numel() > 0 : x.size(1) > 0; }

  void run(const Kernels& kernels, const Orientation& rows, const Orientation& columns) const {
    const GroupedQuantizeJob job{.x = {.data = x.const_data_ptr(),
                                       .dtype = checked_dtype(x.scalar_type(), "x"),
                                       .rows = x.size(-2),
                                       .columns = x.size(-1),
                                       .row_stride = x.stride(-2),
                                       .column_stride = x.stride(-1)},
                                 .table = table_view(table, groups.expect_int()),
                                 .stack_stride = is_stack() ? x.stride(0) : 0,
                                 .rows = rows,
                                 .columns = columns,
                                 .least_depth = least_depth};
    kernels.grouped_quantize(with_stack_along_memory(job));
  }

  Tensor x;
  Tensor table;
  SymInt groups;
  int64_t least_depth;
  SymInt height;
  SymInt width;
};

bool spans_axis(const Fp8& cast) { return cast.data.defined() && cast.scaling.tile.spans_axis(); }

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

Tensor grouped_line_amax(const Tensor& x, const OptionalTensor& table, SymInt groups) {
  const Source source(x, table, std::move(groups));
  Tensor result = allocate({source.line_amaxes()}, at::kFloat, x);
  on_device(x.device(), [&](const Kernels& kernels) {
    constexpr Scaling kByLine{.tile = {.rows = 1, .columns = 0}};
    float* first = writable<float>(result.zero_());
    if (source.has_blocks()) {
      source.run(kernels, {.scaling = kByLine, .tile_amax = first},
                 {.scaling = kByLine, .tile_amax = first + source.row_amaxes().expect_int()});
    }
  });
  return result;
}

GroupedCasts grouped_quantize(const Tensor& x, const OptionalTensor& table, SymInt groups,
                              OptionalText rows_text, OptionalText columns_text,
                              const OptionalTensor& given_lines, int64_t least_depth) {
  const Source source(x, table, std::move(groups), least_depth);
  if (is_given(given_lines)) {
    check_floats(*given_lines, "lines", x);
    check_count(*given_lines, "lines", source.line_amaxes());
  }
  const Fp8 rows = source.empty_cast(rows_text, false);
  const Fp8 columns = source.empty_cast(columns_text, true);
  on_device(x.device(), [&](const Kernels& kernels) {
    if (!source.has_blocks()) {
      return;
    }
    const at::AutoDispatchBelowADInplaceOrView no_views;
    Tensor lines = or_undefined(given_lines);
    Tensor of_columns;
    Tensor of_groups;
    if (spans_axis(rows) || spans_axis(columns)) {
      lines = lines.defined() ? lines.reshape({-1}).contiguous()
                              : grouped_line_amax(x, table, source.groups);
      of_columns = lines.slice(0, source.row_amaxes().expect_int());
    }
    const auto orientation = [&](const Fp8& cast, const Tensor& of_lines) {
      const bool is_whole = spans_axis(cast) && cast.scaling.tile.is_tensor();
      if (is_whole && !of_groups.defined()) {
        of_groups = of_columns.view({-1, x.size(-1)}).amax(1);
      }
      return Orientation{
          .scaling = cast.scaling,
          .amax = spans_axis(cast) ? readable<float>(is_whole ? of_groups : of_lines) : nullptr,
          .data = writable<uint8_t>(cast.data),
          .scale = writable<void>(cast.scale)};
    };
    Orientation of_rows = orientation(rows, lines);
    Tensor multipliers;
    if (!source.is_stack() && spans_axis(rows) && rows.scaling.tile.is_row()) {
      // Tokens' scales lie with no gaps, where a group's padding would overwrite the next group's.
      multipliers = allocate(rows.scale.sym_sizes(), at::kFloat, x);
      kernels.scale(of_rows.amax, multipliers.numel(), rows.scaling, writable<float>(rows.scale),
                    writable<float>(multipliers));
      of_rows = {.scaling = rows.scaling,
                 .multiplier = readable<float>(multipliers),
                 .data = of_rows.data};
    }
    source.run(kernels, of_rows, orientation(columns, of_columns));
  });
  return {if_defined(rows.data), if_defined(rows.scale), if_defined(columns.data),
          if_defined(columns.scale)};
}

}  // namespace torchfp8::ops
