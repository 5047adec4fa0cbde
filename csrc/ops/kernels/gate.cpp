// The operators of the gate between experts' GEMMs.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>

#include <charconv>

#include "ops/kernels/grouped_cast.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

// Whether `word` is `name` and a number, which this then reads.
bool read_number(std::string_view word, std::string_view name, float& number) {
  if (!word.starts_with(name)) {
    return false;
  }
  const char* end = word.data() + word.size();
  const auto [stop, error] = std::from_chars(word.data() + name.size(), end, number);
  return stop == end && error == std::errc();
}

Gate parse_gate(std::string_view text) {
  Gate gate;
  float alpha = 1;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    if (word == "gelu_tanh") {
      gate.curve = Logistic::of(Activation::kGeluTanh);
    } else if (word == "interleaved") {
      gate.is_interleaved = true;
    } else {
      TORCH_CHECK_VALUE(word == "silu" || read_number(word, "alpha=", alpha) ||
                            read_number(word, "limit=", gate.limit) ||
                            read_number(word, "up_offset=", gate.up_offset),
                        "the gate '", text, "' has the unknown word '", word, "'.");
    }
  }
  TORCH_CHECK_VALUE(alpha > 0 && gate.limit >= 0, "the gate '", text,
                    "' needs a positive alpha, and a limit that is not negative.");
  gate.curve = {gate.curve.linear * alpha, gate.curve.cubic * alpha};
  return gate;
}

Tensor packed_if_given(const OptionalTensor& tensor) {
  return is_given(tensor) && !tensor->is_meta() ? packed(*tensor) : or_undefined(tensor);
}

// What both directions take. `x` has their dtype and rows.
struct GateCall {
  GateCall(const Tensor& x, const SymInt& hidden_width, const OptionalTensor& given_bias,
           const OptionalTensor& given_weights, const SymInt& groups, std::string_view text)
      : gate(parse_gate(text)), dtype(checked_dtype(x.scalar_type(), "the gate's input")) {
    TORCH_SYM_CHECK((hidden_width % kGateWidthMultiple).sym_eq(0), "the hidden width is ",
                    hidden_width, ". It must be a multiple of ", kGateWidthMultiple, ".");
    if (is_given(given_bias)) {
      TORCH_CHECK_TYPE(given_bias->scalar_type() == x.scalar_type(), "the bias is ",
                       given_bias->scalar_type(), ". It needs the input's ", x.scalar_type(), ".");
      check_same_device(*given_bias, "the bias", x, "the gate's input");
      check_count(*given_bias, "the bias", groups * hidden_width * 2);
    }
    if (is_given(given_weights)) {
      check_floats(*given_weights, "row_weights", x);
      check_count(*given_weights, "row_weights", x.sym_size(0));
    }
    input = packed_if_given(x);
    bias = packed_if_given(given_bias);
    row_weights = packed_if_given(given_weights);
  }

  GateJob job(GroupedQuantizeJob result, const Tensor& values) const {
    result.x.dtype = dtype;
    return {.gate = gate,
            .result = result,
            .bias = readable<void>(bias),
            .row_weights = readable<float>(row_weights),
            .values = writable<void>(values)};
  }

  // The kernels leave the rows and bands of no group unwritten.
  Tensor zeros(bool is_wanted, c10::SymIntArrayRef size, at::ScalarType type) const {
    Tensor result = is_wanted ? allocate(size, type, input) : Tensor();
    return is_wanted && !result.is_meta() ? result.zero_() : result;
  }

  Gate gate;
  Dtype dtype;
  Tensor input;
  Tensor bias;
  Tensor row_weights;
};

void check_matrix(const Tensor& x, const char* name) {
  TORCH_CHECK_VALUE(x.dim() == 2, name, " has shape ", x.sym_sizes(), ". Pass a matrix.");
}

// Adds each group's bands up in a fixed order, which index_add would not keep on a GPU.
Tensor sums_by_group(const Tensor& of_bands, const Tensor& table, int64_t groups) {
  const Tensor group_of_band = table.slice(0, table.numel() - of_bands.size(0));
  const Tensor is_member = at::arange(groups, table.options()).unsqueeze(1).eq(group_of_band);
  return is_member.to(at::kDouble).mm(of_bands.to(at::kDouble)).to(at::kFloat);
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInts by value.
GateResult gate_forward(const Tensor& gate_up, const OptionalTensor& bias,
                        const OptionalTensor& row_weights, const Tensor& table, SymInt groups,
                        std::string_view gate, bool wants_values, OptionalText rows,
                        OptionalText columns) {
  check_matrix(gate_up, "gate_up");
  const SymInt width = gate_up.sym_size(1) / 2;
  TORCH_SYM_CHECK(gate_up.sym_size(1).sym_eq(width * 2), "gate_up has shape ", gate_up.sym_sizes(),
                  ". Its width must be even.");
  const GroupedCast cast(gate_up, table, groups, gate_up.sym_size(0), width);
  const GateCall call(gate_up, width, bias, row_weights, groups, gate);
  const Tensor values =
      call.zeros(wants_values, {gate_up.sym_size(0), width}, gate_up.scalar_type());
  const auto pass = [&](const Kernels& kernels, const GroupedQuantizeJob& result, bool writes) {
    GateJob job = call.job(result, writes ? values : Tensor());
    job.gate_up = readable<void>(call.input);
    kernels.gate(job);
  };
  return std::tuple_cat(std::tuple(if_defined(values)), cast.casts(rows, columns, {}, pass));
}

GateGradients gate_backward(const Tensor& grad, const Tensor& saved, const Tensor& saved_scale,
                            const OptionalTensor& bias, const OptionalTensor& row_weights,
                            const Tensor& table, SymInt groups, std::string_view gate,
                            bool wants_values, OptionalText rows, OptionalText columns,
                            int64_t least_depth) {
  // NOLINTEND(performance-unnecessary-value-param)
  check_matrix(grad, "grad");
  const SymInt height = grad.sym_size(0);
  const SymInt width = grad.sym_size(1) * 2;
  const Fp8 codes{.data = saved, .scale = saved_scale, .scaling = kSavedScaling};
  codes.check("saved");
  check_same_device(saved, "saved", grad, "grad");
  TORCH_SYM_CHECK(saved.sym_size(0).sym_eq(padded(height)) & saved.sym_size(1).sym_eq(width),
                  "saved is ", saved.sym_sizes(), " and grad is ", grad.sym_sizes(),
                  ". Pass the cast of forward's input.");
  const GroupedCast cast(grad, table, groups, height, width, least_depth);
  const GateCall call(grad, grad.sym_size(1), bias, row_weights, groups, gate);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_views;
  const bool is_meta = grad.is_meta();
  const Tensor values = call.zeros(wants_values, {height, width}, grad.scalar_type());
  // A dry run allocates these as they are returned.
  Tensor of_bias = call.zeros(is_given(bias),
                              {is_meta ? groups : most_bands(height, groups), width}, at::kFloat);
  Tensor of_weights =
      is_meta ? call.zeros(is_given(row_weights), {height}, at::kFloat)
              : call.zeros(is_given(row_weights), {ceil_div(width, kBlock), height}, at::kFloat);
  const auto pass = [&](const Kernels& kernels, const GroupedQuantizeJob& result, bool writes) {
    const Fp8 packed = codes.pack();
    GateJob job = call.job(result, writes ? values : Tensor());
    job.is_backward = true;
    job.saved = packed.view();
    job.grad = readable<void>(call.input);
    job.column_sums = writes ? writable<float>(of_bias) : nullptr;
    job.row_sums = writes ? writable<float>(of_weights) : nullptr;
    kernels.gate(job);
  };
  const GroupedCasts casts = cast.casts(rows, columns, {}, pass);
  if (!is_meta) {
    of_bias = of_bias.defined() ? sums_by_group(of_bias, table, groups.expect_int()) : of_bias;
    of_weights = of_weights.defined() ? of_weights.sum(0) : of_weights;
  }
  return std::tuple_cat(std::tuple(if_defined(values)), casts,
                        std::tuple(if_defined(of_bias), if_defined(of_weights)));
}

}  // namespace torchfp8::ops
