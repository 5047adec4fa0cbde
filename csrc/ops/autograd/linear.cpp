// The linear layer: one autograd Function for every recipe.
//
// Forward casts the input once for both its GEMMs and keeps only the transposed copy. The weight is
// cast again in backward, so no copy of it is kept. Its amax is, which spares a second reading.
#include "ops/autograd/linear.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/autograd/linear_casts.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Call {
  std::string_view recipe;
  at::ScalarType compute_dtype;
  bool wants_grad_input;
  bool wants_grad_weight;
  bool wants_grad_bias;
  bool compiling;
  Tensor step;  // Delayed scaling's, else undefined.
  Tensor pending;
};

// What backward needs besides the saved tensors. Its own tensors are a few floats each, and go
// around saved-tensor hooks: `pending` must stay the layer's, never an offloaded copy.
struct Kept {
  std::string recipe;
  at::ScalarType compute_dtype;
  at::ScalarType input_dtype;
  at::ScalarType weight_dtype;
  SymInt in_features;
  std::optional<at::ScalarType> bias_dtype;
  bool compiling;
  Tensor weight_amax;
  Tensor step;
  Tensor pending;
  Tensor input_measured;
  Tensor weight_measured;

  void store(AutogradContext* context) const {
    context->saved_data["kept"] = c10::ivalue::Tuple::create(
        {recipe, compute_dtype, input_dtype, weight_dtype, in_features, bias_dtype, compiling,
         if_defined(weight_amax), if_defined(step), if_defined(pending), if_defined(input_measured),
         if_defined(weight_measured)});
  }

  static Kept load(AutogradContext* context) {
    const auto items = context->saved_data["kept"].toTupleRef().elements().asArrayRef();
    const auto tensor = [&](size_t i) { return or_undefined(items[i].toOptional<Tensor>()); };
    return {items[0].toStringRef(),
            items[1].toScalarType(),
            items[2].toScalarType(),
            items[3].toScalarType(),
            items[4].toSymInt(),
            items[5].toOptional<at::ScalarType>(),
            items[6].toBool(),
            tensor(7),
            tensor(8),
            tensor(9),
            tensor(10),
            tensor(11)};
  }
};

std::optional<Scaling> scaling_of(const std::optional<Gemm>& gemm, Scaling Gemm::* operand,
                                  bool runs = true) {
  return gemm && runs ? std::optional((*gemm).*operand) : std::nullopt;
}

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

struct Float8Linear : torch::autograd::Function<Float8Linear> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, const Call& call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Recipe recipe = parse_recipe(call.recipe);
    const Wanted of_input{scaling_of(recipe.output, &Gemm::a),
                          scaling_of(recipe.grad_weight, &Gemm::b, call.wants_grad_weight)};
    const Wanted of_weight{scaling_of(recipe.output, &Gemm::b),
                           scaling_of(recipe.grad_input, &Gemm::b, call.wants_grad_input)};

    const Casts x = cast_input(input, of_input, call.step, call.compiling);
    const auto [w, weight_amax] = cast_weight(weight, of_weight, call.step);

    if (call.wants_grad_input || call.wants_grad_weight || call.wants_grad_bias) {
      // A shared cast may have columns that this layer did not ask for.
      const Fp8 columns = of_input.columns ? x.columns : Fp8{};
      Tensor kept_input = columns.data;
      if (call.wants_grad_weight && !recipe.grad_weight) {
        kept_input = input.to(call.compute_dtype);
      }
      context->save_for_backward(
          {kept_input, columns.scale, call.wants_grad_input ? weight : Tensor()});
      Kept{.recipe = std::string(call.recipe),
           .compute_dtype = call.compute_dtype,
           .input_dtype = input.scalar_type(),
           .weight_dtype = weight.scalar_type(),
           .in_features = weight.sym_size(1),
           .bias_dtype = dtype_if_given(bias),
           .compiling = call.compiling,
           .weight_amax = weight_amax,
           .step = call.step,
           .pending = call.pending,
           .input_measured = x.block_amax,
           .weight_measured = w.block_amax}
          .store(context);
    }
    if (!recipe.output) {
      return high_precision_output(input, weight, or_undefined(bias), call.compute_dtype);
    }
    return multiply(x.rows, w.rows, with_features(input, weight.sym_size(0)), or_undefined(bias),
                    call.compute_dtype, recipe.output->fast_accum);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Kept kept = Kept::load(context);
    const Recipe recipe = parse_recipe(kept.recipe);
    const variable_list saved = context->get_saved_variables();
    const Tensor& grad = grads[0];
    const bool wants_grad_input = context->needs_input_grad(0);
    const bool wants_grad_weight = context->needs_input_grad(1);
    const bool wants_grad_bias = kept.bias_dtype && context->needs_input_grad(2);

    const Wanted of_grad{scaling_of(recipe.grad_input, &Gemm::a, wants_grad_input),
                         scaling_of(recipe.grad_weight, &Gemm::a, wants_grad_weight)};
    const Casts g = cast_grad_output(grad, of_grad, kept.step, kept.compiling, wants_grad_bias);
    if (kept.step.defined()) {
      dispatch<record_amax>("torchfp8::_record_amax", kept.pending, kept.step,
                            if_defined(kept.input_measured), if_defined(kept.weight_measured),
                            if_defined(g.block_amax));
    }

    variable_list result(4);
    if (wants_grad_input) {
      result[0] = grad_input(grad, g.rows, saved[2], recipe.grad_input, kept);
    }
    if (wants_grad_weight) {
      result[1] = grad_weight(grad, g.columns, saved[0], saved[1], recipe.grad_weight, kept);
    }
    if (wants_grad_bias) {
      const Tensor terms =
          g.column_sums.defined() ? g.column_sums : as_matrix(grad, grad.scalar_type());
      result[2] = in_dtype(terms.sum(0, false, at::kFloat), kept.bias_dtype);
    }
    return result;
  }

  static Tensor grad_input(const Tensor& grad, const Fp8& grad_rows, const Tensor& weight,
                           const std::optional<Gemm>& gemm, const Kept& kept) {
    const c10::SymDimVector size = with_features(grad, kept.in_features);
    if (!gemm) {
      return at::mm(as_matrix(grad, kept.compute_dtype), weight.to(kept.compute_dtype))
          .view_symint(size);
    }
    return multiply(grad_rows, cast_transposed_weight(weight, gemm->b, kept.weight_amax), size, {},
                    kept.input_dtype, gemm->fast_accum);
  }

  static Tensor grad_weight(const Tensor& grad, const Fp8& grad_columns, const Tensor& input,
                            const Tensor& input_scale, const std::optional<Gemm>& gemm,
                            const Kept& kept) {
    if (!gemm) {
      return at::mm(as_matrix(grad, kept.compute_dtype).t(), as_matrix(input, kept.compute_dtype));
    }
    return multiply(grad_columns, {.data = input, .scale = input_scale, .scaling = gemm->b},
                    {grad.sym_size(-1), kept.in_features}, {}, kept.weight_dtype, gemm->fast_accum);
  }
};

void check_arguments(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  checked_dtype(input.scalar_type(), "the input");
  checked_dtype(weight.scalar_type(), "the weight");
  TORCH_CHECK(input.is_cpu() || input.is_cuda() || input.is_meta(), "the input is on ",
              input.device(), ". Move it to the CPU or a CUDA device.");
  check_same_device(input, "the input", weight, "the weight");
  TORCH_CHECK(input.layout() == at::kStrided && !input.is_nested(),
              "the input is sparse or a strided nested tensor. Pass a dense or a jagged one.");
  TORCH_CHECK(weight.layout() == at::kStrided, "the weight is sparse. Pass a dense one.");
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

// The dtype that nn.Linear would give. Under autocast, operands are quantized as they come:
// rounding them to 16 bits first would cost a pass and gain nothing.
at::ScalarType output_dtype(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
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

}  // namespace

Tensor layer_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                    std::string_view recipe, const OptionalTensor& step,
                    const OptionalTensor& pending, bool compiling) {
  check_arguments(input, weight, bias);
  TORCH_CHECK_VALUE(is_given(step) == is_given(pending), "pass both step and pending, or neither.");
  const bool records = at::GradMode::is_enabled();
  return Float8Linear::apply(
      input, weight, bias,
      Call{.recipe = recipe,
           .compute_dtype = output_dtype(input, weight, bias),
           .wants_grad_input = records && input.requires_grad(),
           .wants_grad_weight = records && weight.requires_grad(),
           .wants_grad_bias = records && is_given(bias) && bias->requires_grad(),
           .compiling = compiling,
           .step = or_undefined(step),
           .pending = or_undefined(pending)});
}

static Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                     std::string_view recipe) {
  return layer_linear(input, weight, bias, recipe, std::nullopt, std::nullopt, false);
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(
      library,
      "linear(Tensor input, Tensor weight, Tensor? bias=None, str recipe='tensorwise') -> Tensor",
      TORCH_FN(linear));
  define_composite(library,
                   "_linear(Tensor input, Tensor weight, Tensor? bias, str recipe, Tensor? step, "
                   "Tensor? pending, bool compiling) -> Tensor",
                   TORCH_FN(layer_linear));
}

}  // namespace torchfp8::ops
