// The autograd Functions of the norms and SwiGLU. They keep only their inputs, and return beside
// their result what they measured of it, for the cast that follows.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct NormSettings {
  double epsilon;
  bool centered;
  at::ScalarType normalized_dtype;
  std::string_view report;
};

// In both Functions, `reported` is an output that autograd need not know of.
struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weight,
                        const OptionalTensor& bias, const NormSettings& settings,
                        OptionalTensor* reported) {
    auto [y, statistics, amaxes] =
        dispatch<norm_forward>("torchfp8::_norm_forward", x, weight, bias, settings.epsilon,
                               settings.centered, settings.normalized_dtype, settings.report);
    *reported = std::move(amaxes);
    context->save_for_backward({x, or_undefined(weight), statistics});
    context->saved_data["centered"] = settings.centered;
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
            {}};
  }
};

// Backward points the two empty tensors at what it measures of the gradients. The layers that made
// gate and up were given them as their `grad_report`.
struct SwigluSettings {
  std::string_view report;
  std::string_view grad_report;
  OptionalTensor of_gate;
  OptionalTensor of_up;
};

struct FusedSwiglu : torch::autograd::Function<FusedSwiglu> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& gate, const Tensor& up,
                        const SwigluSettings& settings, OptionalTensor* reported) {
    auto [y, amaxes] =
        dispatch<swiglu_forward>("torchfp8::_swiglu_forward", gate, up, settings.report);
    *reported = std::move(amaxes);
    context->save_for_backward({gate, up});
    context->saved_data["report"] = std::string(settings.grad_report);
    context->saved_data["of_gate"] = settings.of_gate;
    context->saved_data["of_up"] = settings.of_up;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const variable_list saved = context->get_saved_variables();
    const auto [grad_gate, grad_up, of_gate, of_up] =
        dispatch<swiglu_backward>("torchfp8::_swiglu_backward", grads[0], saved[0], saved[1],
                                  context->saved_data["report"].toStringView());
    if (of_gate && of_up) {
      context->saved_data["of_gate"].toTensor().set_(*of_gate);
      context->saved_data["of_up"].toTensor().set_(*of_up);
    }
    return {grad_gate, grad_up, {}, {}};
  }
};

std::tuple<Tensor, OptionalTensor> fused_norm(const Tensor& x, const OptionalTensor& weight,
                                              const OptionalTensor& bias, double epsilon,
                                              bool centered, at::ScalarType normalized_dtype,
                                              std::string_view report) {
  OptionalTensor reported;
  Tensor y = FusedNorm::apply(x, weight, bias,
                              NormSettings{epsilon, centered, normalized_dtype, report}, &reported);
  return {y, reported};
}

std::tuple<Tensor, OptionalTensor> fused_swiglu(const Tensor& gate, const Tensor& up,
                                                std::string_view report,
                                                std::string_view grad_report,
                                                const OptionalTensor& of_gate,
                                                const OptionalTensor& of_up) {
  TORCH_CHECK_VALUE(grad_report == "none" || (is_given(of_gate) && is_given(of_up)),
                    "grad_report is '", grad_report, "'. Pass of_gate and of_up to receive it.");
  OptionalTensor reported;
  Tensor y =
      FusedSwiglu::apply(gate, up, SwigluSettings{report, grad_report, of_gate, of_up}, &reported);
  return {y, reported};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool centered, "
                   "ScalarType normalized_dtype, str report) -> (Tensor, Tensor?)",
                   TORCH_FN(fused_norm));
  define_composite(library,
                   "_swiglu(Tensor gate, Tensor up, str report, str grad_report='none', "
                   "Tensor? of_gate=None, Tensor? of_up=None) -> (Tensor, Tensor?)",
                   TORCH_FN(fused_swiglu));
}

}  // namespace torchfp8::ops
