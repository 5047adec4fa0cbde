// The linear layer: one autograd Function for every recipe and every kind of operand.
//
// Forward casts the input once for both its GEMMs and keeps only the transposed copy. The weight is
// cast again in backward, so no copy of it is kept. Its amax is, which spares a second reading.
#include "ops/autograd/linear.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What backward needs besides the saved tensors. These go around saved-tensor hooks: each is a few
// floats or belongs to someone else, and must stay the owner's, never an offloaded copy.
struct Kept {
  std::string recipe;
  at::ScalarType compute_dtype{};
  at::ScalarType input_dtype{};
  at::ScalarType weight_dtype{};
  std::optional<at::ScalarType> bias_dtype;
  SymInt in_features;
  bool compiling = false;
  bool grad_is_cast = false;
  Tensor grad_report;

  Tensor delayed_amaxes;
  Tensor pending;
  Tensor input_block_amax;
  Tensor weight_block_amax;

  Scaling input_scaling;
  Tensor weight_amax;
  // A weight that came quantized. FSDP2 frees these after forward, and refills them for backward.
  Tensor quantized_weight;
  Fp8 weight_cast;
  bool weight_cast_is_colwise = false;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit(recipe, compute_dtype, input_dtype, weight_dtype, bias_dtype, in_features, compiling,
          grad_is_cast, grad_report, delayed_amaxes, pending, input_block_amax, weight_block_amax,
          input_scaling, weight_amax, quantized_weight, weight_cast.data, weight_cast.scale,
          weight_cast.scaling, weight_cast_is_colwise);
  }
};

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

void store(Kept& kept, AutogradContext* context) {
  kept.for_each_field([&](const auto&... fields) {
    context->saved_data["kept"] = c10::ivalue::Tuple::create({to_ivalue(fields)...});
  });
}

Kept load(AutogradContext* context) {
  Kept kept;
  const c10::IValue* value = context->saved_data["kept"].toTupleRef().elements().begin();
  kept.for_each_field([&](auto&... fields) { (from_ivalue(*value++, fields), ...); });
  // Autograd frees only saved tensors, and a graph may live on long after its backward.
  if (kept.weight_cast.data.defined() && !kept.quantized_weight.defined() &&
      !torch::autograd::get_current_graph_task_keep_graph()) {
    context->saved_data.erase("kept");
  }
  return kept;
}

struct Call {
  Recipe recipe;
  LayerCasts casts;
  Operand input;
  Operand weight;
  bool wants_grad_input;
  bool wants_grad_weight;
  bool wants_grad_bias;
  Kept kept;
};

Tensor as_matrix(const Tensor& x, at::ScalarType dtype) {
  return x.reshape_symint({row_count(x.sym_sizes()), column_count(x.sym_sizes())}).to(dtype);
}

c10::SymDimVector with_features(const Tensor& x, const SymInt& features) {
  c10::SymDimVector size(x.sym_sizes().begin(), x.sym_sizes().end());
  size.back() = features;
  return size;
}

Tensor high_precision_output(const Tensor& input, const Tensor& weight, const Tensor& bias,
                             at::ScalarType dtype) {
  const Tensor x = as_matrix(input, dtype);
  const Tensor w = weight.to(dtype).t();
  return at::_unsafe_view_symint(bias.defined() ? at::addmm(bias.to(dtype), x, w) : at::mm(x, w),
                                 with_features(input, weight.sym_size(0)));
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
                  with_features(grad, kept.in_features), {}, kept.input_dtype, gemm.fast_accum);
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

Tensor grad_input(const Tensor& grad, const Fp8& grad_rowwise, const Tensor& weight,
                  const std::optional<Gemm>& gemm, const Kept& kept) {
  const c10::SymDimVector size = with_features(grad, kept.in_features);
  if (!gemm) {
    return at::mm(as_matrix(grad, kept.compute_dtype), weight.to(kept.compute_dtype))
        .view_symint(size);
  }
  if (folds_weight_scales(kept)) {
    return product_with_folded_scales(grad, *gemm, kept);
  }
  return multiply(grad_rowwise, colwise_weight(weight, gemm->b, grad_rowwise.data, kept), size, {},
                  kept.input_dtype, gemm->fast_accum);
}

// `input` is the transposed cast, or for a high-precision GEMM the input itself.
Tensor grad_weight(const Tensor& grad, const Fp8& grad_colwise, const Fp8& input,
                   const std::optional<Gemm>& gemm, const Kept& kept) {
  if (!gemm) {
    return at::mm(as_matrix(grad, kept.compute_dtype).t(),
                  as_matrix(input.data, kept.compute_dtype));
  }
  return multiply(grad_colwise, input, {grad.sym_size(-1), kept.in_features}, {}, kept.weight_dtype,
                  gemm->fast_accum);
}

Operand cast_gradient(const Tensor& grad, const Recipe& recipe, const CastSpec& spec,
                      bool column_sums, const Kept& kept) {
  const CastOptions options{.role = Role::kGradOutput,
                            .delayed_amaxes = kept.delayed_amaxes,
                            .compiling = kept.compiling,
                            .column_sums = column_sums};
  if (kept.grad_is_cast) {
    return with_casts(grad, {}, spec, options);
  }
  const bool was_reported = kept.grad_report.defined() && kept.grad_report.numel() > 0;
  const Operand known = Operand::from_report(grad, was_reported ? kept.grad_report : Tensor(),
                                             casts_for(recipe, true, true).grad_output);
  return cast_operand(grad, known, spec, options);
}

void record_amaxes(Kept& kept, const Operand& grad) {
  dispatch<record_amax>("torchfp8::_record_amax", kept.pending, kept.delayed_amaxes,
                        if_defined(kept.input_block_amax), if_defined(kept.weight_block_amax),
                        if_defined(grad.block_amax));
  if (!kept.compiling) {  // A compiled graph raises the versions of what it writes by itself.
    torch::autograd::impl::bump_version(kept.pending);
  }
}

struct Float8Linear : torch::autograd::Function<Float8Linear> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, Call* call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Kept& kept = call->kept;
    CastOptions options{
        .role = Role::kInput, .delayed_amaxes = kept.delayed_amaxes, .compiling = kept.compiling};
    const Operand x = cast_operand(input, call->input, call->casts.input, options);
    options.role = Role::kWeight;
    const CastSpec measured =
        serves_backward(call->weight.rowwise) ? CastSpec{} : call->casts.weight;
    const Operand w = with_casts(weight, with_amaxes(weight, call->weight, measured, options),
                                 {.rowwise = call->casts.weight.rowwise}, options);

    if (call->wants_grad_input || call->wants_grad_weight || call->wants_grad_bias) {
      keep_for_backward(context, *call, input, x, weight, w);
    }
    const std::optional<Gemm>& gemm = call->recipe.output;
    if (!gemm) {
      return high_precision_output(input, weight, or_undefined(bias), kept.compute_dtype);
    }
    return multiply(x.rowwise, w.rowwise, with_features(input, weight.sym_size(0)),
                    or_undefined(bias), kept.compute_dtype, gemm->fast_accum);
  }

  static void keep_for_backward(AutogradContext* context, Call& call, const Tensor& input,
                                const Operand& x, const Tensor& weight, const Operand& w) {
    Kept& kept = call.kept;
    Fp8 saved_input = call.casts.input.colwise ? x.colwise : Fp8{};
    if (call.wants_grad_weight && !call.recipe.grad_weight) {
      saved_input.data = input.to(kept.compute_dtype);
    }
    const bool saves_weight = call.wants_grad_input && !kept.quantized_weight.defined();
    context->save_for_backward(
        {saved_input.data, saved_input.scale, saves_weight ? weight : Tensor()});
    kept.input_scaling = saved_input.scaling;
    kept.input_block_amax = x.block_amax;
    kept.weight_block_amax = w.block_amax;
    kept.weight_amax = w.colwise_amax;
    if (call.casts.weight.colwise) {
      kept.weight_cast_is_colwise = call.weight.colwise.data.defined();
      kept.weight_cast = kept.weight_cast_is_colwise ? call.weight.colwise : call.weight.rowwise;
    }
    store(kept, context);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    Kept kept = load(context);
    const Recipe recipe = parse_recipe(kept.recipe);
    const Tensor& grad = grads[0];
    const bool wants_grad_input = context->needs_input_grad(0);
    const bool wants_grad_weight = context->needs_input_grad(1);
    const bool wants_grad_bias = kept.bias_dtype && context->needs_input_grad(2);

    const LayerCasts casts =
        casts_for(recipe, wants_grad_input && !folds_weight_scales(kept), wants_grad_weight);
    Operand g = cast_gradient(grad, recipe, casts.grad_output, wants_grad_bias, kept);
    if (kept.delayed_amaxes.defined()) {
      record_amaxes(kept, g);
    }

    variable_list result(4);
    if (wants_grad_input) {
      const Tensor& weight = kept.quantized_weight.defined() ? kept.quantized_weight : saved[2];
      result[0] = grad_input(grad, g.rowwise, weight, recipe.grad_input, kept);
      g.rowwise = {};  // Freed before the weight's gradient is allocated.
    }
    if (wants_grad_weight) {
      const Fp8 input{.data = saved[0], .scale = saved[1], .scaling = kept.input_scaling};
      result[1] = grad_weight(grad, g.colwise, input, recipe.grad_weight, kept);
    }
    if (wants_grad_bias) {
      const Tensor terms =
          g.column_sums.defined() ? g.column_sums : as_matrix(grad, grad.scalar_type());
      result[2] = in_dtype(terms.sum(0, false, at::kFloat), kept.bias_dtype);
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

Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe_text, const OptionalTensor& delayed_amaxes,
                    const OptionalTensor& pending, bool compiling, const OperandParts& input_parts,
                    OptionalText input_scaling, const OperandParts& weight_parts,
                    OptionalText weight_scaling, const OptionalTensor& grad_report,
                    bool grad_is_cast) {
  check_layer_arguments(input, weight, bias);
  TORCH_CHECK_VALUE(is_given(delayed_amaxes) == is_given(pending),
                    "pass both step and pending, or neither.");
  const bool records = at::GradMode::is_enabled();
  const bool wants_grad_input = records && input.requires_grad();
  const bool wants_grad_weight = records && weight.requires_grad();
  const Recipe recipe = parse_recipe(recipe_text);
  const LayerCasts casts = casts_for(recipe, wants_grad_input, wants_grad_weight);
  const bool is_quantized = weight_parts && weight.key_set().has(c10::DispatchKey::Python);
  Call call{.recipe = recipe,
            .casts = casts,
            .input = Operand::from_parts(input_parts, casts.input, input_scaling),
            .weight = Operand::from_parts(weight_parts, casts.weight, weight_scaling),
            .wants_grad_input = wants_grad_input,
            .wants_grad_weight = wants_grad_weight,
            .wants_grad_bias = records && is_given(bias) && bias->requires_grad(),
            .kept = {.recipe = std::string(recipe_text),
                     .compute_dtype = layer_output_dtype(input, weight, bias),
                     .input_dtype = input.scalar_type(),
                     .weight_dtype = weight.scalar_type(),
                     .bias_dtype = dtype_if_given(bias),
                     .in_features = weight.sym_size(1),
                     .compiling = compiling,
                     .grad_is_cast = grad_is_cast,
                     .grad_report = or_undefined(grad_report),
                     .delayed_amaxes = or_undefined(delayed_amaxes),
                     .pending = or_undefined(pending),
                     .quantized_weight = is_quantized && wants_grad_input ? weight : Tensor()}};
  return Float8Linear::apply(input, weight, bias, &call);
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
                   "str? weight_scaling=None, Tensor? grad_report=None, bool grad_is_cast=False) "
                   "-> Tensor",
                   TORCH_FN(layer_linear));
}

}  // namespace torchfp8::ops
