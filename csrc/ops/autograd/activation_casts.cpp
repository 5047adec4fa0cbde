// The linear layer's casts of its input and gradient as an operator, for the sharded layer in
// torchfp8/distributed. Through it, that layer too shares casts and takes its producers' amaxes.
#include <torch/library.h>

#include "ops/autograd/linear_casts.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

std::optional<Scaling> parsed(OptionalText text) {
  return text ? std::optional(parse_scaling(*text)) : std::nullopt;
}

// A shared cast may have an orientation that was not asked for.
QuantizeResult cast_activation(const Tensor& x, OptionalText rows, OptionalText columns,
                               const OptionalTensor& step, bool is_gradient, bool column_sums,
                               bool compiling) {
  const Wanted wanted{.rows = parsed(rows), .columns = parsed(columns)};
  const Casts casts = is_gradient
                          ? cast_grad_output(x, wanted, or_undefined(step), compiling, column_sums)
                          : cast_input(x, wanted, or_undefined(step), compiling);
  return {if_defined(casts.rows.data),    if_defined(casts.rows.scale),
          if_defined(casts.columns.data), if_defined(casts.columns.scale),
          if_defined(casts.block_amax),   if_defined(casts.column_sums)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  library.def(
      "_cast_activation(Tensor x, str? rows, str? columns, Tensor? step, bool is_gradient, "
      "bool column_sums, bool compiling) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
      torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(cast_activation)),
      {at::Tag::pt2_compliant_tag});
}

}  // namespace torchfp8::ops
