// An MLP as one autograd Function, and its activation alone as another.
//
// The MLP is two or three layers' stages around the activation's operators, which write each
// GEMM's operands themselves. It saves gate and up in FP8 and nothing of the hidden activation,
// whose transposed cast comes from the same pass as their gradients.
#include "core/activation_job.h"
#include "ops/autograd/layer_stages.h"
#include "ops/kernels/activation.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::array kLayerKeys{"first layer", "second layer", "third layer"};
constexpr size_t kSavedOfActivation = 4;  // Gate's data and scale, then up's.

// Gate and up, which `is_packed` has side by side in `first`.
std::pair<Tensor, Tensor> halves_of(const Tensor& first, const Tensor& second, bool is_packed) {
  if (!is_packed) {
    return {first, second};
  }
  const SymInt width = column_count(first.sym_sizes());
  TORCH_SYM_CHECK((width % 2).sym_eq(0), "gate and up are packed in ", width,
                  " features. That needs an even number.");
  return {first.narrow_symint(-1, 0, width / 2), first.narrow_symint(-1, width / 2, width / 2)};
}

enum class Saving : uint8_t { kNothing, kValues, kFp8 };

// Appends kSavedOfActivation tensors to `saved`.
Produced activate(const Tensor& gate, const Tensor& up, std::string_view activation,
                  const Forms& hidden, Saving saving, const Tensor& step, variable_list& saved) {
  std::vector<Tensor> tensors = dispatch<activation_forward>(
      "torchfp8::_activation_forward", gate, if_defined(up), activation, hidden.text(),
      saving == Saving::kFp8, if_defined(step));
  auto next = tensors.begin();
  Produced produced = Produced::take(hidden, next);
  for (const Tensor& input : {gate, up}) {
    Fp8 kept{.data = saving == Saving::kValues ? input : Tensor()};
    if (saving == Saving::kFp8 && input.defined()) {
      kept = Produced::take({.rows = kSavedScaling}, next).rows;
    }
    saved.insert(saved.end(), {kept.data, kept.scale});
  }
  return produced;
}

// A result of the activation's backward, for the layer that has this `step`.
struct Request {
  Forms forms;
  Tensor step;
};

// Forward's first kSavedOfActivation tensors give the three results of ActivationResult.
std::array<Produced, kActivationResults> activate_backward(
    AutogradContext* context, const variable_list& saved, const Tensor& grad,
    const std::array<Request, kActivationResults>& requests) {
  const auto& [gate, up, hidden] = requests;
  std::vector<Tensor> tensors = dispatch<activation_backward>(
      "torchfp8::_activation_backward", grad, saved[0], if_defined(saved[1]), if_defined(saved[2]),
      if_defined(saved[3]), context->saved_data["activation"].toStringView(),
      context->saved_data["packed"].toBool(), gate.forms.text(), up.forms.text(),
      hidden.forms.text(), if_defined(gate.step), if_defined(up.step), if_defined(hidden.step));
  auto next = tensors.begin();
  return {Produced::take(gate.forms, next), Produced::take(up.forms, next),
          Produced::take(hidden.forms, next)};
}

struct ActivationSettings {
  std::string_view activation;
  bool is_packed;

  void store(AutogradContext* context) const {
    context->saved_data["activation"] = std::string(activation);
    context->saved_data["packed"] = is_packed;
  }
};

// `reported` is an output that autograd need not know of.
struct FusedActivation : torch::autograd::Function<FusedActivation> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& first, const OptionalTensor& second,
                        const ActivationSettings& settings, Saving saving, const Forms& forms,
                        OptionalTensor* reported) {
    const auto [gate, up] = halves_of(first, or_undefined(second), settings.is_packed);
    variable_list saved;
    const Produced hidden = activate(gate, up, settings.activation, forms, saving, {}, saved);
    *reported = if_defined(forms.line_amax ? hidden.line_amax : hidden.block_amax);
    context->save_for_backward(saved);
    settings.store(context);
    return hidden.values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const variable_list saved = context->get_saved_variables();
    const bool has_second = saved[2].defined() && !context->saved_data["packed"].toBool();
    const auto results = activate_backward(
        context, saved, grads[0], {Request{{.values = true}}, Request{{.values = has_second}}});
    return {results[kOfGate].values, results[kOfUp].values, {}, {}, {}, {}};
  }
};

Activations as_activations(Produced produced, c10::SymIntArrayRef size) {
  return {.values = std::move(produced.values),
          .operand = {.rowwise = std::move(produced.rows),
                      .colwise = std::move(produced.columns),
                      .block_amax = std::move(produced.block_amax),
                      .column_sums = std::move(produced.column_sums)},
          .size = {size.begin(), size.end()}};
}

// The last layer is `down`. The others take the input: gate and up, or one for both, or in a plain
// MLP the one before the activation.
struct MlpCall {
  std::vector<LayerArguments> layers;
  std::vector<Wanted> wanted;
  ActivationSettings settings;
};

// Whether `layer` would make just the casts that `earlier` has made.
bool casts_alike(const LayerForward& layer, const LayerForward& earlier) {
  const auto is_within = [](const std::optional<Scaling>& own, const std::optional<Scaling>& held) {
    return !own || own == held;
  };
  return !layer.kept.delayed_amaxes.defined() && !earlier.kept.delayed_amaxes.defined() &&
         is_within(layer.casts.input.rowwise, earlier.casts.input.rowwise) &&
         is_within(layer.casts.input.colwise, earlier.casts.input.colwise);
}

// Its tensors are the input, then each layer's weight and, if it has one, bias.
struct Float8Mlp : torch::autograd::Function<Float8Mlp> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, at::TensorList tensors, const MlpCall* call) {
    const size_t last = call->layers.size() - 1;
    variable_list of_layers;
    std::array<Tensor, 2> outputs;
    bool saves_fp8 = run_first_layers(context, tensors[0], *call, outputs, of_layers);
    auto [gate, up] = halves_of(outputs[0], outputs[1], call->settings.is_packed);
    outputs = {};

    const LayerArguments& arguments = call->layers[last];
    LayerForward down(gate, arguments, call->wanted[last]);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // If no gradient goes further than this layer, it saves its input as it would alone.
    const bool recomputes = down.wanted.input;
    const bool saves_values = !recomputes && down.wanted.weight && !down.recipe.grad_weight;
    Forms forms{.values = !down.recipe.output || saves_values,
                .rows = down.casts.input.rowwise,
                .columns = recomputes ? std::nullopt : down.casts.input.colwise,
                .block_amax = down.kept.delayed_amaxes.defined()};
    saves_fp8 = saves_fp8 && down.recipe.grad_weight;
    const Saving saving = saves_fp8 ? Saving::kFp8 : Saving::kValues;
    variable_list saved;
    const Activations hidden = as_activations(
        activate(gate, up, call->settings.activation, forms, recomputes ? saving : Saving::kNothing,
                 down.kept.delayed_amaxes, saved),
        gate.sym_sizes());
    gate = up = Tensor();  // Freed before the output is allocated.

    const Fp8 weight_cast = down.cast_weight(arguments.weight);
    if (down.wanted.any()) {
      Activations kept = hidden;
      kept.values = saves_values ? hidden.values : Tensor();
      down.keep(context, kLayerKeys[last], kept, arguments.weight, of_layers);
      saved.insert(saved.end(), of_layers.begin(), of_layers.end());
      context->save_for_backward(saved);
      call->settings.store(context);
    }
    return down.output(hidden, arguments.weight, weight_cast, or_undefined(arguments.bias));
  }

  // Returns whether all their weights' gradients are in FP8.
  static bool run_first_layers(AutogradContext* context, const Tensor& input, const MlpCall& call,
                               std::array<Tensor, 2>& outputs, variable_list& saved) {
    std::vector<LayerForward> layers;
    for (size_t i = 0; i + 1 < call.layers.size(); ++i) {
      layers.emplace_back(input, call.layers[i], call.wanted[i]);
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Activations x;
    for (size_t i = 0; i < layers.size(); ++i) {
      LayerForward& layer = layers[i];
      const LayerArguments& arguments = call.layers[i];
      const bool shares = i > 0 && !layer.given_input.has_casts() && casts_alike(layer, layers[0]);
      x = layer.cast_input(input, shares ? x.operand : layer.given_input);
      outputs[i] = layer.output(x, arguments.weight, layer.cast_weight(arguments.weight),
                                or_undefined(arguments.bias));
      if (call.wanted.back().any()) {
        layer.keep(context, kLayerKeys[i], x, arguments.weight, saved);
      }
    }
    return std::ranges::all_of(layers,
                               [](const auto& x) { return x.recipe.grad_weight.has_value(); });
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    std::vector<LayerBackward> layers;
    std::vector<size_t> weight_at;  // Among the Function's tensors.
    size_t count = 1;
    for (size_t first = kSavedOfActivation; first < saved.size(); first += kSavedOfLayer) {
      LayerBackward& layer = layers.emplace_back(
          context, kLayerKeys[layers.size()], c10::ArrayRef(saved).slice(first, kSavedOfLayer),
          Wanted{.input = context->needs_input_grad(0),
                 .weight = context->needs_input_grad(count)});
      weight_at.push_back(count++);
      layer.wanted.bias = layer.kept.bias_dtype && context->needs_input_grad(count++);
    }
    variable_list result(count + 1);
    const auto finish = [&](size_t index, Activations grad) {
      LayerBackward& layer = layers[index];
      grad.operand.rowwise = {};  // Freed before the weight's gradient is allocated.
      layer.record_amaxes(grad);
      if (layer.wanted.weight) {
        result[weight_at[index]] = layer.grad_weight(grad);
      }
      if (layer.wanted.bias) {
        result[weight_at[index] + 1] = layer.grad_bias(grad);
      }
      layer.input = {};
    };

    const size_t last = layers.size() - 1;
    LayerBackward& down = layers[last];
    down.wanted.input = saved[0].defined();
    Activations grad = down.cast_gradient(grads[0]);
    std::array<Activations, 2> of_first;
    if (down.wanted.input) {
      of_first = through_activation(context, saved, layers, grad);
    }
    finish(last, std::move(grad));
    for (size_t i = 0; i < last; ++i) {
      if (layers[i].wanted.input) {
        result[0] = layers[i].grad_input(of_first[i], result[0]);
      }
      if (layers[i].wanted.any()) {
        finish(i, std::move(of_first[i]));
      }
    }
    return result;
  }

  // Returns the first layers' gradients, and gives the last layer its input.
  static std::array<Activations, 2> through_activation(AutogradContext* context,
                                                       const variable_list& saved,
                                                       std::vector<LayerBackward>& layers,
                                                       Activations& grad) {
    LayerBackward& down = layers.back();
    const Tensor grad_hidden = down.grad_input(grad).to(layers[0].kept.compute_dtype);
    grad.operand.rowwise = {};
    std::array<Request, kActivationResults> requests;
    for (size_t i = 0; i + 1 < layers.size(); ++i) {
      const LayerBackward& layer = layers[i];
      const CastSpec casts = layer.gradient_casts();
      requests[i] = {{.values = layer.needs_gradient_values(),
                      .rows = casts.rowwise,
                      .columns = casts.colwise,
                      .block_amax = casts.any() && layer.kept.delayed_amaxes.defined(),
                      .column_sums = casts.any() && layer.wanted.bias},
                     layer.kept.delayed_amaxes};
    }
    if (down.wanted.weight) {
      requests[kHidden] = {{.values = !down.recipe.grad_weight,
                            .columns = casts_for(down.recipe, false, true).input.colwise},
                           down.kept.delayed_amaxes};
    }
    auto [grad_gate, grad_up, hidden] = activate_backward(context, saved, grad_hidden, requests);
    down.input = hidden.values.defined() ? Fp8{.data = hidden.values} : hidden.columns;
    c10::SymDimVector size(grad_hidden.sym_sizes().begin(), grad_hidden.sym_sizes().end());
    size.back() *= context->saved_data["packed"].toBool() ? 2 : 1;
    return {as_activations(std::move(grad_gate), size), as_activations(std::move(grad_up), size)};
  }
};

std::tuple<Tensor, OptionalTensor> fused_activation(const Tensor& gate, const OptionalTensor& up,
                                                    std::string_view activation, bool is_packed,
                                                    bool saves_fp8, std::string_view report) {
  TORCH_CHECK_VALUE(!is_packed || !is_given(up), "packed is set, and up is given. Pass None.");
  TORCH_CHECK_VALUE(report == "none" || report == "tensor" || report == "lines", "report is '",
                    report, "'. Use 'none', 'tensor' or 'lines'.");
  const bool records =
      at::GradMode::is_enabled() && (gate.requires_grad() || (is_given(up) && up->requires_grad()));
  const Saving saving = saves_fp8 ? Saving::kFp8 : Saving::kValues;
  const Forms forms{
      .values = true, .block_amax = report == "tensor", .line_amax = report == "lines"};
  OptionalTensor reported;
  Tensor hidden = FusedActivation::apply(gate, up, ActivationSettings{activation, is_packed},
                                         records ? saving : Saving::kNothing, forms, &reported);
  return {hidden, reported};
}

// The `index`-th of `count` operands that lie end to end.
OperandParts operand_at(const c10::List<OptionalTensor>& parts, size_t index, size_t count) {
  const size_t length = parts.size() / count;
  c10::List<OptionalTensor> own;
  for (size_t i = 0; i < length; ++i) {
    own.push_back(parts.get((index * length) + i));
  }
  return own;
}

// Each list has an entry for each layer, as `_linear` takes it, but operands lie end to end. A
// weight's scaling is "" where it is the recipe's, and "none" where the weight has no operand.
Tensor mlp(const Tensor& input, at::TensorList weights, const c10::List<OptionalTensor>& biases,
           const std::vector<std::string>& recipes, const c10::List<OptionalTensor>& steps,
           const c10::List<OptionalTensor>& pendings, const c10::List<OptionalTensor>& input_parts,
           const c10::List<OptionalTensor>& weight_parts,
           const std::vector<std::string>& weight_scalings, std::string_view activation,
           bool is_packed, bool compiling) {
  const size_t count = weights.size();
  TORCH_CHECK_VALUE(count == 2 || (count == 3 && !is_packed), "the MLP has ", count,
                    " weights. It needs gate, up and down, or two if it is packed or has no up.");
  for (const size_t size :
       {biases.size(), recipes.size(), steps.size(), pendings.size(), weight_scalings.size()}) {
    TORCH_CHECK_VALUE(size == count, "a list has ", size,
                      " entries. It needs one for each weight.");
  }
  MlpCall call{.settings = {activation, is_packed}};
  variable_list tensors{input};
  for (size_t i = 0; i < count; ++i) {
    const bool is_down = i + 1 == count;
    const std::string& scaling = weight_scalings[i];
    const bool has_operand = scaling != "none";
    const LayerArguments& layer = call.layers.emplace_back(LayerArguments{
        .weight = weights[i],
        .bias = biases.get(i),
        .recipe = recipes[i],
        .delayed_amaxes = steps.get(i),
        .pending = pendings.get(i),
        .compiling = compiling,
        .input_parts = is_down ? std::nullopt : operand_at(input_parts, i, count),
        .weight_parts = has_operand ? operand_at(weight_parts, i, count) : std::nullopt,
        .weight_scaling = has_operand && !scaling.empty() ? OptionalText(scaling) : std::nullopt});
    call.wanted.push_back(layer.wanted(is_down ? std::ranges::any_of(call.wanted, &Wanted::any)
                                               : input.requires_grad()));
    tensors.push_back(layer.weight);
    if (is_given(layer.bias)) {
      tensors.push_back(*layer.bias);
    }
  }
  return Float8Mlp::apply(at::TensorList(tensors), &call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_activation(Tensor gate, Tensor? up, str activation, bool packed, "
                   "bool saves_fp8, str report) -> (Tensor, Tensor?)",
                   TORCH_FN(fused_activation));
  define_composite(library,
                   "_mlp(Tensor input, Tensor[] weights, Tensor?[] biases, str[] recipes, "
                   "Tensor?[] steps, Tensor?[] pendings, Tensor?[] input_parts, "
                   "Tensor?[] weight_parts, str[] weight_scalings, str activation, bool packed, "
                   "bool compiling) -> Tensor",
                   TORCH_FN(mlp));
}

}  // namespace torchfp8::ops
