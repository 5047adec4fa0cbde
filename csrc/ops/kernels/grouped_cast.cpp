#include "ops/kernels/grouped_cast.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "core/recipe.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

bool spans_axis(const Fp8& cast) { return cast.data.defined() && cast.scaling.tile.spans_axis(); }

// Whether a table on the CPU is what its own offsets give for this many rows.
bool is_whole(const Tensor& table, int32_t rows, int32_t groups) {
  const auto given = table_view(table, groups);
  std::vector<int32_t> words(table.numel());
  const GroupTable<int32_t> expected{words.data(), groups};
  sum_groups({.offsets = given.sums(kRowSum) + 1, .rows = rows, .table = expected});
  for (int32_t band = 0; band < most_bands(rows, groups); ++band) {
    assign_band(expected, band);
  }
  expected.fault() = given.fault();  // The products read that.
  return std::equal(words.begin(), words.end(), given.words);
}

}  // namespace

GroupedCast::GroupedCast(const Tensor& beside, const OptionalTensor& table, SymInt groups,
                         SymInt height, SymInt width, int64_t least_depth)
    : beside_(beside),
      table_(or_undefined(table)),
      groups_(std::move(groups)),
      height_(std::move(height)),
      width_(std::move(width)),
      least_depth_(least_depth) {
  check_gemm_sides({groups_, height_, width_, least_depth});
  TORCH_CHECK_VALUE(least_depth >= 0 && least_depth % kGroupPadding == 0, "least_depth is ",
                    least_depth, ". It must be a multiple of ", kGroupPadding, ".");
  TORCH_SYM_CHECK(groups_.sym_ge(is_stack() ? 0 : 1) & height_.sym_ge(0) & width_.sym_ge(0),
                  "there cannot be ", groups_, " groups of ", height_, " by ", width_, ".");
  if (is_stack()) {
    return;
  }
  constexpr const char* kSpoiled =
      "the table is not one that _group_table returned for these rows.";
  TORCH_CHECK_TYPE(table_.scalar_type() == at::kInt && table_.is_contiguous(), kSpoiled);
  check_same_device(table_, "the table", beside, "x");
  check_count(table_, "the table", group_table_size(height_, groups_));
  check_gemm_sides({grouped_depth(height_, groups_)});
  TORCH_CHECK_VALUE(
      !table_.is_cpu() || is_whole(table_, height_.expect_int(), groups_.expect_int()), kSpoiled);
}

Fp8 GroupedCast::empty_cast(OptionalText text, bool is_colwise) const {
  if (!text) {
    return {};
  }
  const Scaling scaling = parse_scaling(*text);
  const auto make = [&](c10::SymIntArrayRef data, c10::SymIntArrayRef scale) {
    return Fp8{.data = allocate(data, torch_dtype(scaling.format), beside_),
               .scale = allocate(scale, scale_dtype(scaling), beside_),
               .scaling = scaling};
  };
  if (is_stack()) {
    const SymInt& lines = is_colwise ? width_ : height_;
    const SymInt& depth = is_colwise ? height_ : width_;
    return make({groups_, padded(lines), padded(depth)},
                {groups_, scale_count(scaling, lines, depth)});
  }
  const SymInt depth = grouped_depth(height_, groups_);
  return is_colwise ? make({padded(width_), least_depth_ > 0 ? depth.max(least_depth_) : depth},
                           {colwise_scale_count(scaling, height_, groups_, width_)})
                    : make({grouped_lines(height_), padded(width_)},
                           {rowwise_scale_count(scaling, height_, groups_, width_)});
}

GroupedQuantizeJob GroupedCast::job(const Orientation& rows, const Orientation& columns) const {
  return {.x = {.rows = height_.expect_int(), .columns = width_.expect_int()},
          .table = table_view(table_, groups_.expect_int()),
          .rows = rows,
          .columns = columns,
          .least_depth = least_depth_};
}

Tensor GroupedCast::line_amaxes(Pass pass) const {
  Tensor result = allocate({all_amaxes()}, at::kFloat, beside_);
  on_device(beside_.device(), [&](const Kernels& kernels) {
    constexpr Scaling kByLine{.tile = {.rows = 1, .columns = 0}};
    float* first = writable<float>(result.zero_());
    if (has_blocks()) {
      pass(kernels,
           job({.scaling = kByLine, .tile_amax = first},
               {.scaling = kByLine, .tile_amax = first + row_amaxes().expect_int()}),
           false);
    }
  });
  return result;
}

GroupedCasts GroupedCast::casts(OptionalText rows_text, OptionalText columns_text, Tensor lines,
                                Pass pass) const {
  if (lines.defined()) {
    check_floats(lines, "lines", beside_);
    check_count(lines, "lines", all_amaxes());
  }
  const Fp8 rows = empty_cast(rows_text, false);
  const Fp8 columns = empty_cast(columns_text, true);
  on_device(beside_.device(), [&](const Kernels& kernels) {
    if (!has_blocks()) {
      return;
    }
    const at::AutoDispatchBelowADInplaceOrView no_views;
    Tensor of_columns;
    Tensor of_groups;
    if (spans_axis(rows) || spans_axis(columns)) {
      lines = lines.defined() ? lines.reshape({-1}).contiguous() : line_amaxes(pass);
      of_columns = lines.slice(0, row_amaxes().expect_int());
    }
    const auto orientation = [&](const Fp8& cast, const Tensor& of_lines) {
      const bool is_whole = spans_axis(cast) && cast.scaling.tile.is_tensor();
      if (is_whole && !of_groups.defined()) {
        of_groups = of_columns.view({-1, width_.expect_int()}).amax(1);
      }
      return Orientation{
          .scaling = cast.scaling,
          .amax = spans_axis(cast) ? readable<float>(is_whole ? of_groups : of_lines) : nullptr,
          .data = writable<uint8_t>(cast.data),
          .scale = writable<void>(cast.scale)};
    };
    Orientation of_rows = orientation(rows, lines);
    Tensor multipliers;
    if (!is_stack() && spans_axis(rows) && rows.scaling.tile.is_row()) {
      // Tokens' scales lie with no gaps, where a group's padding would overwrite the next group's.
      multipliers = allocate(rows.scale.sym_sizes(), at::kFloat, beside_);
      kernels.scale(of_rows.amax, multipliers.numel(), rows.scaling, writable<float>(rows.scale),
                    writable<float>(multipliers));
      of_rows = {.scaling = rows.scaling,
                 .multiplier = readable<float>(multipliers),
                 .data = of_rows.data};
    }
    pass(kernels, job(of_rows, orientation(columns, of_columns)), true);
  });
  return {if_defined(rows.data), if_defined(rows.scale), if_defined(columns.data),
          if_defined(columns.scale)};
}

}  // namespace torchfp8::ops
