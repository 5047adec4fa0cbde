// The norms' operators, forward and backward. They work on the last dimension.
#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

Tensor empty_like_packed(const Tensor& x) { return allocate(x.sym_sizes(), x.scalar_type(), x); }

// The tensor for one output's amaxes.
struct Report {
  Report(std::string_view kind, const Tensor& x) : by_line(kind == "lines") {
    if (kind == "none") {
      return;
    }
    TORCH_CHECK_VALUE(by_line || kind == "tensor", "report is '", kind,
                      "'. Use 'none', 'tensor' or 'lines'.");
    const SymInt count =
        by_line ? row_count(x.sym_sizes()) + column_count(x.sym_sizes()) : SymInt(kAmaxCandidates);
    amax = allocate({count}, at::kFloat, x);
    if (!x.is_meta() && x.numel() == 0) {
      amax.zero_();
    }
  }

  AmaxReport pointers() const {
    return by_line ? AmaxReport{.lines = writable<float>(amax)}
                   : AmaxReport{.candidates = writable<float>(amax)};
  }

  bool by_line;
  Tensor amax;
};

void on_device_unless_empty(const Tensor& x, c10::function_ref<void(const Kernels&)> work) {
  if (!x.is_meta() && x.numel() > 0) {
    on_device(x.device(), work);
  }
}

}  // namespace

std::tuple<OptionalTensor, Tensor, OptionalTensor> norm_forward(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double epsilon,
    bool centered, at::ScalarType normalized_dtype, std::string_view report_kind, bool writes,
    const OptionalTensor& residual) {
  check_norm_input(x);
  check_parameter(weight, "weight", x);
  check_parameter(bias, "bias", x);
  const Dtype rounding = checked_dtype(normalized_dtype, "normalized_dtype");
  if (is_given(residual)) {
    check_alike(*residual, "residual", x, "x");
  }
  const Tensor y = writes ? empty_like_packed(x) : Tensor();
  const Tensor statistics = allocate({row_count(x.sym_sizes()), 2}, at::kFloat, x);
  const Report report(report_kind, x);
  on_device_unless_empty(x, [&](const Kernels& kernels) {
    kernels.norm({.x = MatrixView(packed(x)).matrix,
                  .affine = {.weight = as_parameter(packed(or_undefined(weight))),
                             .bias = as_parameter(packed(or_undefined(bias))),
                             .normalized_dtype = rounding},
                  .epsilon = static_cast<float>(epsilon),
                  .centered = centered,
                  .y = writable<void>(y),
                  .statistics = writable<RowStatistics>(statistics),
                  .report = report.pointers(),
                  .residual = readable<void>(packed(or_undefined(residual)))});
  });
  return {if_defined(y), statistics, if_defined(report.amax)};
}

// The parameters' gradients are fp32.
std::tuple<Tensor, OptionalTensor, OptionalTensor> norm_backward(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weight, const Tensor& statistics,
    bool centered, bool for_weight, bool for_bias, const OptionalTensor& grad_residual) {
  check_norm_input(x);
  check_alike(grad, "grad", x, "x");
  if (is_given(grad_residual)) {
    check_alike(*grad_residual, "grad_residual", x, "x");
  }
  check_parameter(weight, "weight", x);
  check_floats(statistics, "statistics", x);
  check_count(statistics, "statistics", row_count(x.sym_sizes()) * 2);
  const Tensor grad_x = empty_like_packed(x);
  const auto shares_for = [&](bool wanted, int64_t count) {
    return wanted ? allocate({count, column_count(x.sym_sizes())}, at::kFloat, x) : Tensor();
  };
  Tensor weight_shares = shares_for(for_weight, 0);
  Tensor bias_shares = shares_for(for_bias, 0);
  on_device_unless_empty(x, [&](const Kernels& kernels) {
    const MatrixView view(packed(x));
    weight_shares = shares_for(for_weight, kernels.norm_shares(view.matrix));
    bias_shares = shares_for(for_bias, kernels.norm_shares(view.matrix));
    kernels.norm_backward({.x = view.matrix,
                           .grad_y = readable<void>(packed(grad)),
                           .weight = as_parameter(packed(or_undefined(weight))),
                           .centered = centered,
                           .statistics = readable<RowStatistics>(packed(statistics)),
                           .grad_x = writable<void>(grad_x),
                           .grad_weight_shares = writable<float>(weight_shares),
                           .grad_bias_shares = writable<float>(bias_shares),
                           .grad_residual = readable<void>(packed(or_undefined(grad_residual)))});
  });
  const auto total = [&](const Tensor& shares) -> OptionalTensor {
    if (!shares.defined()) {
      return std::nullopt;
    }
    if (x.is_meta()) {
      return allocate({shares.sym_size(1)}, at::kFloat, x);
    }
    return shares.size(0) == 1 ? reshaped(shares, {shares.size(1)}) : shares.sum(0);
  };
  return {grad_x, total(weight_shares), total(bias_shares)};
}

}  // namespace torchfp8::ops
