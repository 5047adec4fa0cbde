#include "ops/autograd/norm_stage.h"

#include "ops/support/dispatch.h"

namespace torchfp8::ops {

Activations NormStage::forward(const Tensor& x, const CastSpec& spec, const Tensor& delayed_amaxes,
                               bool writes, const Tensor& residual) {
  auto [y, statistics, measured] = dispatch<norm_forward>(
      "torchfp8::_norm_forward", x, if_defined(norm_.weight), if_defined(norm_.bias), norm_.epsilon,
      norm_.centered, norm_.normalized_dtype, spec.report(), writes, if_defined(residual));
  x_ = x;
  statistics_ = std::move(statistics);
  delayed_amaxes_ = delayed_amaxes;
  Activations output = Activations::of(x, Operand::from_report(x, or_undefined(measured), spec));
  output.values = or_undefined(y);
  output.operand.block_amax = delayed_amaxes.defined() ? or_undefined(measured) : Tensor();
  if (spec.rowwise) {
    output.operand.rowwise = cast(*spec.rowwise, false, output.operand.rowwise_amax);
  }
  colwise_amax_ = output.operand.colwise_amax;
  return output;
}

Fp8 NormStage::cast(const Scaling& scaling, bool transposes, const Tensor& amax) const {
  auto [data, scale] =
      dispatch<norm_quantize>("torchfp8::_norm_quantize", x_, statistics_, if_defined(norm_.weight),
                              if_defined(norm_.bias), norm_.normalized_dtype, to_text(scaling),
                              transposes, if_defined(amax), if_defined(delayed_amaxes_));
  return {.data = std::move(data), .scale = std::move(scale), .scaling = scaling};
}

Fp8 NormStage::recomputed(const CastSpec& spec) const {
  if (spec.colwise) {
    return cast(*spec.colwise, true, colwise_amax_);
  }
  return {.data = NormStage(norm_).forward(x_, {}, {}, true, {}).values};
}

Tensor NormStage::backward(const Tensor& grad, const Tensor& grad_residual,
                           c10::ArrayRef<bool> needed, Tensor* of_parameters) const {
  const bool has_weight = norm_.weight.defined();
  const bool has_bias = norm_.bias.defined();
  const auto [grad_x, grad_weight, grad_bias] = dispatch<norm_backward>(
      "torchfp8::_norm_backward", grad.to(x_.scalar_type()), x_, if_defined(norm_.weight),
      statistics_, norm_.centered, has_weight && needed.front(), has_bias && needed.back(),
      grad_residual.defined() ? OptionalTensor(grad_residual.to(x_.scalar_type())) : std::nullopt);
  if (has_weight) {
    *of_parameters++ = in_dtype(grad_weight, norm_.weight.scalar_type());
  }
  if (has_bias) {
    *of_parameters = in_dtype(grad_bias, norm_.bias.scalar_type());
  }
  return grad_x;
}

}  // namespace torchfp8::ops
