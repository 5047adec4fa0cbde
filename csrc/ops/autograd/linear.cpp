// The linear layer: one autograd Function for every recipe and every kind of operand.
//
// Forward casts the input once for both its GEMMs and keeps only the transposed copy. The weight is
// cast again in backward, so no copy of it is kept. Its amax is, which spares a second reading.
#include "ops/autograd/linear.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/layer_stages.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Compiled autograd can trace only what a context holds as IValues.
template <class Field>
c10::IValue to_ivalue(const Field& field) {
  if constexpr (std::is_same_v<Field, Tensor>) {
    return if_defined(field);
  } else if constexpr (std::is_same_v<Field, Scaling>) {
    return to_text(field);
  } else {
    return field;
  }
}

template <class Field>
void from_ivalue(const c10::IValue& value, Field& field) {
  if constexpr (std::is_same_v<Field, Tensor>) {
    field = or_undefined(value.toOptional<Tensor>());
  } else if constexpr (std::is_same_v<Field, Scaling>) {
    field = parse_scaling(value.toStringView());
  } else {
    field = value.to<Field>();
  }
}

void store(Kept& kept, AutogradContext* context, const char* key) {
  kept.for_each_field([&](const auto&... fields) {
    context->saved_data[key] = c10::ivalue::Tuple::create({to_ivalue(fields)...});
  });
}

Kept load(AutogradContext* context, const char* key) {
  Kept kept;
  const c10::IValue* value = context->saved_data[key].toTupleRef().elements().begin();
  kept.for_each_field([&](auto&... fields) { (from_ivalue(*value++, fields), ...); });
  // Autograd frees only saved tensors, and a graph may live on long after its backward.
  if (kept.weight_cast.data.defined() && !kept.quantized_weight.defined() &&
      !torch::autograd::get_current_graph_task_keep_graph()) {
    context->saved_data.erase(key);
  }
  return kept;
}

Tensor as_matrix(const Tensor& x, at::ScalarType dtype) {
  return x.reshape_symint({row_count(x.sym_sizes()), column_count(x.sym_sizes())}).to(dtype);
}

c10::SymDimVector with_features(c10::SymIntArrayRef like, const SymInt& features) {
  c10::SymDimVector size(like.begin(), like.end());
  size.back() = features;
  return size;
}

Activations activations_of(const Tensor& values, Operand operand) {
  return {values, std::move(operand), with_features(values.sym_sizes(), values.sym_size(-1))};
}

Tensor high_precision_output(const Tensor& input, const Tensor& weight, const Tensor& bias,
                             at::ScalarType dtype) {
  const Tensor x = as_matrix(input, dtype);
  const Tensor w = weight.to(dtype).t();
  return at::_unsafe_view_symint(bias.defined() ? at::addmm(bias.to(dtype), x, w) : at::mm(x, w),
                                 with_features(input.sym_sizes(), weight.sym_size(0)));
}

// grad @ weight, for a weight that exists only with a scale for each row. Those scales run along
// this GEMM's K, where no GEMM takes them, so they move to the gradient's columns.
Tensor product_with_folded_scales(const Tensor& grad, const Gemm& gemm, const Kept& kept) {
  const Fp8& weight = kept.weight_cast;
  // Scales near 1e-4 would take a small gradient under the least amax that a cast scales by.
  constexpr double kLift = 0x1p16;
  // Powers of two multiply bf16 exactly, which halves the bytes of the product.
  const bool is_exact =
      weight.scaling.rounding != Rounding::kNone && grad.scalar_type() == at::kBFloat16;
  const Tensor factors = weight.scale.narrow_symint(0, 0, grad.sym_size(-1)) * kLift;
  const Tensor folded = grad * (is_exact ? factors.to(at::kBFloat16) : factors);
  const Operand g = cast_operand(folded, {}, {.rowwise = gemm.a}, {.role = Role::kGradOutput});
  const Fp8 unscaled{.data = weight.data,
                     .scale = weight.scale.new_full({1}, 1 / kLift),
                     .scaling = {.format = weight.scaling.format, .rounding = Rounding::kPow2}};
  return multiply(g.rowwise, transposed(unscaled, g.rowwise.data),
                  with_features(grad.sym_sizes(), kept.in_features), {}, kept.input_dtype,
                  gemm.fast_accum);
}

bool folds_weight_scales(const Kept& kept) {
  return kept.weight_cast.data.defined() && !kept.weight_cast_is_colwise &&
         kept.weight_cast.scaling.tile.is_row();
}

// Whether the input's gradient can do with these bytes, and so needs no cast of the weight.
bool serves_backward(const Fp8& weight) {
  return weight.data.defined() &&
         (transposes_exactly(weight) || weight.scaling.tile.is_row() || weight.scaling.is_mx());
}

Fp8 colwise_weight(const Tensor& weight, const Scaling& scaling, const Tensor& after,
                   const Kept& kept) {
  if (kept.weight_cast_is_colwise) {
    return kept.weight_cast;
  }
  if (serves_backward(kept.weight_cast)) {  // For MX, see Note [Transposing MX].
    return transposed(kept.weight_cast, after);
  }
  return with_casts(weight, {.colwise_amax = kept.weight_amax}, {.colwise = scaling},
                    {.role = Role::kWeight})
      .colwise;
}

struct Float8Linear : torch::autograd::Function<Float8Linear> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;
  static constexpr const char* kKey = "kept";

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, LayerForward* layer) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Activations x = layer->cast_input(input, layer->given_input);
    const Fp8 weight_cast = layer->cast_weight(weight);
    if (layer->wanted.any()) {
      variable_list saved;
      layer->keep(context, kKey, x, weight, saved);
      context->save_for_backward(saved);
    }
    return layer->output(x, weight, weight_cast, or_undefined(bias));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    LayerBackward layer(context, kKey, context->get_saved_variables(),
                        {context->needs_input_grad(0), context->needs_input_grad(1)});
    layer.wanted.bias = layer.kept.bias_dtype && context->needs_input_grad(2);
    Activations grad = layer.cast_gradient(grads[0]);
    layer.record_amaxes(grad);

    variable_list result(4);
    if (layer.wanted.input) {
      result[0] = layer.grad_input(grad);
      grad.operand.rowwise = {};  // Freed before the weight's gradient is allocated.
    }
    if (layer.wanted.weight) {
      result[1] = layer.grad_weight(grad);
    }
    if (layer.wanted.bias) {
      result[2] = layer.grad_bias(grad);
    }
    return result;
  }
};

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
              std::string_view recipe) {
  return layer_linear(input, weight, bias, recipe, std::nullopt, std::nullopt, false);
}

}  // namespace

void check_layer_tensors(const Tensor& input, const Tensor& weight) {
  checked_dtype(input.scalar_type(), "the input");
  checked_dtype(weight.scalar_type(), "the weight");
  TORCH_CHECK(input.is_cpu() || input.is_cuda() || input.is_meta(), "the input is on ",
              input.device(), ". Move it to the CPU or a CUDA device.");
  check_same_device(input, "the input", weight, "the weight");
  TORCH_CHECK(input.layout() == at::kStrided && !input.is_nested(),
              "the input is sparse or a strided nested tensor. Pass a dense or a jagged one.");
  TORCH_CHECK(weight.layout() == at::kStrided, "the weight is sparse. Pass a dense one.");
}

void check_layer_arguments(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  check_layer_tensors(input, weight);
  TORCH_CHECK_VALUE(weight.dim() == 2, "the weight has shape ", weight.sym_sizes(),
                    ". It needs [out_features, in_features].");
  TORCH_CHECK_VALUE(input.dim() > 0, "the input is a scalar. It needs the shape [..., ",
                    weight.sym_size(1), "].");
  TORCH_SYM_CHECK(input.sym_size(-1).sym_eq(weight.sym_size(1)), "the input has shape ",
                  input.sym_sizes(), " and the weight ", weight.sym_sizes(),
                  ". The input's last dimension must be ", weight.sym_size(1), ".");
  check_gemm_sides({row_count(input.sym_sizes()), weight.sym_size(0), weight.sym_size(1)});
  if (is_given(bias)) {
    check_bias(*bias, weight.sym_size(0), input);
  }
}

at::ScalarType layer_output_dtype(const Tensor& input, const Tensor& weight,
                                  const OptionalTensor& bias) {
  if (!input.is_meta() && at::autocast::is_autocast_enabled(input.device().type())) {
    return at::autocast::get_autocast_dtype(input.device().type());
  }
  for (const Tensor& parameter : {weight, bias.value_or(weight)}) {
    TORCH_CHECK(!parameter.defined() || parameter.scalar_type() == input.scalar_type(),
                "the input is ", c10::getDtypeNames(input.scalar_type()).first,
                " and the layer is ", c10::getDtypeNames(parameter.scalar_type()).first,
                ". Give them the same dtype, or use torch.autocast.");
  }
  return input.scalar_type();
}

Wanted LayerArguments::wanted(bool input_requires_grad) const {
  if (!at::GradMode::is_enabled()) {
    return {};
  }
  return {input_requires_grad, weight.requires_grad(), is_given(bias) && bias->requires_grad()};
}

LayerForward::LayerForward(const Tensor& input, const LayerArguments& arguments, Wanted gradients)
    : recipe(parse_recipe(arguments.recipe)),
      wanted(gradients),
      casts(casts_for(recipe, wanted.input, wanted.weight)),
      given_input(Operand::from_parts(arguments.input_parts, casts.input, arguments.input_scaling)),
      given_weight(
          Operand::from_parts(arguments.weight_parts, casts.weight, arguments.weight_scaling)) {
  const Tensor& weight = arguments.weight;
  check_layer_arguments(input, weight, arguments.bias);
  TORCH_CHECK_VALUE(is_given(arguments.delayed_amaxes) == is_given(arguments.pending),
                    "pass both step and pending, or neither.");
  const bool is_quantized =
      arguments.weight_parts && weight.key_set().has(c10::DispatchKey::Python);
  kept = {.recipe = std::string(arguments.recipe),
          .compute_dtype = layer_output_dtype(input, weight, arguments.bias),
          .input_dtype = input.scalar_type(),
          .weight_dtype = weight.scalar_type(),
          .bias_dtype = dtype_if_given(arguments.bias),
          .in_features = weight.sym_size(1),
          .compiling = arguments.compiling,
          .grad_is_cast = arguments.grad_is_cast,
          .delayed_amaxes = or_undefined(arguments.delayed_amaxes),
          .pending = or_undefined(arguments.pending),
          .quantized_weight = is_quantized && wanted.input ? weight : Tensor()};
}

Activations LayerForward::cast_input(const Tensor& input, const Operand& known) const {
  return activations_of(input, cast_operand(input, known, casts.input, kept.options(Role::kInput)));
}

Fp8 LayerForward::cast_weight(const Tensor& weight) {
  const CastOptions options = kept.options(Role::kWeight);
  const CastSpec measured = serves_backward(given_weight.rowwise) ? CastSpec{} : casts.weight;
  const Operand w = with_casts(weight, with_amaxes(weight, given_weight, measured, options),
                               {.rowwise = casts.weight.rowwise}, options);
  kept.weight_block_amax = w.block_amax;
  kept.weight_amax = w.colwise_amax;
  return w.rowwise;
}

Tensor LayerForward::output(const Activations& x, const Tensor& weight, const Fp8& weight_cast,
                            const Tensor& bias) const {
  if (!recipe.output) {
    return high_precision_output(x.values, weight, bias, kept.compute_dtype);
  }
  return multiply(x.operand.rowwise, weight_cast, with_features(x.size, weight.sym_size(0)), bias,
                  kept.compute_dtype, recipe.output->fast_accum);
}

void LayerForward::keep(AutogradContext* context, const char* key, const Activations& x,
                        const Tensor& weight, variable_list& saved) {
  Fp8 saved_input = casts.input.colwise ? x.operand.colwise : Fp8{};
  if (wanted.weight && !recipe.grad_weight && x.values.defined()) {
    saved_input.data = x.values.to(kept.compute_dtype);
  }
  const bool saves_weight = wanted.input && !kept.quantized_weight.defined();
  saved.insert(saved.end(),
               {saved_input.data, saved_input.scale, saves_weight ? weight : Tensor()});
  kept.input_scaling = saved_input.scaling;
  kept.input_block_amax = x.operand.block_amax;
  if (casts.weight.colwise) {
    kept.weight_cast_is_colwise = given_weight.colwise.data.defined();
    kept.weight_cast = kept.weight_cast_is_colwise ? given_weight.colwise : given_weight.rowwise;
  }
  store(kept, context, key);
}

LayerBackward::LayerBackward(AutogradContext* context, const char* key, c10::ArrayRef<Tensor> saved,
                             Wanted gradients)
    : kept(load(context, key)),
      recipe(parse_recipe(kept.recipe)),
      wanted(gradients),
      input{.data = saved[kInputData], .scale = saved[kInputScale], .scaling = kept.input_scaling},
      weight(kept.quantized_weight.defined() ? kept.quantized_weight : saved[kWeight]) {}

CastSpec LayerBackward::gradient_casts() const {
  return casts_for(recipe, wanted.input && !folds_weight_scales(kept), wanted.weight).grad_output;
}

bool LayerBackward::needs_gradient_values() const {
  const CastSpec spec = gradient_casts();
  return (wanted.input && !spec.rowwise) || (wanted.weight && !spec.colwise) ||
         (wanted.bias && !spec.any());
}

Activations LayerBackward::cast_gradient(const Tensor& grad) const {
  CastOptions options = kept.options(Role::kGradOutput);
  options.column_sums = wanted.bias;
  return activations_of(grad, kept.grad_is_cast
                                  ? with_casts(grad, {}, gradient_casts(), options)
                                  : cast_operand(grad, {}, gradient_casts(), options));
}

void LayerBackward::record_amaxes(const Activations& grad) {
  if (!kept.delayed_amaxes.defined()) {
    return;
  }
  dispatch<record_amax>("torchfp8::_record_amax", kept.pending, kept.delayed_amaxes,
                        if_defined(kept.input_block_amax), if_defined(kept.weight_block_amax),
                        if_defined(grad.operand.block_amax));
  if (!kept.compiling) {  // A compiled graph raises the versions of what it writes by itself.
    torch::autograd::impl::bump_version(kept.pending);
  }
}

Tensor LayerBackward::grad_input(const Activations& grad, const Tensor& sum) const {
  const c10::SymDimVector size = with_features(grad.size, kept.in_features);
  const std::optional<Gemm>& gemm = recipe.grad_input;
  if (gemm && !folds_weight_scales(kept)) {
    const Fp8& g = grad.operand.rowwise;
    const Fp8 w = colwise_weight(weight, gemm->b, g.data, kept);
    if (!sum.defined()) {
      return multiply(g, w, size, {}, kept.input_dtype, gemm->fast_accum);
    }
    add_product(sum, g, w, gemm->fast_accum);
    return sum;
  }
  const Tensor product =
      gemm ? product_with_folded_scales(grad.values, *gemm, kept)
           : at::mm(as_matrix(grad.values, kept.compute_dtype), weight.to(kept.compute_dtype))
                 .view_symint(size);
  return sum.defined() ? sum.to(kept.input_dtype).add_(product) : product;
}

Tensor LayerBackward::grad_weight(const Activations& grad) const {
  if (!recipe.grad_weight) {
    return at::mm(as_matrix(grad.values, kept.compute_dtype).t(),
                  as_matrix(input.data, kept.compute_dtype));
  }
  return multiply(grad.operand.colwise, input, {grad.size.back(), kept.in_features}, {},
                  kept.weight_dtype, recipe.grad_weight->fast_accum);
}

Tensor LayerBackward::grad_bias(const Activations& grad) const {
  const Tensor& sums = grad.operand.column_sums;
  const Tensor terms = sums.defined() ? sums : as_matrix(grad.values, grad.values.scalar_type());
  return in_dtype(terms.sum(0, false, at::kFloat), kept.bias_dtype);
}

Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& delayed_amaxes,
                    const OptionalTensor& pending, bool compiling, const OperandParts& input_parts,
                    OptionalText input_scaling, const OperandParts& weight_parts,
                    OptionalText weight_scaling, bool grad_is_cast) {
  const LayerArguments arguments{weight,       bias,           recipe,      delayed_amaxes,
                                 pending,      compiling,      input_parts, input_scaling,
                                 weight_parts, weight_scaling, grad_is_cast};
  LayerForward layer(input, arguments, arguments.wanted(input.requires_grad()));
  return Float8Linear::apply(input, weight, bias, &layer);
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(
      library,
      "linear(Tensor input, Tensor weight, Tensor? bias=None, str recipe='tensorwise') -> Tensor",
      TORCH_FN(linear));
  // Exported programs hold the first seven arguments by name. `step` is `delayed_amaxes`.
  define_composite(library,
                   "_linear(Tensor input, Tensor weight, Tensor? bias, str recipe, Tensor? step, "
                   "Tensor? pending, bool compiling, Tensor?[]? input_parts=None, "
                   "str? input_scaling=None, Tensor?[]? weight_parts=None, "
                   "str? weight_scaling=None, bool grad_is_cast=False) "
                   "-> Tensor",
                   TORCH_FN(layer_linear));
}

}  // namespace torchfp8::ops
