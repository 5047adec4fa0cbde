// Moves tokens to their experts' rows and back. Each is the other's gradient, so neither needs
// the sort or the atomic additions that the gradient of an index would take.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/kernels/grouped.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor moved(const Tensor& x, const Tensor& token_of_row, const Tensor& rows_of_token, bool sums) {
  return sums ? dispatch<sum_rows>("torchfp8::_sum_rows", x, rows_of_token)
              : x.index_select(0, token_of_row);
}

struct RouteRows : torch::autograd::Function<RouteRows> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& token_of_row,
                        const Tensor& rows_of_token, bool sums) {
    context->save_for_backward({token_of_row, rows_of_token});
    context->saved_data["sums"] = sums;
    return moved(x, token_of_row, rows_of_token, sums);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const variable_list saved = context->get_saved_variables();
    return {moved(grads[0], saved[0], saved[1], !context->saved_data["sums"].toBool()), {}, {}, {}};
  }
};

// [tokens, features] to [rows, features]; or with `sums`, back, as the sum of each token's rows.
Tensor route_rows(const Tensor& x, const Tensor& token_of_row, const Tensor& rows_of_token,
                  bool sums) {
  checked_dtype(x.scalar_type(), "x");
  TORCH_CHECK_VALUE(x.dim() == 2 && token_of_row.dim() == 1 && rows_of_token.dim() == 2,
                    "x, token_of_row and rows_of_token need the shapes [any, features], [rows] and "
                    "[tokens, choices].");
  check_count(token_of_row, "token_of_row", rows_of_token.sym_numel());
  TORCH_SYM_CHECK(x.sym_size(0).sym_eq((sums ? token_of_row : rows_of_token).sym_size(0)), "x is ",
                  x.sym_sizes(), ", which does not fit the routing of ", rows_of_token.sym_sizes(),
                  ".");
  return RouteRows::apply(x, token_of_row, rows_of_token, sums);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(
      library,
      "_route_rows(Tensor x, Tensor token_of_row, Tensor rows_of_token, bool sums) -> Tensor",
      TORCH_FN(route_rows));
}

}  // namespace torchfp8::ops
