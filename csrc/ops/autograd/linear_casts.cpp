#include "ops/autograd/linear_casts.h"

#include <torch/csrc/autograd/function.h>

#include "ops/autograd/memo.h"

namespace torchfp8::ops {
namespace {

enum Operand : uint8_t { kInput, kWeight, kGradOutput };

// An activation or its gradient. `reported` is what its producer measured.
Amaxes activation_amaxes(const Tensor& x, const Wanted& wanted, const Tensor& step, Operand operand,
                         bool compiling, const Amaxes& reported) {
  if (step.defined() && wanted.any()) {
    return measure_tensor(x, step, operand);
  }
  if (compiling && wanted.has_tile(Tile{}) && x.sym_size(-1).maybe_as_int() != 0) {
    // Inductor fuses these ATen operators into whatever produces x, which it cannot do with ours.
    // Kept in x's dtype, the maxima are rounded just as x is.
    return {.tensor = x.abs().amax(-1)};
  }
  return reported;
}

// A hook could change the gradient through `.data`, which leaves no trace.
bool has_gradient_hooks() {
  const auto node = torch::autograd::get_current_node();
  return node && !(node->pre_hooks().empty() && node->tensor_pre_hooks().empty());
}

// Measures in forward what backward's cast can reuse.
Amaxes weight_amaxes(const Tensor& weight, const Wanted& wanted, const Tensor& step) {
  const bool one_tile = wanted.rows && wanted.columns && wanted.rows->tile == wanted.columns->tile;
  if ((step.defined() && wanted.any()) || (one_tile && wanted.rows->tile.is_tensor())) {
    return measure_tensor(weight, step, kWeight);
  }
  return one_tile && wanted.rows->tile.is_row() ? measure_lines(weight) : Amaxes{};
}

}  // namespace

Casts cast_input(const Tensor& input, const Wanted& wanted, const Tensor& step, bool compiling) {
  const CastRequest request{.wanted = wanted, .delayed = step.defined()};
  if (std::optional<Casts> shared = recall_casts(input, request)) {
    return *std::move(shared);
  }
  const Amaxes known =
      activation_amaxes(input, wanted, step, kInput, compiling, recall_amaxes(input));
  Casts casts = cast_operand(input, wanted, known, {.block_amax = request.delayed});
  remember_casts(input, request, casts);
  return casts;
}

Casts cast_grad_output(const Tensor& grad, const Wanted& wanted, const Tensor& step, bool compiling,
                       bool column_sums) {
  const Amaxes reported = take_gradient_amaxes(grad);
  const Amaxes known = activation_amaxes(grad, wanted, step, kGradOutput, compiling,
                                         has_gradient_hooks() ? Amaxes{} : reported);
  return cast_operand(grad, wanted, known,
                      {.block_amax = step.defined(), .column_sums = column_sums});
}

WeightCast cast_weight(const Tensor& weight, const Wanted& wanted, const Tensor& step) {
  const bool delayed = step.defined();
  if (std::optional<Casts> kept = recall_weight_casts(weight, wanted, delayed)) {
    return {.casts = *std::move(kept)};
  }
  const Amaxes known = weight_amaxes(weight, wanted, step);
  const bool keeps = keeps_casts_of(weight);
  const Casts casts = cast_operand(weight, keeps ? wanted : Wanted{.rows = wanted.rows}, known,
                                   {.block_amax = delayed});
  if (keeps) {
    remember_weight_casts(weight, {.wanted = wanted, .delayed = delayed}, casts);
  }
  return {.casts = casts, .columns_amax = known.for_columns(wanted.columns)};
}

Fp8 cast_transposed_weight(const Tensor& weight, const Scaling& scaling, const Tensor& amax) {
  const Wanted wanted{.columns = scaling};
  if (const std::optional<Casts> kept = recall_weight_casts(weight, wanted, std::nullopt)) {
    return kept->columns;
  }
  return cast_operand(weight, wanted, {.tensor = amax, .columns = amax}, {}).columns;
}

}  // namespace torchfp8::ops
