#include "ops/autograd/operand.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

constexpr Tile kWhole{.rows = 0, .columns = 0};
constexpr Tile kLine{.rows = 1, .columns = 0};

enum Part : uint8_t {
  kRowwiseData,
  kRowwiseScale,
  kColwiseData,
  kColwiseScale,
  kBlockAmax,
  kColumnSums,
  kRowwiseAmax,
  kColwiseAmax,
  kParts,
};

std::optional<Scaling> parsed(OptionalText text) {
  return text ? std::optional(parse_scaling(*text)) : std::nullopt;
}

// The orientations that must come from the high-precision tensor.
CastSpec missing_from(const Operand& known, CastSpec spec) {
  if (known.rowwise.data.defined() || transposes_exactly(known.colwise)) {
    spec.rowwise.reset();
  }
  if (known.colwise.data.defined() || transposes_exactly(known.rowwise)) {
    spec.colwise.reset();
  }
  return spec;
}

// Gives `rows` and `columns` to the orientations that have `tile`.
void supply(Operand& operand, const CastSpec& spec, Tile tile, const Tensor& rows,
            const Tensor& columns) {
  if (spec.rowwise && spec.rowwise->tile == tile) {
    operand.rowwise_amax = rows;
  }
  if (spec.colwise && spec.colwise->tile == tile) {
    operand.colwise_amax = columns;
  }
}

// `lines` holds the amax of each of x's rows, then of each column.
void supply_lines(Operand& operand, const CastSpec& spec, const Tensor& x, const Tensor& lines) {
  const SymInt columns = column_count(x.sym_sizes());
  const SymInt rows = lines.sym_size(0) - columns;
  supply(operand, spec, kLine, lines.narrow_symint(0, 0, rows),
         lines.narrow_symint(0, rows, columns));
}

Tensor candidates_of(at::TensorList x, const CastOptions& options) {
  const OptionalTensor step = if_defined(options.delayed_amaxes);
  const auto role = static_cast<int64_t>(options.role);
  return x.size() == 1
             ? dispatch<amax_candidates>("torchfp8::_amax_candidates", x[0], step, role)
             : dispatch<stack_amax_candidates>("torchfp8::_stack_amax_candidates", x, step, role);
}

Tensor lines_of(at::TensorList x) {
  return x.size() == 1 ? dispatch<line_amax>("torchfp8::_line_amax", x[0])
                       : dispatch<stack_line_amax>("torchfp8::_stack_line_amax", x);
}

QuantizeResult casts_of(at::TensorList x, const Operand& known, const CastSpec& spec,
                        const CastOptions& options) {
  const OptionalTensor of_rows = spec.rowwise ? if_defined(known.rowwise_amax) : std::nullopt;
  const OptionalTensor of_columns = spec.colwise ? if_defined(known.colwise_amax) : std::nullopt;
  const bool records = options.delayed_amaxes.defined();
  if (x.size() > 1) {
    return dispatch<stack_quantize>("torchfp8::_stack_quantize", x, text_of(spec.rowwise),
                                    text_of(spec.colwise), of_rows, of_columns, records);
  }
  return dispatch<quantize>("torchfp8::quantize", x[0], text_of(spec.rowwise),
                            text_of(spec.colwise), of_rows, of_columns, records,
                            options.column_sums);
}

// The cast stage alone, for a cast that several calls of layers will take.
QuantizeResult cast_ahead(at::TensorList x, OptionalText rowwise, OptionalText colwise,
                          int64_t role, const OptionalTensor& delayed_amaxes,
                          const OptionalTensor& reported) {
  const CastSpec spec{.rowwise = parsed(rowwise), .colwise = parsed(colwise)};
  StackView::checked_height(x);
  const Operand operand = cast_operand(
      x, Operand::from_report(x[0], or_undefined(reported), spec), spec,
      {.role = static_cast<Role>(role), .delayed_amaxes = or_undefined(delayed_amaxes)});
  return {if_defined(operand.rowwise.data), if_defined(operand.rowwise.scale),
          if_defined(operand.colwise.data), if_defined(operand.colwise.scale),
          if_defined(operand.block_amax),   std::nullopt};
}

}  // namespace

Operand Operand::from_parts(const OperandParts& parts, const CastSpec& spec, OptionalText scaling) {
  if (!parts) {
    return {};
  }
  TORCH_CHECK_VALUE(parts->size() == kParts, "an operand has ", parts->size(), " parts. It needs ",
                    int{kParts}, ".");
  const auto part = [&](Part which) { return or_undefined(parts->get(which)); };
  const auto orientation = [&](Part data, Part scale, const std::optional<Scaling>& needed) {
    const std::optional<Scaling> actual = scaling ? parsed(scaling) : needed;
    return actual ? Fp8{.data = part(data), .scale = part(scale), .scaling = *actual} : Fp8{};
  };
  return {.rowwise = orientation(kRowwiseData, kRowwiseScale, spec.rowwise),
          .colwise = orientation(kColwiseData, kColwiseScale, spec.colwise),
          .block_amax = part(kBlockAmax),
          .column_sums = part(kColumnSums),
          .rowwise_amax = part(kRowwiseAmax),
          .colwise_amax = part(kColwiseAmax)};
}

Operand Operand::from_report(const Tensor& x, const Tensor& reported, const CastSpec& spec) {
  Operand operand;
  if (reported.defined() && spec.has_tile(kLine)) {
    supply_lines(operand, spec, x, reported);
  }
  supply(operand, spec, kWhole, reported, reported);  // Lines' amaxes are candidates too.
  return operand;
}

Operand with_amaxes(at::TensorList x, Operand known, const CastSpec& spec,
                    const CastOptions& options) {
  const CastSpec missing = missing_from(known, spec);
  if (!missing.any() || known.rowwise_amax.defined() || known.colwise_amax.defined()) {
    return known;
  }
  // A weight is cast again in backward, and one pass over it now serves both casts.
  const bool serves_backward = options.role == Role::kWeight && missing.rowwise &&
                               missing.colwise && missing.rowwise->tile == missing.colwise->tile;
  if (options.delayed_amaxes.defined() || (serves_backward && missing.has_tile(kWhole))) {
    const Tensor amax = candidates_of(x, options);
    supply(known, missing, kWhole, amax, amax);
  } else if (serves_backward && missing.has_tile(kLine)) {
    supply_lines(known, missing, x[0], lines_of(x));
  } else if (options.compiling && options.role != Role::kWeight && missing.has_tile(kWhole) &&
             x[0].sym_size(-1).maybe_as_int() != 0) {
    // Inductor fuses these ATen operators into whatever produces x, which it cannot do with ours.
    // Kept in x's dtype, the maxima are rounded just as x is.
    const Tensor amax = x[0].abs().amax(-1);
    supply(known, missing, kWhole, amax, amax);
  }
  return known;
}

Operand with_casts(at::TensorList x, Operand known, const CastSpec& spec,
                   const CastOptions& options) {
  const CastSpec missing = missing_from(known, spec);
  if (missing.colwise && missing.colwise->stochastic) {
    // Only rows are rounded so. Their transpose gives backward the codes that forward drew.
    const Tensor& amax = known.colwise_amax;
    known.rowwise_amax = amax.defined() && amax.dim() == 2 ? amax.t().contiguous() : amax;
    known = with_casts(x, known, {.rowwise = missing.colwise}, options);
    known.colwise = transposed(known.rowwise);
    return known;
  }
  if (spec.rowwise && !missing.rowwise && !known.rowwise.data.defined()) {
    known.rowwise = transposed(known.colwise);
  }
  if (spec.colwise && !missing.colwise && !known.colwise.data.defined()) {
    known.colwise = transposed(known.rowwise);
  }
  if (!missing.any()) {
    return known;
  }
  const auto [rows, rows_scale, columns, columns_scale, block_amax, column_sums] =
      casts_of(x, known, missing, options);
  if (missing.rowwise) {
    known.rowwise = {or_undefined(rows), or_undefined(rows_scale), *missing.rowwise};
  }
  if (missing.colwise) {
    known.colwise = {or_undefined(columns), or_undefined(columns_scale), *missing.colwise};
  }
  known.block_amax = or_undefined(block_amax);
  known.column_sums = or_undefined(column_sums);
  return known;
}

bool transposes_exactly(const Fp8& x) { return x.data.defined() && x.scaling.tile.rows != 1; }

Fp8 transposed(const Fp8& x, const Tensor& after) {
  auto [data, scale] = dispatch<transpose>("torchfp8::_transpose", x.data, x.scale,
                                           to_text(x.scaling), if_defined(after));
  return {.data = std::move(data), .scale = std::move(scale), .scaling = x.scaling};
}

Tensor multiply(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size, const Tensor& bias,
                at::ScalarType dtype, bool fast_accum) {
  const at::AutoDispatchBelowADInplaceOrView skip_the_boxed_autograd_kernel;
  return dispatch<scaled_mm>("torchfp8::scaled_mm", a.data, a.scale, to_text(a.scaling), b.data,
                             b.scale, to_text(b.scaling), size, if_defined(bias), dtype,
                             fast_accum);
}

Tensor multiply_onto(const Tensor& addend, const Fp8& a, const Fp8& b, bool fast_accum) {
  return dispatch<scaled_addmm>("torchfp8::_scaled_addmm", addend, a.data, a.scale,
                                to_text(a.scaling), b.data, b.scale, to_text(b.scaling),
                                fast_accum);
}

void add_product(const Tensor& sum, const Fp8& a, const Fp8& b, bool fast_accum) {
  Tensor target = sum;
  dispatch<add_scaled_mm>("torchfp8::_add_scaled_mm", target, a.data, a.scale, to_text(a.scaling),
                          b.data, b.scale, to_text(b.scaling), fast_accum);
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_cast_ahead(Tensor[] stack, str? rowwise, str? colwise, int role, "
                   "Tensor? delayed_amaxes, Tensor? reported) "
                   "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
                   TORCH_FN(cast_ahead));
}

}  // namespace torchfp8::ops
