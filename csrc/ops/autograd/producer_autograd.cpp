// The autograd Functions of the norms and SwiGLU. They keep only their inputs, and leave the amaxes
// of their results in the memo, where the next linear layer finds them.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/autograd/memo.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Amaxes as_amaxes(const Tensor& x, const Tensor& reported, std::string_view report) {
  return report == "lines" ? split_lines(x, reported) : Amaxes{.tensor = reported};
}

void hand_on(const Tensor& y, const OptionalTensor& reported, std::string_view report) {
  if (reported) {
    remember_amaxes(y, as_amaxes(y, *reported, report));
  }
}

// Nothing is measured where nothing could be handed on.
std::string_view if_useful(std::string_view report, const Tensor& x) {
  return can_remember(x) ? report : "none";
}

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weight,
                        const OptionalTensor& bias, double epsilon, bool centered,
                        at::ScalarType normalized_dtype, std::string_view report) {
    const auto [y, statistics, reported] = dispatch<norm_forward>(
        "torchfp8::_norm_forward", x, weight, bias, epsilon, centered, normalized_dtype, report);
    hand_on(y, reported, report);
    context->save_for_backward({x, or_undefined(weight), statistics});
    context->saved_data["centered"] = centered;
    context->saved_data["bias_dtype"] = dtype_if_given(bias);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const variable_list saved = context->get_saved_variables();
    // An absent argument has no edge.
    const bool has_weight = saved[1].defined();
    const bool for_weight = has_weight && context->needs_input_grad(1);
    const auto bias_dtype = context->saved_data["bias_dtype"].toOptional<at::ScalarType>();
    const bool for_bias = bias_dtype && context->needs_input_grad(has_weight ? 2 : 1);
    const auto [grad_x, grad_weight, grad_bias] = dispatch<norm_backward>(
        "torchfp8::_norm_backward", grads[0], saved[0], if_defined(saved[1]), saved[2],
        context->saved_data["centered"].toBool(), for_weight, for_bias);
    return {grad_x,
            in_dtype(grad_weight, dtype_if_given(saved[1])),
            in_dtype(grad_bias, bias_dtype),
            {},
            {},
            {},
            {}};
  }
};

struct FusedSwiglu : torch::autograd::Function<FusedSwiglu> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up,
                        std::string_view report, std::string_view grad_report) {
    const auto [y, reported] =
        dispatch<swiglu_forward>("torchfp8::_swiglu_forward", gate, up, report);
    hand_on(y, reported, report);
    context->save_for_backward({gate, up});
    context->saved_data["report"] = std::string(grad_report);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const variable_list saved = context->get_saved_variables();
    const std::string_view report = context->saved_data["report"].toStringView();
    const auto [grad_gate, grad_up, of_gate, of_up] = dispatch<swiglu_backward>(
        "torchfp8::_swiglu_backward", grads[0], saved[0], saved[1], report);
    if (of_gate && of_up) {
      remember_gradient_amaxes(grad_gate, as_amaxes(grad_gate, *of_gate, report));
      remember_gradient_amaxes(grad_up, as_amaxes(grad_up, *of_up, report));
    }
    return {grad_gate, grad_up, {}, {}};
  }
};

Tensor norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
            double epsilon, bool centered, at::ScalarType normalized_dtype,
            std::string_view report) {
  return FusedNorm::apply(x, weight, bias, epsilon, centered, normalized_dtype,
                          if_useful(report, x));
}

Tensor swiglu(const Tensor& gate, const Tensor& up, std::string_view report,
              std::string_view grad_report) {
  return FusedSwiglu::apply(gate, up, if_useful(report, gate), if_useful(grad_report, gate));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool centered, "
                   "ScalarType normalized_dtype, str report) -> Tensor",
                   TORCH_FN(ops::norm));
  define_composite(library,
                   "_swiglu(Tensor gate, Tensor up, str report, str grad_report) -> Tensor",
                   TORCH_FN(swiglu));
}

}  // namespace torchfp8::ops
