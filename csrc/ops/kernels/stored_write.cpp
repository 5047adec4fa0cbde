// Tells what a write has done to a stored weight: undone a change, replaced it, or changed it.
#include <ATen/ops/linalg_vector_norm.h>

#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

// Values that differ from the stored ones by this share of their own norm are another weight.
constexpr double kUnrelated = 0.9;
// A difference of more than this share of the norm is never taken for rounding, even in bf16.
constexpr double kMostRounding = 0x1p-9;

double norm_of(const Tensor& x) {
  return at::linalg_vector_norm(x, 2, std::nullopt, false, at::kFloat).item<double>();
}

double epsilon_of(at::ScalarType dtype) {
  return dtype == at::kFloat ? 0x1p-23 : (dtype == at::kHalf ? 0x1p-10 : 0x1p-7);
}

Tensor decoded_like(const Tensor& data, const Tensor& scale, std::string_view scaling,
                    const Tensor& like) {
  return dispatch<dequantize>("torchfp8::_dequantize", data, scale, scaling, like.scalar_type())
      .narrow(0, 0, like.size(0))
      .narrow(1, 0, like.size(1));
}

// Whether `values` have taken `written` back to `stored`, but for the rounding of both sums.
bool undoes(const Tensor& values, const Tensor& written, const Tensor& stored) {
  const double epsilon = epsilon_of(values.scalar_type());
  const Tensor change = written.sub(stored);
  const Tensor left = values.sub(stored);
  const double rounding = std::min(4 * epsilon, kMostRounding) * norm_of(written);
  return norm_of(left) < std::min(norm_of(change), rounding) &&
         left.abs_().le(stored.abs().add_(change.abs().max()).mul_(2 * epsilon)).all().item<bool>();
}

// Whether the bytes now stand for `values`. They are replaced only for another weight, or one that
// FP8 holds exactly: rounding each change would drift. `written` is what earlier writes left.
bool write_stored(const Tensor& data, const Tensor& scale, std::string_view scaling,
                  const Tensor& values, const OptionalTensor& written) {
  TORCH_CHECK_VALUE(values.dim() == 2, "values has shape ", values.sizes(), ". Pass a matrix.");
  const Tensor stored = decoded_like(data, scale, scaling, values);
  if (values.equal(stored) || (is_given(written) && undoes(values, *written, stored))) {
    return true;
  }
  const QuantizeResult cast =
      dispatch<quantize>("torchfp8::quantize", values, scaling, std::nullopt, std::nullopt,
                         std::nullopt, false, false);
  const Tensor new_data = or_undefined(std::get<0>(cast));
  const Tensor new_scale = or_undefined(std::get<1>(cast));
  if (norm_of(values.sub(stored)) < kUnrelated * norm_of(values) &&
      !values.equal(decoded_like(new_data, new_scale, scaling, values))) {
    return false;
  }
  data.copy_(new_data.view(data.scalar_type()));
  scale.copy_(new_scale);
  return true;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  library.def(
      "_write_stored(Tensor(a!) data, Tensor(b!) scale, str scaling, Tensor values, "
      "Tensor? written) -> bool",
      torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(write_stored)));
}

}  // namespace torchfp8::ops
