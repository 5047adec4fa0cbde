// The block's operators: they check their arguments, and gather them in a BlockCall.
#include "ops/autograd/linear.h"

#include <ATen/autocast_mode.h>

#include "ops/autograd/block.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
              std::string_view recipe) {
  return layer_linear(input, weight, bias, recipe, std::nullopt, std::nullopt, false);
}

LayerCasts all_casts(std::string_view recipe) {
  return casts_for(parse_recipe(recipe), true, true);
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

void check_mlp(const BlockCall& call, bool is_packed) {
  const size_t count = call.layers.size();
  TORCH_CHECK_VALUE(!call.stacks && (count == 2 || (count == 3 && !is_packed)), "the MLP has ",
                    count, " weights. It needs gate, up and down, or two if it is packed or has ",
                    "no up, and no stack.");
  const Tensor& gate = call.layers[0].weight;
  const Layer& down = call.layers.back();
  check_layer_tensors(call.input, down.weight);
  TORCH_CHECK_VALUE(gate.dim() == 2 && down.weight.dim() == 2 &&
                        down.weight.sym_size(1) * (is_packed ? 2 : 1) == gate.sym_size(0),
                    "the MLP's first weight is ", gate.sym_sizes(), " and its last ",
                    down.weight.sym_sizes(), ". The last must take the activation's features.");
  if (down.bias.defined()) {
    check_bias(down.bias, down.weight.sym_size(0), call.input);
  }
}

void check_block(const BlockCall& call) {
  const size_t count = call.layers.size();
  TORCH_CHECK_VALUE(call.norm || (count > 0 && !call.returns_normalized),
                    "the block has no norm, and no layer or returns_normalized. Pass a norm.");
  TORCH_CHECK_VALUE(count > 0 || !(call.stacks || call.returns_normalized),
                    "stacks or returns_normalized is set, and there is no layer. Pass one.");
  for (const Layer& layer : call.layers) {
    TORCH_CHECK_VALUE(!call.stacks || layer.bias.defined() == call.layers[0].bias.defined(),
                      "only some layers of the stack have a bias. Run them apart.");
  }
  if (!call.residual.defined()) {
    return;
  }
  TORCH_CHECK_VALUE(!call.returns_input && (count <= 1 || call.activation),
                    "a residual is given to a block of several results. Pass none.");
  c10::SymDimVector size(call.input.sym_sizes().begin(), call.input.sym_sizes().end());
  if (count > 0 && !size.empty()) {
    size.back() = call.layers.back().weight.sym_size(0);
  }
  TORCH_CHECK_VALUE(call.residual.sym_sizes() == c10::SymIntArrayRef(size), "the residual is ",
                    call.residual.sym_sizes(), ". It needs the output's shape, ",
                    c10::SymIntArrayRef(size), ".");
}

// block.h describes the arguments. `norm` holds the weight and the bias, or is empty. Any other
// list is empty or has an entry for each layer, as `_linear` takes it; operands lie end to end.
std::vector<Tensor> block(const Tensor& input, const c10::List<OptionalTensor>& norm,
                          double epsilon, bool centered, at::ScalarType normalized_dtype,
                          at::TensorList weights, const c10::List<OptionalTensor>& biases,
                          const OptionalTensor& steps, at::TensorList pendings,
                          const c10::List<OptionalTensor>& weight_parts,
                          const c10::List<std::optional<std::string>>& weight_scalings,
                          std::string_view recipe, bool compiling, bool stacks,
                          OptionalText activation, bool is_packed, const OptionalTensor& residual,
                          bool returns_input, bool returns_normalized) {
  const size_t count = weights.size();
  for (const size_t size : {biases.size(), pendings.size(), weight_scalings.size()}) {
    TORCH_CHECK_VALUE(size == 0 || size == count, "a list has ", size,
                      " entries. It needs one for each weight, or none.");
  }
  const std::vector<Tensor> delayed_amaxes =
      is_given(steps) ? steps->unbind() : std::vector<Tensor>();
  TORCH_CHECK_VALUE(delayed_amaxes.size() == (pendings.empty() ? 0 : count + 1),
                    "pass pendings with the steps that _advance_histories gave, or neither.");
  TORCH_CHECK_VALUE(norm.empty() || norm.size() == 2, "norm has ", norm.size(),
                    " entries. It needs the weight and the bias, or none.");
  BlockCall call{.input = input,
                 .merged_amaxes = pendings.empty() ? Tensor() : delayed_amaxes.back(),
                 .stacks = stacks,
                 .residual = or_undefined(residual),
                 .returns_input = returns_input,
                 .returns_normalized = returns_normalized,
                 .recipe = recipe,
                 .compiling = compiling};
  if (!norm.empty()) {
    call.norm = {or_undefined(norm.get(0)), or_undefined(norm.get(1)), epsilon, centered,
                 normalized_dtype};
  }
  for (size_t i = 0; i < count; ++i) {
    Layer& layer = call.layers.emplace_back(Layer{.weight = weights[i]});
    layer.bias = biases.empty() ? Tensor() : or_undefined(biases.get(i));
    if (!delayed_amaxes.empty()) {
      layer.delayed_amaxes = delayed_amaxes[i];
      layer.pending = pendings[i];
    }
    if (!weight_scalings.empty()) {
      const std::optional<std::string> scaling = weight_scalings.get(i);
      layer.operand = Operand::from_parts(operand_at(weight_parts, i, count),
                                          all_casts(recipe).weight, OptionalText(scaling));
    }
  }
  if (activation) {
    call.activation.emplace(*activation, is_packed);
    check_mlp(call, is_packed);
  }
  check_block(call);
  return run_block(call);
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
                    std::string_view recipe, const OptionalTensor& delayed_amaxes,
                    const OptionalTensor& pending, bool compiling, const OperandParts& input_parts,
                    OptionalText input_scaling, const OperandParts& weight_parts,
                    OptionalText weight_scaling, bool grad_is_cast) {
  TORCH_CHECK_VALUE(is_given(delayed_amaxes) == is_given(pending),
                    "pass both step and pending, or neither.");
  const LayerCasts casts = all_casts(recipe);
  return run_block({.input = input,
                    .input_operand = Operand::from_parts(input_parts, casts.input, input_scaling),
                    .layers = {{weight, or_undefined(bias),
                                Operand::from_parts(weight_parts, casts.weight, weight_scaling),
                                or_undefined(delayed_amaxes), or_undefined(pending)}},
                    .merged_amaxes = or_undefined(delayed_amaxes),
                    .recipe = recipe,
                    .compiling = compiling,
                    .grad_is_cast = grad_is_cast})[0];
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
  define_composite(library,
                   "_block(Tensor input, Tensor?[] norm, float epsilon, bool centered, "
                   "ScalarType normalized_dtype, Tensor[] weights, Tensor?[] biases, "
                   "Tensor? steps, Tensor[] pendings, Tensor?[] weight_parts, "
                   "str?[] weight_scalings, str recipe, bool compiling, bool stacks, "
                   "str? activation, bool packed, Tensor? residual, bool returns_input, "
                   "bool returns_normalized) -> Tensor[]",
                   TORCH_FN(block));
}

}  // namespace torchfp8::ops
