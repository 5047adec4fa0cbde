// The experts' one Function. Any of its three stages may be absent:
//
//   rows ─► cast ─► first GEMM ─► gate, times the row's weight ─► down GEMM
//                                 writes the FP8 operands of both GEMMs itself
//
// The routing weights enter before the last GEMM, which is linear. So their gradient needs no copy
// of the experts' outputs, which are wider than the hidden activation and would be half of what
// the layer saves.
#include <torch/csrc/autograd/graph_task.h>

#include "core/activation_job.h"
#include "ops/autograd/grouped_layer.h"
#include "ops/autograd/linear.h"
#include "ops/autograd/saved.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The Function's tensors. It is given only those that are defined, in this order.
enum Input : uint8_t { kRows, kFirstWeight, kBias, kRowWeights, kDownWeight, kInputs };

struct ExpertsCall {
  std::array<Tensor, kInputs> inputs;
  Tensor offsets;
  std::string_view recipe;
  std::string_view gate;  // As _gate_forward takes it. Empty without one.
  Operand of_first;
  Operand of_down;
};

class Experts {
 public:
  Experts() = default;

  // Construct it under the caller's autocast, and run it outside.
  explicit Experts(const ExpertsCall& call) : recipe_(call.recipe), gate_(call.gate) {
    const auto& [rows, first, bias, row_weights, down] = call.inputs;
    const Recipe recipe = parse_recipe(recipe_);
    at::ScalarType dtype = rows.scalar_type();
    if (first.defined()) {
      const at::ScalarType output = layer_output_dtype(rows, first, {});
      first_ = {first,  call.of_first,
                recipe, std::exchange(dtype, output),
                output, {.input = trains(rows), .weight = trains(first)}};
    }
    gate_has_gradient_ = trains(rows) || trains(first) || trains(bias) || trains(row_weights);
    if (down.defined()) {
      down_ = {down,
               call.of_down,
               recipe,
               dtype,
               layer_output_dtype(rows, down, {}),
               {.input = gate_has_gradient_, .weight = trains(down)}};
    }
  }

  Tensor forward(const ExpertsCall& call) {
    Tensor x = call.inputs[kRows];
    groups_ = {
        .count = call.offsets.sym_size(0),
        .table = dispatch<group_table>("torchfp8::_group_table", call.offsets, x.sym_size(0))};
    // A traced operator takes tensors of one device, so in a graph each product reads the table.
    if (x.is_cuda() && !groups_.is_traced() &&
        (first_.waits_for_device(groups_) || down_.waits_for_device(groups_))) {
      groups_.host_table = checked_on_host(groups_.table, groups_.count.expect_int());
    }
    if (first_.exists()) {
      x = first_.forward(groups_, Activations::of(x, groups_.cast(x, first_.input_casts())));
    }
    if (gate_.empty()) {
      return x;
    }
    const Activations hidden = gate(std::move(x), call);
    return down_.exists() ? down_.forward(groups_, hidden) : hidden.values;
  }

  // Backward may be asked for fewer gradients than forward prepared for.
  std::array<Tensor, kInputs> backward(Tensor grad, const std::array<bool, kInputs>& needed) {
    std::array<Tensor, kInputs> result;
    first_.needed = {.input = needed[kRows], .weight = needed[kFirstWeight]};
    down_.needed = {.input = first_.needed.any() || needed[kBias] || needed[kRowWeights],
                    .weight = needed[kDownWeight]};
    if (down_.exists()) {
      grad = backward_of(down_, down_.cast_gradient(groups_, grad), result[kDownWeight]);
    }
    if (!down_.needed.input) {
      return result;
    }
    Activations of_first = gate_.empty() ? first_.cast_gradient(groups_, grad)
                                         : backward_of_gate(std::move(grad), result);
    result[kRows] = first_.exists() ? backward_of(first_, std::move(of_first), result[kFirstWeight])
                                    : of_first.values;
    return result;
  }

  bool holds_casts() const { return first_.holds_casts() || down_.holds_casts(); }

  template <class Archive>
  void archive(Archive& state) {
    state.held(recipe_, gate_);
    state.saved(gate_up_.data, gate_up_.scale, bias_, row_weights_);
    groups_.archive(state);
    const Recipe recipe = parse_recipe(recipe_);
    first_.archive(state, recipe);
    down_.archive(state, recipe);
  }

 private:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it is freed before the next GEMM.
  Activations gate(Tensor gate_up, const ExpertsCall& call) {
    const Tensor& bias = call.inputs[kBias];
    bias_ = bias.defined() ? bias.to(gate_up.scalar_type()) : bias;
    row_weights_ = call.inputs[kRowWeights];
    const CastSpec spec = down_.exists() ? down_.input_casts() : CastSpec{};
    const auto [values, rows, rows_scale, columns, columns_scale] = dispatch<gate_forward>(
        "torchfp8::_gate_forward", gate_up, if_defined(bias_), if_defined(row_weights_),
        groups_.table, groups_.count, gate_, !down_.exists() || down_.needs_input_values(),
        text_of(spec.rowwise), text_of(spec.colwise));
    if (gate_has_gradient_) {
      gate_up_ = with_casts(gate_up, {}, {.rowwise = kSavedScaling}, {Role::kInput}).rowwise;
    }
    return {or_undefined(values),
            as_operand(spec, rows, rows_scale, columns, columns_scale),
            {gate_up.sym_size(0), gate_up.sym_size(1) / 2}};
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): as above.
  Activations backward_of_gate(Tensor grad, std::array<Tensor, kInputs>& result) {
    const CastSpec spec = first_.exists() ? first_.gradient_casts() : CastSpec{};
    const auto [values, rows, rows_scale, columns, columns_scale, of_bias, of_weights] =
        dispatch<gate_backward>(
            "torchfp8::_gate_backward", grad, gate_up_.data, gate_up_.scale, if_defined(bias_),
            if_defined(row_weights_), groups_.table, groups_.count, gate_,
            !first_.exists() || first_.needs_gradient_values(), text_of(spec.rowwise),
            text_of(spec.colwise), first_.exists() ? first_.gradient_depth(groups_) : 0);
    result[kBias] = or_undefined(of_bias);
    result[kRowWeights] = or_undefined(of_weights);
    return {or_undefined(values),
            as_operand(spec, rows, rows_scale, columns, columns_scale),
            {grad.sym_size(0), grad.sym_size(1) * 2}};
  }

  // Returns the input's gradient.
  Tensor backward_of(GroupedLayer& layer, Activations grad, Tensor& grad_weight) const {
    Tensor grad_input = layer.needed.input ? layer.grad_input(groups_, grad) : Tensor();
    grad.operand.rowwise = {};  // Freed before the weights' gradient is allocated.
    if (layer.needed.weight) {
      grad_weight = layer.grad_weight(groups_, grad);
    }
    return grad_input;
  }

  std::string recipe_;
  std::string gate_;
  bool gate_has_gradient_ = false;
  Groups groups_;
  GroupedLayer first_;
  GroupedLayer down_;
  Fp8 gate_up_;
  Tensor bias_;
  Tensor row_weights_;
};

struct Float8Experts : torch::autograd::Function<Float8Experts> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, at::TensorList /*tensors*/,
                        const ExpertsCall* call, Experts* experts, bool records) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Tensor output = experts->forward(*call);
    if (records) {
      StateWriter state;
      for (const Tensor& input : call->inputs) {
        state.held(input.defined());
      }
      experts->archive(state);
      state.finish(context);
    }
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    StateReader state(context);
    std::array<bool, kInputs> exists{};
    std::array<bool, kInputs> needed{};
    for (size_t i = 0, given = 0; i < kInputs; ++i) {
      state.held(exists[i]);
      needed[i] = exists[i] && context->needs_input_grad(given++);
    }
    Experts experts;
    experts.archive(state);
    // Autograd frees only saved tensors, and a graph may live on long after its backward.
    if (experts.holds_casts() && !torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.clear();
    }
    const std::array<Tensor, kInputs> gradients = experts.backward(grads[0], needed);
    variable_list result;
    for (size_t i = 0; i < kInputs; ++i) {
      if (exists[i]) {
        result.push_back(needed[i] ? gradients[i] : Tensor());
      }
    }
    result.resize(result.size() + 3);  // For the arguments after the tensors.
    return result;
  }
};

void check_layer(const Tensor& input, const SymInt& features, const Tensor& weight,
                 const Tensor& offsets) {
  check_layer_tensors(input, weight);
  TORCH_CHECK_VALUE(weight.dim() == 3, "the weight is ", weight.sym_sizes(),
                    ". It needs the shape [groups, out_features, in_features].");
  TORCH_SYM_CHECK(features.sym_eq(weight.sym_size(2)), "the input has ", features,
                  " features and the weight is ", weight.sym_sizes(),
                  ". Their last dimensions must match; pass weight.mT if it is stored as [groups, "
                  "in_features, out_features].");
  TORCH_SYM_CHECK(offsets.sym_size(0).sym_eq(weight.sym_size(0)), "offsets has ",
                  offsets.sym_size(0), " entries and the weight ", weight.sym_size(0),
                  " groups. Pass each group's end, with no leading zero.");
  check_gemm_sides(weight.sym_sizes());
}

Tensor run_experts(const ExpertsCall& call) {
  const auto& [rows, first, bias, row_weights, down] = call.inputs;
  TORCH_CHECK_VALUE(rows.dim() == 2 && call.offsets.dim() == 1, "the input is ", rows.sym_sizes(),
                    " and offsets ", call.offsets.sym_sizes(),
                    ". They need the shapes [rows, in_features] and [groups].");
  check_same_device(call.offsets, "offsets", rows, "the input");
  TORCH_CHECK_VALUE(!call.gate.empty() || (first.defined() && !down.defined()),
                    "the gate is empty. Without one, pass the first weight alone.");
  SymInt features = rows.sym_size(1);
  if (first.defined()) {
    check_layer(rows, features, first, call.offsets);
    features = first.sym_size(1);
  }
  if (down.defined()) {
    check_layer(rows, features / 2, down, call.offsets);
  }
  c10::SmallVector<Tensor, kInputs> tensors;
  std::ranges::copy_if(call.inputs, std::back_inserter(tensors), &Tensor::defined);
  Experts experts(call);
  return Float8Experts::apply(at::TensorList(tensors), &call, &experts,
                              std::ranges::any_of(tensors, trains));
}

// Without a scaling, the parts are casts for the recipe: Note [Operands].
Operand operand_of(const OperandParts& parts, OptionalText scaling, std::string_view recipe) {
  return Operand::from_parts(parts, casts_for(parse_recipe(recipe), true, false).weight, scaling);
}

Tensor experts(const Tensor& input, const Tensor& offsets, std::string_view recipe,
               const OptionalTensor& first, const OperandParts& first_parts,
               OptionalText first_scaling, const OptionalTensor& down,
               const OperandParts& down_parts, OptionalText down_scaling, std::string_view gate,
               const OptionalTensor& bias, const OptionalTensor& row_weights) {
  const Tensor weights = is_given(row_weights) ? row_weights->to(at::kFloat) : Tensor();
  return run_experts(
      {.inputs = {input, or_undefined(first), or_undefined(bias), weights, or_undefined(down)},
       .offsets = offsets,
       .recipe = recipe,
       .gate = gate,
       .of_first = operand_of(first_parts, first_scaling, recipe),
       .of_down = operand_of(down_parts, down_scaling, recipe)});
}

// Exported programs hold calls of this.
Tensor layer_grouped_linear(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                            std::string_view recipe, const OperandParts& weight_parts) {
  return experts(input, offsets, recipe, weight, weight_parts, {}, {}, {}, {}, "", {}, {});
}

Tensor grouped_linear(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                      std::string_view recipe) {
  return layer_grouped_linear(input, weight, offsets, recipe, {});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "grouped_linear(Tensor input, Tensor weight, Tensor offsets, "
                   "str recipe='rowwise') -> Tensor",
                   TORCH_FN(grouped_linear));
  define_composite(library,
                   "_grouped_linear(Tensor input, Tensor weight, Tensor offsets, str recipe, "
                   "Tensor?[]? weight_parts=None) -> Tensor",
                   TORCH_FN(layer_grouped_linear));
  define_composite(library,
                   "_experts(Tensor input, Tensor offsets, str recipe, Tensor? first, "
                   "Tensor?[]? first_parts, str? first_scaling, Tensor? down, "
                   "Tensor?[]? down_parts, str? down_scaling, str gate, Tensor? bias, "
                   "Tensor? row_weights) -> Tensor",
                   TORCH_FN(experts));
}

}  // namespace torchfp8::ops
