#include "ops/autograd/operand.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

Tensor amax_for(const std::optional<Scaling>& scaling, const Tensor& of_tensor,
                const Tensor& of_lines) {
  if (!scaling || !scaling->tile.spans_axis()) {
    return {};
  }
  return scaling->tile.is_tensor() ? of_tensor : of_lines;
}

OptionalText text_of(const std::optional<Scaling>& scaling) {
  return scaling ? OptionalText(to_text(*scaling)) : std::nullopt;
}

}  // namespace

Tensor Amaxes::for_rows(const std::optional<Scaling>& scaling) const {
  return amax_for(scaling, tensor, rows);
}

Tensor Amaxes::for_columns(const std::optional<Scaling>& scaling) const {
  return amax_for(scaling, tensor, columns);
}

Amaxes measure_tensor(const Tensor& x, const Tensor& step, int64_t operand) {
  return {.tensor = dispatch<amax_candidates>("torchfp8::_amax_candidates", x, if_defined(step),
                                              operand)};
}

Amaxes measure_lines(const Tensor& x) {
  return split_lines(x, dispatch<line_amax>("torchfp8::_line_amax", x));
}

Amaxes split_lines(const Tensor& x, const Tensor& lines) {
  const SymInt rows = row_count(x.sym_sizes());
  return {.rows = lines.narrow_symint(0, 0, rows),
          .columns = lines.narrow_symint(0, rows, column_count(x.sym_sizes()))};
}

Casts cast_operand(const Tensor& x, const Wanted& wanted, const Amaxes& known, Extras extras) {
  if (!wanted.any()) {
    return {};
  }
  const auto [rows, rows_scale, columns, columns_scale, block_amax, column_sums] =
      dispatch<quantize>("torchfp8::quantize", x, text_of(wanted.rows), text_of(wanted.columns),
                         if_defined(known.for_rows(wanted.rows)),
                         if_defined(known.for_columns(wanted.columns)), extras.block_amax,
                         extras.column_sums);
  return {.rows = {or_undefined(rows), or_undefined(rows_scale), wanted.rows.value_or(Scaling{})},
          .columns = {or_undefined(columns), or_undefined(columns_scale),
                      wanted.columns.value_or(Scaling{})},
          .block_amax = or_undefined(block_amax),
          .column_sums = or_undefined(column_sums)};
}

Tensor multiply(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size, const Tensor& bias,
                at::ScalarType dtype, bool fast_accum) {
  const at::AutoDispatchBelowADInplaceOrView skip_the_boxed_autograd_kernel;
  return dispatch<scaled_mm>("torchfp8::scaled_mm", a.data, a.scale, to_text(a.scaling), b.data,
                             b.scale, to_text(b.scaling), size, if_defined(bias), dtype,
                             fast_accum);
}

}  // namespace torchfp8::ops
