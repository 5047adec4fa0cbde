// linear_cross_entropy's autograd Function. A loss is a scalar, so forward can compute the
// gradients while it has each chunk's logits, and backward only scales them.
//
// Note [Centring the head]
// FP8's error is proportional to the values, and a language model's head multiplies two operands
// that each share a large common part. With m the mean token and u the weight's mean row,
//
//   hidden @ weight.mT  =  (hidden - m) @ (weight - u).mT  +  (weight - u) @ m  +  hidden @ u
//
// Only the first term is computed in FP8. The second joins the bias. The third is the same for all
// of a token's logits, so softmax ignores it; only a soft cap needs it, as `offsets`. This holds
// for any m and u, so no gradient flows through them.
#include <ATen/autocast_mode.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/mv.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cfloat>

#include "ops/autograd/linear.h"
#include "ops/autograd/loss_chunks.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The mean of this many evenly spaced rows is within 2% of their spread, and spares a pass.
constexpr int kSampledRows = 4096;

struct LossCall {
  Tensor labels;
  int64_t ignore_index;
  bool is_mean;
  double softcap;
  std::string_view recipe;
  at::ScalarType dtype;
  std::array<bool, 3> wanted;
  int64_t chunk;
};

// The head as its FP8 GEMMs see it. What they do not need is undefined.
struct CentredHead {
  Operand weight;
  Tensor mean_row;
  Tensor hidden;
  Tensor bias;
  Tensor offsets;
};

CentredHead centre(const Tensor& hidden, const Tensor& weight, const Tensor& bias,
                   const LossCall& call) {
  const LayerCasts casts = casts_for(parse_recipe(call.recipe), call.wanted[0], call.wanted[1]);
  CentredHead head{.bias = bias};
  if (!casts.weight.any()) {
    return head;
  }
  const int64_t classes = weight.sym_size(0).guard_int(__FILE__, __LINE__);
  head.mean_row = weight.slice(0, 0, classes, ceil_div(classes, kSampledRows)).mean(0);
  const Tensor centred_weight = weight - head.mean_row;
  head.weight = cast_operand(centred_weight, {}, casts.weight, {.role = Role::kWeight});
  if (!casts.input.rowwise) {
    return head;
  }
  if (call.softcap > 0) {
    head.offsets = at::mv(hidden.to(at::kFloat), head.mean_row.to(at::kFloat));
  }
  // Where each token has its own scales, its result must not depend on the others.
  if (casts.input.rowwise->tile.rows != 1) {
    const Tensor mean_token = hidden.mean(0).to(weight.scalar_type());
    head.hidden = hidden - mean_token.to(hidden.scalar_type());
    const Tensor of_mean = at::mv(centred_weight, mean_token);
    head.bias = bias.defined() ? of_mean + bias : of_mean;
  }
  return head;
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  // Backward reads nothing but its context, so compiled autograd may trace it.
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& hidden, const Tensor& weight,
                        const OptionalTensor& bias, const LossCall* call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const CentredHead head = centre(hidden, weight, or_undefined(bias), *call);
    const c10::List<OptionalTensor> weight_casts{
        if_defined(head.weight.rowwise.data), if_defined(head.weight.rowwise.scale),
        if_defined(head.weight.colwise.data), if_defined(head.weight.colwise.scale)};
    const auto [losses, grad_hidden, grad_weight, grad_bias] = dispatch<loss_in_chunks>(
        "torchfp8::_loss_in_chunks", hidden, weight, if_defined(head.bias), call->labels,
        weight_casts, if_defined(head.mean_row), if_defined(head.hidden), if_defined(head.offsets),
        call->ignore_index, call->softcap, call->recipe, call->dtype, call->wanted, call->chunk);

    const Tensor count = call->is_mean ? call->labels.ne(call->ignore_index).sum() : Tensor();
    // It waits in half the memory. fp16 has too little range before the loss's scale is known.
    const bool narrows = grad_hidden && hidden.scalar_type() == at::kBFloat16;
    context->save_for_backward(
        {narrows ? grad_hidden->to(at::kBFloat16) : or_undefined(grad_hidden),
         or_undefined(grad_weight), or_undefined(grad_bias), count});
    context->saved_data["dtypes"] =
        c10::ivalue::Tuple::create({hidden.scalar_type(), weight.scalar_type(),
                                    dtype_if_given(bias).value_or(at::kFloat), call->dtype});
    return call->is_mean ? losses.sum() / count : losses.sum();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    TORCH_CHECK_NOT_IMPLEMENTED(!c10::GradMode::is_enabled(),
                                "linear_cross_entropy does not support double backward "
                                "(create_graph=True). Use F.linear and F.cross_entropy.");
    const variable_list saved = context->get_saved_variables();
    const auto& dtypes = context->saved_data["dtypes"].toTupleRef().elements();
    Tensor factor = grads[0] / gradient_gain(dtypes[3].toScalarType());
    if (const Tensor& count = saved[3]; count.defined()) {
      factor = factor / count.clamp_min(1);  // The mean of nothing is NaN, with zero gradients.
    }
    variable_list result(4);
    for (size_t i = 0; i < 3; ++i) {
      if (saved[i].defined() && context->needs_input_grad(i)) {
        // One pass scales and rounds. With a dimension, the factor keeps the product in fp32.
        result[i] = saved[i].new_empty_symint(saved[i].sym_sizes(), dtypes[i].toScalarType());
        at::mul_out(result[i], saved[i], factor.reshape({1}));
      }
    }
    return result;
  }
};

void check_labels(const Tensor& labels, const Tensor& hidden) {
  TORCH_CHECK_TYPE(labels.scalar_type() == at::kLong || labels.scalar_type() == at::kInt,
                   "labels is ", c10::getDtypeNames(labels.scalar_type()).first,
                   ". Pass each token's class as int64 or int32.");
  check_same_device(labels, "labels", hidden, "hidden");
  const c10::SymIntArrayRef tokens = hidden.sym_sizes().slice(0, hidden.dim() - 1);
  c10::SymBool matches = labels.dim() == hidden.dim() - 1;
  for (size_t i = 0; i < std::min(tokens.size(), labels.sym_sizes().size()); ++i) {
    matches = matches & tokens[i].sym_eq(labels.sym_sizes()[i]);
  }
  TORCH_SYM_CHECK(matches, "labels has shape ", labels.sym_sizes(), " and hidden ",
                  hidden.sym_sizes(), ". Pass one label for each token: ", tokens, ".");
}

Tensor linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                            const OptionalTensor& bias, int64_t ignore_index,
                            std::string_view reduction, std::optional<double> softcap,
                            OptionalText recipe, int64_t chunk) {
  check_layer_arguments(hidden, weight, bias);
  check_labels(labels, hidden);
  TORCH_CHECK_VALUE(weight.sym_size(0) > 0, "the weight has no rows. It needs one for each class.");
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum", "reduction is '", reduction,
                    "'. Use 'mean' or 'sum'; a loss for each token needs F.cross_entropy.");
  const double cap = softcap.value_or(1);
  TORCH_CHECK_VALUE(cap >= FLT_MIN && cap <= 1 / FLT_MIN, "softcap is ", cap,
                    ". Pass a positive, finite number, or None.");
  const bool records = at::GradMode::is_enabled();
  const SymInt tokens = row_count(hidden.sym_sizes());
  const LossCall call{
      .labels = labels.reshape_symint({tokens}).to(at::kLong),
      .ignore_index = ignore_index,
      .is_mean = reduction == "mean",
      .softcap = softcap.value_or(0),
      .recipe = recipe.value_or("high;high;high"),
      .dtype = layer_output_dtype(hidden, weight, bias),
      .wanted = {records && hidden.requires_grad(), records && weight.requires_grad(),
                 records && or_undefined(bias).defined() && bias->requires_grad()},
      .chunk = chunk};
  return LinearCrossEntropy::apply(hidden.reshape_symint({tokens, weight.sym_size(1)}), weight,
                                   bias, &call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_linear_cross_entropy(Tensor hidden, Tensor weight, Tensor labels, "
                   "Tensor? bias=None, int ignore_index=-100, str reduction='mean', "
                   "float? softcap=None, str? recipe=None, int chunk=0) -> Tensor",
                   TORCH_FN(linear_cross_entropy));
}

}  // namespace torchfp8::ops
