// The norms' autograd Function. It keeps only its input, and returns beside its result what it
// measured of that, for the cast that follows.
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

// `reported` is an output that autograd need not know of.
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

std::tuple<Tensor, OptionalTensor> fused_norm(const Tensor& x, const OptionalTensor& weight,
                                              const OptionalTensor& bias, double epsilon,
                                              bool centered, at::ScalarType normalized_dtype,
                                              std::string_view report) {
  OptionalTensor reported;
  Tensor y = FusedNorm::apply(x, weight, bias,
                              NormSettings{epsilon, centered, normalized_dtype, report}, &reported);
  return {y, reported};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_norm(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool centered, "
                   "ScalarType normalized_dtype, str report) -> (Tensor, Tensor?)",
                   TORCH_FN(fused_norm));
}

}  // namespace torchfp8::ops
