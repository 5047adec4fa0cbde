#include "ops/autograd/block.h"

#include <torch/csrc/autograd/graph_task.h>

#include <span>

#include "ops/autograd/linear.h"
#include "ops/autograd/saved.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr size_t kOtherArguments = 3;  // Of the Function, after its tensors.

Activations as_activations(Produced produced, c10::SymDimVector size) {
  return {.values = std::move(produced.values),
          .operand = {.rowwise = std::move(produced.rows),
                      .colwise = std::move(produced.columns),
                      .block_amax = std::move(produced.block_amax),
                      .column_sums = std::move(produced.column_sums)},
          .size = std::move(size)};
}

// What the weights' gradients need of a projection's input, and its history.
struct SavedInput {
  Fp8 cast;  // As Projection::grad_parameters takes it.
  Tensor block_amax;

  void keep(const Activations& x, const Recipe& recipe, at::ScalarType dtype) {
    cast = recipe.grad_weight ? x.operand.colwise : Fp8{.data = x.values.to(dtype)};
  }

  template <class Archive>
  void archive(Archive& state) {
    state.held(cast.scaling, block_amax);
    state.saved(cast.data, cast.scale);
  }
};

// The Function's tensors are the input; the residual, if it is another tensor; the norm's
// parameters; and each layer's.
class Block {
 public:
  Block() = default;
  // Checks the call. Construct it under the caller's autocast, and run it outside.
  explicit Block(const BlockCall& call);

  variable_list forward(const BlockCall& call);
  // `needed` has an entry for each of the Function's tensors.
  variable_list backward(const variable_list& grads, c10::ArrayRef<bool> needed);

  bool holds_casts() const { return std::ranges::any_of(projections_, &Projection::holds_casts); }
  bool returns_input() const { return returns_input_; }
  // Whether a gradient reaches the layers' input.
  bool input_has_gradient() const { return input_has_gradient_; }

  template <class Archive>
  void archive(Archive& state) {
    state.held(recipe_, settings_.compiling, settings_.grad_is_cast, has_norm_, is_mlp_,
               adds_input_, adds_other_, returns_input_, returns_normalized_);
    settings_.recipe = parse_recipe(recipe_);
    state.length(projections_);
    for (Projection& projection : projections_) {
      projection.archive(state, settings_);
    }
    if (has_norm_) {
      norm_.archive(state);
    }
    input_.archive(state);
    if (is_mlp_) {
      activation_.archive(state);
      hidden_.archive(state);
    }
  }

 private:
  std::span<Projection> first() { return {projections_.data(), projections_.size() - is_mlp_}; }
  bool first_needs(bool NeededGradients::* gradient) {
    return std::ranges::any_of(first(), [&](const Projection& x) { return x.needed.*gradient; });
  }

  void add_projection(const BlockCall& call, c10::ArrayRef<Layer> layers, const Tensor& input,
                      bool input_has_gradient);
  Activations cast_input(const BlockCall& call);
  Tensor finish_mlp(variable_list outputs, const Tensor& residual);
  void take_needs(c10::ArrayRef<bool> needed, size_t first_parameter);
  std::array<Activations, 2> backward_of_mlp(const Tensor& grad_output, Tensor* of_down,
                                             Records& records);

  std::string recipe_;
  Settings settings_;
  bool has_norm_ = false;
  bool is_mlp_ = false;
  bool adds_input_ = false;
  bool adds_other_ = false;
  bool returns_input_ = false;
  bool returns_normalized_ = false;
  bool input_has_gradient_ = false;
  NormStage norm_;
  SavedInput input_;
  c10::SmallVector<Projection, 3> projections_;
  ActivationStage activation_;
  SavedInput hidden_;
};

Block::Block(const BlockCall& call)
    : recipe_(call.recipe),
      settings_{parse_recipe(call.recipe), call.compiling, call.grad_is_cast},
      has_norm_(call.norm.has_value()),
      is_mlp_(call.activation.has_value()),
      adds_input_(call.residual.is_same(call.input)),
      adds_other_(call.residual.defined() && !adds_input_),
      returns_input_(call.returns_input && trains(call.input)),
      returns_normalized_(call.returns_normalized),
      input_has_gradient_(trains(call.input) ||
                          (call.norm && (trains(call.norm->weight) || trains(call.norm->bias)))),
      norm_(call.norm.value_or(Norm{})),
      activation_(call.activation.value_or(ActivationStage{})) {
  const c10::ArrayRef<Layer> layers(call.layers.data(), call.layers.size() - is_mlp_);
  const size_t in_each = call.stacks ? layers.size() : 1;
  for (size_t i = 0; i < layers.size(); i += in_each) {
    add_projection(call, layers.slice(i, in_each), call.input, input_has_gradient_);
  }
  if (is_mlp_) {
    const auto needs_any = [](const Projection& x) { return x.needed.any(); };
    add_projection(call, call.layers.back(), {}, std::ranges::any_of(projections_, needs_any));
  }
}

// `input` is undefined for the hidden activation.
void Block::add_projection(const BlockCall& call, c10::ArrayRef<Layer> layers, const Tensor& input,
                           bool input_has_gradient) {
  NeededGradients needed{.input = input_has_gradient};
  at::ScalarType dtype{};
  for (const Layer& layer : layers) {
    if (input.defined()) {
      check_layer_arguments(input, layer.weight, layer.bias);
    }
    dtype = layer_output_dtype(call.input, layer.weight, layer.bias);
    needed.weight = needed.weight || trains(layer.weight);
    needed.bias = needed.bias || trains(layer.bias);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  projections_.emplace_back(
      layers, layers.size() > 1 ? call.merged_amaxes : layers[0].delayed_amaxes, settings_,
      input.defined() ? input.scalar_type() : dtype, dtype, needed);
}

Activations Block::cast_input(const BlockCall& call) {
  const bool trains_weight = first_needs(&NeededGradients::weight);
  CastSpec spec;
  if (!projections_.empty()) {
    spec = casts_for(settings_.recipe, false, trains_weight).input;
  }
  const Tensor& delayed_amaxes = call.merged_amaxes;
  Activations x;
  if (has_norm_) {
    const bool is_alone = projections_.empty();
    x = norm_.forward(call.input, spec, delayed_amaxes,
                      is_alone || returns_normalized_ || !settings_.recipe.output,
                      is_alone ? call.residual : Tensor());
  } else {
    const CastOptions options{Role::kInput, delayed_amaxes, settings_.compiling};
    x = Activations::of(call.input, cast_operand(call.input, call.input_operand, spec, options));
    if (trains_weight) {
      input_.keep(x, settings_.recipe, projections_[0].output_dtype());
    }
  }
  input_.block_amax = x.operand.block_amax;
  return x;
}

variable_list Block::forward(const BlockCall& call) {
  Activations x = cast_input(call);
  variable_list results;
  for (Projection& projection : first()) {
    results.push_back(projection.forward(x, is_mlp_ ? Tensor() : call.residual));
  }
  const Tensor normalized = returns_normalized_ || results.empty() ? x.values : Tensor();
  x = {};  // Freed before the activation's results are allocated.
  if (is_mlp_) {
    results = {finish_mlp(std::move(results), call.residual)};
  } else if (results.empty()) {
    results = {normalized};
  }
  if (returns_input_) {
    results.push_back(call.input);
  }
  if (returns_normalized_) {
    results.push_back(normalized);
  }
  return results;
}

Tensor Block::finish_mlp(variable_list outputs, const Tensor& residual) {
  const Recipe& recipe = settings_.recipe;
  Projection& down = projections_.back();
  // If no gradient goes further than this layer, it saves its input as it would alone.
  const bool saves_input = down.needed.weight && !down.needed.input;
  const CastSpec spec = casts_for(recipe, false, saves_input).input;
  const ResultSpec forms{.values = !recipe.output || (saves_input && !recipe.grad_weight),
                         .rows = spec.rowwise,
                         .columns = spec.colwise,
                         .block_amax = down.delayed_amaxes().defined()};
  const Saving saving = recipe.grad_weight ? Saving::kFp8 : Saving::kValues;
  c10::SymDimVector size(outputs[0].sym_sizes().begin(), outputs[0].sym_sizes().end());
  size.back() /= activation_.is_packed() ? 2 : 1;
  outputs.resize(2);
  const Activations hidden =
      as_activations(activation_.forward(outputs[0], outputs[1], {forms, down.delayed_amaxes()},
                                         down.needed.input ? saving : Saving::kNothing),
                     size);
  outputs.clear();  // Freed before the output is allocated.
  hidden_.block_amax = hidden.operand.block_amax;
  if (saves_input) {
    hidden_.keep(hidden, recipe, down.output_dtype());
  }
  return down.forward(hidden, residual);
}

// Backward may be asked for fewer gradients than forward prepared for.
void Block::take_needs(c10::ArrayRef<bool> needed, size_t first_parameter) {
  const size_t of_norm = norm_.parameter_count();
  input_has_gradient_ =
      needed[0] || std::ranges::any_of(needed.slice(first_parameter, of_norm), std::identity());
  size_t next = first_parameter + of_norm;
  for (Projection& projection : projections_) {
    projection.needed = {.input = input_has_gradient_};
    for (size_t i = 0; i < projection.parameter_count(); ++i) {
      const bool is_bias = projection.has_bias() && i % 2 == 1;
      (is_bias ? projection.needed.bias : projection.needed.weight) |= needed[next++];
    }
  }
  if (is_mlp_) {
    projections_.back().needed.input = activation_.has_saved();
  }
}

// Writes down's gradients, and returns those of the first layers' outputs.
std::array<Activations, 2> Block::backward_of_mlp(const Tensor& grad_output, Tensor* of_down,
                                                  Records& records) {
  Projection& down = projections_.back();
  Activations grad = down.cast_gradient(grad_output);
  std::array<Activations, 2> of_first;
  if (down.needed.input) {
    const Tensor grad_hidden = down.grad_input(grad, {});
    grad.operand.rowwise = {};
    std::array<Request, kActivationResults> requests;
    for (size_t i = 0; i < first().size(); ++i) {
      const Projection& layer = projections_[i];
      const CastSpec casts = layer.gradient_casts();
      requests[i] = {{.values = layer.needs_gradient_values(),
                      .rows = casts.rowwise,
                      .columns = casts.colwise,
                      .block_amax = casts.any() && layer.delayed_amaxes().defined(),
                      .column_sums = casts.any() && layer.needed.bias},
                     layer.delayed_amaxes()};
    }
    if (down.needed.weight) {
      requests[kHidden] = {{.values = !settings_.recipe.grad_weight,
                            .columns = casts_for(settings_.recipe, false, true).input.colwise},
                           down.delayed_amaxes()};
    }
    auto [grad_gate, grad_up, hidden] = activation_.backward(grad_hidden, requests);
    hidden_.cast = hidden.values.defined() ? Fp8{.data = hidden.values} : hidden.columns;
    c10::SymDimVector size(grad_hidden.sym_sizes().begin(), grad_hidden.sym_sizes().end());
    size.back() *= activation_.is_packed() ? 2 : 1;
    of_first = {as_activations(std::move(grad_gate), size),
                as_activations(std::move(grad_up), size)};
  }
  down.add_records(records, hidden_.block_amax, grad);
  down.grad_parameters(grad, std::exchange(hidden_.cast, {}), of_down);
  return of_first;
}

// An output that nothing has used has no gradient.
variable_list Block::backward(const variable_list& grads, c10::ArrayRef<bool> needed) {
  const size_t first_parameter = adds_other_ ? 2 : 1;
  take_needs(needed, first_parameter);
  variable_list result(needed.size() + kOtherArguments);
  if (adds_other_) {
    result[1] = grads[0];
  }
  Tensor grad_residual = adds_input_ ? grads[0] : Tensor();
  if (returns_input_) {
    grad_residual = grads[grads.size() - 1 - returns_normalized_];
  }
  // The gradient of the layers' input, as far as it is known.
  Tensor sum = has_norm_ ? Tensor() : grad_residual;
  if (returns_normalized_ || projections_.empty()) {
    sum = returns_normalized_ ? grads.back() : grads[0];
  }

  Records records;
  std::array<Activations, 2> from_activation;
  if (is_mlp_ && grads[0].defined() && projections_.back().needed.any()) {
    from_activation = backward_of_mlp(
        grads[0], &result[needed.size() - projections_.back().parameter_count()], records);
  }
  Tensor* gradients = &result[first_parameter + norm_.parameter_count()];
  for (size_t i = 0; i < first().size(); gradients += projections_[i++].parameter_count()) {
    Projection& layer = projections_[i];
    if (!layer.needed.any() || !grads[is_mlp_ ? 0 : i].defined()) {
      continue;
    }
    Activations grad = is_mlp_ ? std::move(from_activation[i]) : layer.cast_gradient(grads[i]);
    layer.add_records(records, input_.block_amax, grad);
    if (layer.needed.input) {
      sum = layer.grad_input(grad, sum);
      grad.operand.rowwise = {};  // Freed before the weight's gradient is allocated.
    }
    if (layer.needed.weight && !input_.cast.data.defined()) {
      input_.cast = norm_.recomputed(casts_for(settings_.recipe, false, true).input);
    }
    layer.grad_parameters(grad, input_.cast, gradients);
  }
  records.write();
  input_ = {};

  if (!has_norm_) {
    result[0] = sum;
  } else if (sum.defined() && input_has_gradient_) {
    result[0] =
        norm_.backward(sum, grad_residual, needed.slice(first_parameter, norm_.parameter_count()),
                       &result[first_parameter]);
  } else {
    result[0] = grad_residual;
  }
  return result;
}

struct Float8Block : torch::autograd::Function<Float8Block> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, at::TensorList tensors,
                               const BlockCall* call, Block* block, bool records) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list results = block->forward(*call);
    if (records) {
      StateWriter state;
      state.length(tensors);
      block->archive(state);
      state.finish(context);
      context->set_materialize_grads(false);
      if (call->returns_normalized && !block->input_has_gradient()) {
        context->mark_non_differentiable({results.back()});
      }
    }
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    StateReader state(context);
    c10::SmallVector<bool, 8> needed;
    state.length(needed);
    for (size_t i = 0; i < needed.size(); ++i) {
      needed[i] = context->needs_input_grad(i);
    }
    Block block;
    block.archive(state);
    // Autograd frees only saved tensors, and a graph may live on long after its backward.
    if (block.holds_casts() && !torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.clear();
    }
    return block.backward(grads, needed);
  }
};

}  // namespace

std::vector<Tensor> run_block(const BlockCall& call) {
  c10::SmallVector<Tensor, 8> tensors{call.input};
  const auto add = [&](const Tensor& tensor) {
    if (tensor.defined()) {
      tensors.push_back(tensor);
    }
  };
  add(call.residual.is_same(call.input) ? Tensor() : call.residual);
  if (call.norm) {
    add(call.norm->weight);
    add(call.norm->bias);
  }
  for (const Layer& layer : call.layers) {
    add(layer.weight);
    add(layer.bias);
  }
  Block block(call);
  variable_list results = Float8Block::apply(at::TensorList(tensors), &call, &block,
                                             std::ranges::any_of(tensors, trains));
  if (call.returns_input && !block.returns_input()) {
    results.insert(results.end() - (call.returns_normalized ? 1 : 0), call.input);
  }
  return results;
}

}  // namespace torchfp8::ops
