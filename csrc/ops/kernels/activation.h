// The operators of an MLP's activation, which write each result in the forms that are asked for.
// They are pure and know nothing of layers, so they can stand between any two GEMMs.
#pragma once

#include <string>
#include <vector>

#include "ops/kernels/operators.h"

namespace torchfp8::ops {

// The forms of one result. As text it is words in any order, such as
// "rows=e4m3/1x128/pow2 columns=e4m3/1x128/pow2 column_sums".
struct ResultSpec {
  bool values = false;  // In high precision.
  std::optional<Scaling> rows;
  std::optional<Scaling> columns;
  bool block_amax = false;
  bool column_sums = false;
  bool line_amax = false;  // As the operator of that name gives it. Not beside a cast.

  static ResultSpec parse(std::string_view text);
  std::string text() const;
};

// What was not asked for is undefined. The parts are as `quantize` gives them.
struct Produced {
  Tensor values;
  Fp8 rows;
  Fp8 columns;
  Tensor block_amax;
  Tensor column_sums;
  Tensor line_amax;

  // Calls `visit` on each tensor of `forms`, in the order in which the operators return them.
  template <class Visit>
  void for_each(const ResultSpec& forms, const Visit& visit) {
    const auto visit_if = [&](bool wanted, auto&... parts) {
      if (wanted) {
        (visit(parts), ...);
      }
    };
    visit_if(forms.values, values);
    visit_if(forms.rows.has_value(), rows.data, rows.scale);
    visit_if(forms.columns.has_value(), columns.data, columns.scale);
    visit_if(forms.block_amax, block_amax);
    visit_if(forms.column_sums, column_sums);
    visit_if(forms.line_amax, line_amax);
  }

  // Takes its tensors from an operator's result, and moves `next` past them.
  static Produced take(const ResultSpec& forms, std::vector<Tensor>::iterator& next);
};

// hidden = activation(gate) * up, or without `up`, activation(gate). `activation` is "silu",
// "gelu", "gelu_tanh" or "relu2". The inputs may have any strides, and so be the halves of one
// tensor. Returns the forms of `hidden`; then, with `saves`, data and scale of gate and of up, in
// kSavedScaling. `step` is delayed scaling's, for the layer that takes the result.
std::vector<Tensor> activation_forward(const Tensor& gate, const OptionalTensor& up,
                                       std::string_view activation, std::string_view hidden,
                                       bool saves, const OptionalTensor& step);

// Returns the forms of both gradients, then those of the hidden activation, computed again. Inputs
// with scales are as forward saved them. With `is_packed`, the gradients are the halves of one
// tensor, in the forms of `gate_forms`. The steps are of the layers that take each result.
std::vector<Tensor> activation_backward(const Tensor& grad, const Tensor& gate,
                                        const OptionalTensor& gate_scale, const OptionalTensor& up,
                                        const OptionalTensor& up_scale, std::string_view activation,
                                        bool is_packed, std::string_view gate_forms,
                                        std::string_view up_forms, std::string_view hidden_forms,
                                        const OptionalTensor& gate_step,
                                        const OptionalTensor& up_step,
                                        const OptionalTensor& hidden_step);

}  // namespace torchfp8::ops
