// The operators that convert to and from FP8.
#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/kernels/rounding.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

SymInt tiles_in(const SymInt& lines, const SymInt& depth, Tile tile) {
  return tile_count(lines, tile.rows) * tile_count(depth, tile.columns);
}

Tensor empty_data(const Tensor& x, const SymInt& lines, const SymInt& depth, Format format) {
  return allocate({padded(lines), padded(depth)}, torch_dtype(format), x);
}

// One orientation of `quantize`: its outputs, and the amax that it scales by.
struct Side {
  Side(const Tensor& x, const SymInt& lines, const SymInt& depth, OptionalText text,
       const OptionalTensor& supplied, const char* name)
      : amax(or_undefined(supplied)) {
    if (!text) {
      TORCH_CHECK_VALUE(!amax.defined(), name,
                        " is given without a scaling. Pass both or neither.");
      return;
    }
    out.scaling = parse_scaling(*text);
    if (amax.defined()) {
      if (out.scaling.tile.is_tensor()) {
        checked_dtype(amax.scalar_type(), name);
        check_same_device(amax, name, x, "x");
      } else {
        check_floats(amax, name, x);
        check_count(amax, name, tiles_in(lines, depth, out.scaling.tile));
      }
    }
    out.data = empty_data(x, lines, depth, out.scaling.format);
    out.scale = allocate({scale_count(out.scaling, lines, depth)}, scale_dtype(out.scaling), x);
  }

  bool lacks_amax(Tile tile) const {
    return out.data.defined() && !amax.defined() && out.scaling.tile == tile;
  }

  // Every block reads all of a whole tensor's candidates, so a long list is reduced first.
  void prepare_amax() {
    if (amax.defined()) {
      const bool reduce =
          out.scaling.tile.is_tensor() &&
          (amax.numel() > kAmaxCandidates || amax.numel() == 0 || amax.scalar_type() != at::kFloat);
      amax = reduce ? amax_candidates(amax, std::nullopt, 0) : amax.contiguous();
    }
  }

  void fill_for_empty_input() const {
    if (out.scale.defined() && !out.scaling.is_mx()) {
      out.scale.fill_(factors_for(0, out.scaling).scale);
    }
  }

  Orientation orientation(const float* known) const {
    return {.scaling = out.scaling,
            .amax = readable<float>(amax),
            .candidates = amax.defined() ? amax.numel() : 0,
            .known = known,
            .data = writable<uint8_t>(out.data),
            .scale = writable<void>(out.scale)};
  }

  Fp8 out;
  Tensor amax;
};

// Tiles that span an axis take a pass of their own, which both orientations share.
void measure_missing(const StackView& view, Side& rows, Side& columns) {
  c10::SmallVector<Tensor, 3> stack;
  for (const MatrixView& band : view.bands) {
    stack.push_back(band.owner);
  }
  constexpr Tile kTensor{.rows = 0, .columns = 0};
  constexpr Tile kLine{.rows = 1, .columns = 0};
  if (rows.lacks_amax(kTensor) || columns.lacks_amax(kTensor)) {
    const Tensor candidates = stack_amax_candidates(stack, std::nullopt, 0);
    for (Side* side : {&rows, &columns}) {
      side->amax = side->lacks_amax(kTensor) ? candidates : side->amax;
    }
  }
  if (columns.lacks_amax(kLine) || (rows.lacks_amax(kLine) && stack.size() > 1)) {
    const Tensor lines = stack_line_amax(stack);
    columns.amax = columns.lacks_amax(kLine) ? lines.slice(0, view.rows) : columns.amax;
    rows.amax = rows.lacks_amax(kLine) ? lines : rows.amax;
  } else if (rows.lacks_amax(kLine)) {
    rows.amax = ops::amax(stack[0], {kLine.rows, kLine.columns});
  }
}

// `norm` may give a norm's statistics and parameters, and `rows.known` for either orientation.
QuantizeResult quantized(at::TensorList stack, const QuantizeJob& norm, OptionalText rows_text,
                         OptionalText columns_text, const OptionalTensor& rows_amax,
                         const OptionalTensor& columns_amax, bool wants_block_amax,
                         bool wants_column_sums) {
  const SymInt height = StackView::checked_height(stack);
  const Tensor& x = stack[0];
  TORCH_CHECK_VALUE(rows_text || columns_text,
                    "quantize was given no scaling. Pass rows, columns or both.");
  const SymInt width = column_count(x.sym_sizes());
  Side rows(x, height, width, rows_text, rows_amax, "rows_amax");
  Side columns(x, width, height, columns_text, columns_amax, "columns_amax");
  Tensor block_amax;
  if (wants_block_amax) {
    block_amax = allocate({ceil_div(height, kBlock) * ceil_div(width, kBlock)}, at::kFloat, x);
  }
  Tensor column_sums;
  if (wants_column_sums) {
    column_sums = allocate({ceil_div(height, kBlock), width}, at::kFloat, x);
  }

  on_device(x.device(), [&](const Kernels& kernels) {
    if (height == 0 || width == 0) {
      rows.fill_for_empty_input();
      columns.fill_for_empty_input();
      return;
    }
    const StackView view(stack);
    const bool one_amax =
        rows.amax.is_same(columns.amax) && rows.out.scaling.tile == columns.out.scaling.tile;
    rows.prepare_amax();
    columns.amax = one_amax ? rows.amax : columns.amax;
    columns.prepare_amax();
    measure_missing(view, rows, columns);
    view.for_each_band({.rows = rows.orientation(norm.rows.known),
                        .columns = columns.orientation(norm.rows.known),
                        .block_amax = writable<float>(block_amax),
                        .column_sums = writable<float>(column_sums),
                        .statistics = norm.statistics,
                        .affine = norm.affine},
                       [&](const QuantizeJob& job) { kernels.quantize(job); });
    if (rows.out.scaling.stochastic && norm.statistics == nullptr) {
      round_again(kernels, view, rows.out);
    }
  });
  return {if_defined(rows.out.data),     if_defined(rows.out.scale), if_defined(columns.out.data),
          if_defined(columns.out.scale), if_defined(block_amax),     if_defined(column_sums)};
}

}  // namespace

QuantizeResult quantize(const Tensor& x, OptionalText rows, OptionalText columns,
                        const OptionalTensor& rows_amax, const OptionalTensor& columns_amax,
                        bool block_amax, bool column_sums) {
  return quantized(x, {}, rows, columns, rows_amax, columns_amax, block_amax, column_sums);
}

QuantizeResult stack_quantize(at::TensorList stack, OptionalText rows, OptionalText columns,
                              const OptionalTensor& rows_amax, const OptionalTensor& columns_amax,
                              bool block_amax) {
  return quantized(stack, {}, rows, columns, rows_amax, columns_amax, block_amax, false);
}

std::tuple<Tensor, Tensor> norm_quantize(const Tensor& x, const Tensor& statistics,
                                         const OptionalTensor& weight, const OptionalTensor& bias,
                                         at::ScalarType normalized_dtype, std::string_view scaling,
                                         bool transposes, const OptionalTensor& amax,
                                         const OptionalTensor& step) {
  check_norm_input(x);
  check_parameter(weight, "weight", x);
  check_parameter(bias, "bias", x);
  check_floats(statistics, "statistics", x);
  check_count(statistics, "statistics", row_count(x.sym_sizes()) * 2);
  TORCH_CHECK_VALUE(is_given(amax) || !parse_scaling(scaling).tile.spans_axis(), "the tiles of ",
                    scaling, " span an axis. Pass the amax that the norm reported.");
  if (is_given(step)) {
    check_floats(*step, "step", x);
    check_count(*step, "step", kStepSize);
  }
  QuantizeJob norm{.affine = {.normalized_dtype = checked_dtype(normalized_dtype, "dtype")}};
  std::array tensors{x, statistics, or_undefined(weight), or_undefined(bias), or_undefined(step)};
  if (!x.is_meta()) {
    std::ranges::transform(tensors, tensors.begin(), packed);
    norm.statistics = readable<RowStatistics>(tensors[1]);
    norm.affine.weight = as_parameter(tensors[2]);
    norm.affine.bias = as_parameter(tensors[3]);
    norm.rows.known = readable<float>(tensors[4]);  // The input's comes first.
  }
  const QuantizeResult parts =
      transposes ? quantized(tensors[0], norm, {}, scaling, {}, amax, false, false)
                 : quantized(tensors[0], norm, scaling, {}, amax, {}, false, false);
  return {or_undefined(transposes ? std::get<2>(parts) : std::get<0>(parts)),
          or_undefined(transposes ? std::get<3>(parts) : std::get<1>(parts))};
}

Tensor cast(const Tensor& x, const Tensor& multiplier, std::string_view scaling_text) {
  checked_dtype(x.scalar_type(), "x");
  const Scaling scaling = parse_scaling(scaling_text);
  const SymInt height = row_count(x.sym_sizes());
  const SymInt width = column_count(x.sym_sizes());
  check_floats(multiplier, "multiplier", x);
  check_count(multiplier, "multiplier", tiles_in(height, width, scaling.tile));
  Tensor result = allocate(x.sym_sizes(), torch_dtype(scaling.format), x);
  on_device(x.device(), [&](const Kernels& kernels) {
    if (x.numel() == 0) {
      return;
    }
    const MatrixView view(x);
    const auto [rows, columns] = std::pair(view.matrix.rows, view.matrix.columns);
    const bool ragged = rows % kPadding != 0 || columns % kPadding != 0;
    const Tensor data = ragged ? empty_data(x, rows, columns, scaling.format) : result;
    const Tensor multipliers = multiplier.contiguous();
    kernels.quantize(oriented_for_memory({.x = view.matrix,
                                          .rows = {.scaling = scaling,
                                                   .multiplier = readable<float>(multipliers),
                                                   .data = writable<uint8_t>(data)}}));
    if (ragged) {
      result.view({rows, columns}).copy_(data.narrow(0, 0, rows).narrow(1, 0, columns));
    }
  });
  return result;
}

// The result has the scaling's FP8 dtype, even where `data` is a uint8 view. MX data is
// rescaled: Note [Transposing MX].
std::tuple<Tensor, Tensor> transpose(const Tensor& data, const Tensor& scale,
                                     std::string_view scaling, const OptionalTensor& /*after*/) {
  const Fp8 x{.data = data, .scale = scale, .scaling = parse_scaling(scaling)};
  TORCH_CHECK_VALUE(x.scaling.tile.rows != 1 || x.scaling.is_mx(), "the tiles of ", scaling,
                    " run along rows, so its FP8 data cannot be transposed. Quantize the ",
                    "transposed values instead.");
  x.check("data");
  const SymInt lines = data.sym_size(1);
  const SymInt depth = data.sym_size(0);
  const Tensor new_data = allocate({lines, depth}, torch_dtype(x.scaling.format), data);
  const Tensor new_scale =
      allocate({scale_count(x.scaling, lines, depth)}, scale_dtype(x.scaling), data);
  on_device(data.device(), [&](const Kernels& kernels) {
    if (data.numel() > 0) {
      kernels.transpose({.x = x.pack().view(),
                         .data = writable<uint8_t>(new_data),
                         .scale = writable<void>(new_scale)});
    } else if (new_scale.numel() > 0) {
      new_scale.copy_(scale.reshape({1}));
    }
  });
  return {new_data, new_scale};
}

// The result has the padded shape of `data`.
Tensor dequantize(const Tensor& data, const Tensor& scale, std::string_view scaling,
                  at::ScalarType dtype) {
  const Fp8 x{.data = data, .scale = scale, .scaling = parse_scaling(scaling)};
  x.check("data");
  return decoded(x, dtype);
}

Tensor decoded(const Fp8& x, at::ScalarType dtype) {
  const Dtype wanted = checked_dtype(dtype, "dtype");
  Tensor result = allocate(x.data.sym_sizes(), dtype, x.data);
  on_device(x.data.device(), [&](const Kernels& kernels) {
    if (x.data.numel() > 0) {
      kernels.dequantize(x.pack().view(), writable<void>(result), wanted);
    }
  });
  return result;
}

}  // namespace torchfp8::ops
