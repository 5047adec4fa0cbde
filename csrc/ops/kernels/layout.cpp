// Translates between plain matrices and the layouts of core/layout.h. A plain scale is a grid, with
// one entry for each tile.
#include <ATen/ops/constant_pad_nd.h>

#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

// A view of packed scales whose elements, in order, are the grid's, with any padding that MX has.
Tensor in_grid_order(const Tensor& scale, const Scaling& scaling, int64_t down, int64_t across) {
  const int64_t height = std::max(scaling.tile.rows, 1);
  const Extent extent{down * height, across * std::max(scaling.tile.columns, 1)};
  const auto stride = [&](int64_t line, int64_t along) {
    return scale_index(scaling, extent, line, along);
  };
  if (!scaling.is_mx()) {
    return scale.as_strided({down, across}, {stride(height, 0), stride(0, 1)});
  }
  return scale.as_strided(
      {ceil_div(down, kBlock), 4, 32, ceil_div(across, 4), 4},
      {stride(kBlock, 0), stride(32, 0), stride(1, 0), stride(0, 4), stride(0, 1)});
}

Tensor padded_to(const Tensor& matrix, int rows_multiple, int columns_multiple) {
  const SymInt rows = round_up(matrix.sym_size(0), rows_multiple) - matrix.sym_size(0);
  const SymInt columns = round_up(matrix.sym_size(1), columns_multiple) - matrix.sym_size(1);
  // Comparing a symbolic size would have it compiled again where it needs no padding.
  if (rows.maybe_as_int() == 0 && columns.maybe_as_int() == 0) {
    return matrix;
  }
  return at::constant_pad_nd_symint(matrix, {0, columns, 0, rows});
}

void check_matrix(const Tensor& x, const char* name, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(x.dim() == 2 && x.scalar_type() == dtype, name, " is ", x.scalar_type(),
                    x.sym_sizes(), ". Pass a matrix of ", dtype, ".");
}

}  // namespace

Tensor pad_codes(const Tensor& codes) {
  check_matrix(codes, "codes", at::kByte);
  return padded_to(codes, kPadding, kPadding);
}

Tensor pack_scale(const Tensor& grid, std::string_view scaling_text) {
  const Scaling scaling = parse_scaling(scaling_text);
  check_matrix(grid, "grid", scale_dtype(scaling));
  const SymInt lines = grid.sym_size(0) * std::max(scaling.tile.rows, 1);
  const SymInt depth = grid.sym_size(1) * std::max(scaling.tile.columns, 1);
  check_count(grid, "grid",
              tile_count(lines, scaling.tile.rows) * tile_count(depth, scaling.tile.columns));
  Tensor scale = allocate({scale_count(scaling, lines, depth)}, grid.scalar_type(), grid);
  if (!grid.is_meta() && grid.numel() > 0) {
    const Tensor places = in_grid_order(scale, scaling, grid.size(0), grid.size(1));
    if (places.numel() < scale.numel()) {
      scale.zero_();
    }
    places.copy_(scaling.is_mx() ? padded_to(grid, kBlock, 4).reshape(places.sizes()) : grid);
  }
  return scale;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInts by value.
Tensor unpack_scale(const Tensor& scale, std::string_view scaling_text, SymInt rows,
                    SymInt columns) {
  // NOLINTEND(performance-unnecessary-value-param)
  const Scaling scaling = parse_scaling(scaling_text);
  TORCH_CHECK_TYPE(scale.scalar_type() == scale_dtype(scaling), "scale is ", scale.scalar_type(),
                   ". Pass what quantize returned.");
  Tensor grid =
      allocate({tile_count(rows, scaling.tile.rows), tile_count(columns, scaling.tile.columns)},
               scale.scalar_type(), scale);
  if (!scale.is_meta() && grid.numel() > 0) {
    const auto [down, across] = std::pair(grid.size(0), grid.size(1));
    check_count(scale, "scale",
                scale_count(scaling, down * std::max(scaling.tile.rows, 1),
                            across * std::max(scaling.tile.columns, 1)));
    const Tensor places = in_grid_order(scale.contiguous(), scaling, down, across);
    const Tensor matrix = scaling.is_mx() ? places.reshape({round_up(down, kBlock), -1}) : places;
    grid.copy_(matrix.narrow(0, 0, down).narrow(1, 0, across));
  }
  return grid;
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library, "_pad_codes(Tensor(a) codes) -> Tensor(a)", TORCH_FN(pad_codes));
}

}  // namespace torchfp8::ops
