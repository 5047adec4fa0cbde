#include "ops/autograd/grouped_layer.h"

#include <ATen/Context.h>

#include "ops/kernels/grouped_routes.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

// A side of the weights, which a compiler may then take for a constant.
int64_t fixed(const SymInt& side) { return side.guard_int(__FILE__, __LINE__); }

bool spans_axis(const std::optional<Scaling>& scaling) {
  return scaling && scaling->tile.spans_axis();
}

// Whether a GEMM that takes one of these takes the other.
bool are_alike(const Scaling& a, const Scaling& b) {
  return a.format == b.format && a.tile == b.tile && a.is_mx() == b.is_mx();
}

// Whether the cast of a tall matrix is also that of each `rows` of it in turn.
bool divides_into_groups(const Scaling& scaling, int64_t rows) {
  return scaling.tile.is_row()
             ? rows % kPadding == 0
             : (scaling.tile.is_square() || scaling.is_mx()) && rows % kBlock == 0;
}

}  // namespace

Operand as_operand(const CastSpec& spec, const OptionalTensor& rows,
                   const OptionalTensor& rows_scale, const OptionalTensor& columns,
                   const OptionalTensor& columns_scale) {
  return {
      .rowwise = {or_undefined(rows), or_undefined(rows_scale), spec.rowwise.value_or(Scaling{})},
      .colwise = {or_undefined(columns), or_undefined(columns_scale),
                  spec.colwise.value_or(Scaling{})}};
}

Operand Groups::cast(const Tensor& x, const CastSpec& spec, const Tensor& line_amaxes,
                     int64_t least_depth) const {
  if (!spec.any()) {
    return {};
  }
  const auto [rows, rows_scale, columns, columns_scale] = dispatch<grouped_quantize>(
      "torchfp8::_grouped_quantize", x, x.dim() == 2 ? OptionalTensor(table) : std::nullopt, count,
      text_of(spec.rowwise), text_of(spec.colwise), if_defined(line_amaxes), least_depth);
  return as_operand(spec, rows, rows_scale, columns, columns_scale);
}

Tensor Groups::multiply(const Fp8& a, const RightOperand& right, c10::SymIntArrayRef size,
                        at::ScalarType dtype, bool fast_accum) const {
  const Fp8& b = right.cast;
  constexpr const char* kName = "torchfp8::_grouped_scaled_mm";
  static const auto any_route = find_operator<grouped_scaled_mm>(kName);
  static const auto one_gemm = find_operator<grouped_scaled_mm>(kName, "one_gemm");
  const bool is_one = is_one_gemm({a.scaling, b.scaling},
                                  size.size() == 3 ? SymInt(kGroupPadding) : a.data.sym_size(1));
  return (is_one && is_traced() ? one_gemm : any_route)
      .call(a.data, a.scale, to_text(a.scaling), b.data, b.scale, to_text(b.scaling),
            is_one ? table : table_for_each_expert(), size, dtype, fast_accum,
            right.needs_transposing);
}

Tensor Groups::multiply(const Tensor& a, const Tensor& b, at::ScalarType dtype) const {
  return dispatch<grouped_mm>("torchfp8::_grouped_mm", a.to(dtype), b.to(dtype),
                              table_for_each_expert(), count);
}

// Compiled autograd traces the backward of an eager forward, which has saved both tables.
const Tensor& Groups::table_for_each_expert() const {
  return host_table.defined() && !is_traced() ? host_table : table;
}

// A graph for a GPU may be traced on a machine that has none.
bool Groups::is_one_gemm(const Gemm& gemm, const SymInt& depth) const {
  return table.is_cuda() && at::hasCUDA() &&
         takes_one_gemm(table.device(), {gemm.a, gemm.b, fixed(count), padded(fixed(depth))});
}

GroupedLayer::GroupedLayer(const Tensor& weight, const Operand& operand, const Recipe& recipe,
                           at::ScalarType input_dtype, at::ScalarType output_dtype,
                           NeededGradients gradients)
    : needed(gradients),
      exists_(true),
      recipe_(recipe),
      input_dtype_(input_dtype),
      output_dtype_(output_dtype),
      weight_dtype_(weight.scalar_type()),
      out_features_(weight.sym_size(1)),
      in_features_(weight.sym_size(2)),
      lies_transposed_(weight.sym_stride(1) == 1 && weight.sym_stride(2) != 1),
      is_given_colwise_(!operand.rowwise.data.defined() || operand.rowwise.data.dim() != 2) {
  given_ = is_given_colwise_ ? operand.colwise : operand.rowwise;
  reused_rowwise_ = is_stored() ? Fp8{} : operand.rowwise;
  (is_stored() ? quantized_ : weight_) = weight;
}

bool GroupedLayer::waits_for_device(const Groups& groups) const {
  const auto waits = [&](const std::optional<Gemm>& gemm, const SymInt& depth) {
    return !gemm || !groups.is_one_gemm(*gemm, depth);
  };
  return exists_ && (waits(recipe_.output, in_features_) ||
                     (needed.input && waits(recipe_.grad_input, out_features_)) ||
                     (needed.weight && waits(recipe_.grad_weight, kGroupPadding)));
}

bool GroupedLayer::needs_input_values() const {
  return !recipe_.output || (needed.weight && !recipe_.grad_weight);
}

// The stored bytes themselves where the GEMM can take them, and otherwise a cast made from them.
RightOperand GroupedLayer::from_stored(const Groups& groups, Scaling scaling, bool is_colwise,
                                       const Tensor& after) const {
  const SymInt& rows = is_given_colwise_ ? in_features_ : out_features_;
  const SymInt& columns = is_given_colwise_ ? out_features_ : in_features_;
  const bool transposes = is_colwise != is_given_colwise_;
  if (are_alike(scaling, given_.scaling) && (!transposes || scaling.tile.is_square())) {
    scaling = given_.scaling;  // A square's codes then stay what they are.
    if (divides_into_groups(scaling, fixed(rows))) {
      return {
          .cast = {.data = given_.data.view_symint({groups.count, rows, given_.data.sym_size(1)}),
                   .scale = given_.scale.view_symint({groups.count, -1}),
                   .scaling = scaling},
          .needs_transposing = transposes};
    }
  }
  const c10::SymDimVector size{groups.count, rows, columns};
  auto [data, scale] = dispatch<requantize>("torchfp8::_requantize", given_.data, given_.scale,
                                            to_text(given_.scaling), size, to_text(scaling),
                                            transposes, if_defined(after));
  return {{.data = std::move(data), .scale = std::move(scale), .scaling = scaling}};
}

RightOperand GroupedLayer::rowwise_weight(const Groups& groups) {
  const CastSpec spec = casts_for(recipe_, needed.input, false).weight;
  if (is_stored() && spec.rowwise) {
    return from_stored(groups, *spec.rowwise, false, {});
  }
  if (reused_rowwise_.data.defined()) {
    return {std::exchange(reused_rowwise_, {})};
  }
  if (spans_axis(spec.rowwise) && spans_axis(spec.colwise)) {
    weight_amaxes_ = dispatch<grouped_line_amax>("torchfp8::_grouped_line_amax", weight_,
                                                 std::nullopt, groups.count);
  }
  return {groups.cast(weight_, {.rowwise = spec.rowwise}, weight_amaxes_).rowwise};
}

Tensor GroupedLayer::forward(const Groups& groups, const Activations& x) {
  if (needed.weight) {
    input_ = recipe_.grad_weight ? x.operand.colwise : Fp8{.data = x.values.to(output_dtype_)};
  }
  const std::optional<Gemm>& gemm = recipe_.output;
  Tensor output = gemm
                      ? groups.multiply(x.operand.rowwise, rowwise_weight(groups),
                                        {x.size[0], out_features_}, output_dtype_, gemm->fast_accum)
                      : groups.multiply(x.values, weight(), output_dtype_);
  if (!needed.input) {
    weight_ = quantized_ = Tensor();
    given_ = {};
  }
  return output;
}

CastSpec GroupedLayer::gradient_casts() const {
  return casts_for(recipe_, needed.input, needed.weight).grad_output;
}

bool GroupedLayer::needs_gradient_values() const {
  return (needed.input && !recipe_.grad_input) || (needed.weight && !recipe_.grad_weight);
}

int64_t GroupedLayer::gradient_depth(const Groups& groups) const {
  const std::optional<Gemm>& gemm = recipe_.grad_weight;
  const bool is_left_operand = needed.weight && !lies_transposed_;
  return is_left_operand && gemm && groups.is_one_gemm(*gemm, kGroupPadding)
             ? cuda::depth_against_spills(*gemm, fixed(out_features_), fixed(in_features_),
                                          fixed(groups.count))
             : 0;
}

Activations GroupedLayer::cast_gradient(const Groups& groups, const Tensor& grad) const {
  // Kernels read any strides, but only these at speed. The gradient of a sum has none.
  const Tensor rows = grad.sym_stride(1) == 1 ? grad : grad.contiguous();
  return Activations::of(rows, groups.cast(rows, gradient_casts(), {}, gradient_depth(groups)));
}

Tensor GroupedLayer::grad_input(const Groups& groups, const Activations& grad) const {
  const std::optional<Gemm>& gemm = recipe_.grad_input;
  if (!gemm) {
    return groups.multiply(grad.values, weight().mT(), output_dtype_);
  }
  const Fp8& rows = grad.operand.rowwise;
  RightOperand w =
      is_stored() ? from_stored(groups, gemm->b, true, rows.data) : RightOperand{given_};
  if (!w.cast.data.defined()) {
    w.cast = groups.cast(weight_, {.colwise = gemm->b}, weight_amaxes_).colwise;
  }
  const bool avoids_spills =  // Note [The spilling tile].
      recipe_.output && recipe_.output->fast_accum && groups.is_one_gemm(*gemm, out_features_) &&
      cuda::may_take_spilling_tile(fixed(out_features_), fixed(in_features_));
  return groups.multiply(rows, w, {grad.size[0], in_features_}, input_dtype_,
                         gemm->fast_accum || avoids_spills);
}

Tensor GroupedLayer::grad_weight(const Groups& groups, const Activations& grad) {
  const Fp8 input = std::exchange(input_, {});
  const std::optional<Gemm>& gemm = recipe_.grad_weight;
  if (!gemm) {
    return lies_transposed_ ? groups.multiply(input.data, grad.values, output_dtype_).mT()
                            : groups.multiply(grad.values, input.data, output_dtype_);
  }
  const Fp8& columns = grad.operand.colwise;
  return lies_transposed_
             ? groups
                   .multiply(input, {columns}, {groups.count, in_features_, out_features_},
                             weight_dtype_, gemm->fast_accum)
                   .mT()
             : groups.multiply(columns, {input}, {groups.count, out_features_, in_features_},
                               weight_dtype_, gemm->fast_accum);
}

}  // namespace torchfp8::ops
